"""Which replicas are probed, waited for and forgotten."""

import numpy as np
import pytest

from shardwire.transport.cluster.status import (
    Status,
    is_covered,
    is_replaced,
    may_return,
    probes_due,
)


def status(held="110", changed="000", **fields):
    held, changed = (np.array([bit == "1" for bit in bits]) for bits in (held, changed))
    return Status(held=held, changed=changed, **fields)


def test_a_replica_that_fails_is_probed_after_a_pause_and_stays_down_since_its_first_failure():
    replica = status()
    replica.mark_down("refused", now=100)
    assert probes_due([replica], 100, stranded=False)[0] == []
    replica.mark_down("silent", now=101)
    assert probes_due([replica], 101, stranded=False)[0] == [replica]
    assert (replica.down_since, replica.reason) == (100, "silent")


def test_a_replica_that_is_up_is_probed_only_if_it_could_gain_shards_or_they_are_missed():
    replicas = sound, changed, empty = status(), status(changed="001"), status("000")
    assert probes_due(replicas, 29, stranded=False) == ([], 30)
    assert probes_due(replicas, 31, stranded=False) == ([changed, empty], 30)
    assert probes_due(replicas, 0.9, stranded=True) == ([], 0.5)
    assert probes_due(replicas, 1.1, stranded=True) == ([sound, changed, empty], 0.5)


@pytest.mark.parametrize(("age", "interval"), [(0, 0.5), (8, 2), (1000, 30)])
def test_names_are_looked_up_less_often_as_a_failure_ages(age, interval):
    never_used = status("000", down_since=age)
    assert probes_due([status(down_since=0), never_used], age, stranded=False)[1] == interval


@pytest.mark.parametrize(
    ("shards", "held", "changed"),
    [(0, [0, 1, 0], [1, 0, 0]), (2, [1, 1, 0], [0, 0, 0]), (slice(None), [0, 0, 0], [1, 1, 0])],
)
def test_only_held_shards_become_changed_and_earlier_masks_stay_as_they_were(shards, held, changed):
    replica = status()
    before = replica.held, replica.changed
    replica.mark_changed(shards)
    assert (replica.held.tolist(), replica.changed.tolist()) == (held, changed)
    assert [mask.tolist() for mask in before] == [[1, 1, 0], [0, 0, 0]]


def test_a_holder_is_expected_back_until_it_has_been_down_for_the_timeout():
    down = [status(down_since=100)]
    assert may_return(down, 0, now=109, timeout=10)
    assert not may_return(down, 0, now=110, timeout=10)
    assert not may_return(down, 2, now=109, timeout=10)
    assert not may_return([status()], 0, now=109, timeout=10)


def test_a_server_without_the_dataset_is_asked_once_more_if_its_answer_is_old():
    lacking = [status("000", lacked_at=100)]
    assert not may_return(lacking, 0, now=100.1, timeout=10)
    assert may_return(lacking, 0, now=101, timeout=10)


def test_a_replica_is_covered_only_when_it_is_down_and_others_have_all_its_shards():
    lost = status(down_since=0)
    assert is_covered(lost, [lost, status("100"), status("000", changed="010")])
    assert not is_covered(lost, [lost, status("100"), status("010", down_since=0)])
    assert not is_covered(status(), [status()])


def test_a_replica_is_forgotten_for_a_newer_one_or_else_after_the_timeout():
    lost, older, newer = status(down_since=100), status(), status(listed_at=101)
    assert is_replaced(lost, [lost, older, newer], now=102, timeout=10)
    assert not is_replaced(lost, [lost, older], now=102, timeout=10)
    assert is_replaced(lost, [lost, older], now=110, timeout=10)
    assert not is_replaced(lost, [lost], now=110, timeout=10)


def test_a_replica_that_is_dormant_is_not_probed():
    assert probes_due([status(down_since=0, dormant=True)], 5, stranded=True)[0] == []
