import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire.transport.cluster.routing import HedgeBudget, Pace, assign, late_after, preference
from shardwire_core.backoff import Backoff

SHARDS = 6
shard_numbers = st.integers(0, SHARDS - 1)
masks = st.lists(st.booleans(), min_size=SHARDS, max_size=SHARDS).map(np.array)


def pace_of(seconds, now=0.0):
    pace = Pace()
    pace.record(seconds, 0, now)
    return pace


def first_choices(paces, now=0.0):
    rng = random.Random(0)
    firsts = Counter(preference(paces, now, rng)[0] for _ in range(4000))
    return [firsts[at] / 4000 for at in range(len(paces))]


@given(st.lists(shard_numbers, min_size=1), st.lists(masks, max_size=5))
def test_each_record_goes_to_the_first_holder_of_its_shard(shards, holdings):
    expected = [next((at for at, held in enumerate(holdings) if held[s]), -1) for s in shards]
    assert assign(np.array(shards), holdings).tolist() == expected


@given(st.lists(st.tuples(st.none() | st.floats(1e-12, 1), st.integers(0, 64), st.booleans())))
def test_every_replica_is_ranked_and_overdue_ones_come_last(states):
    paces = [Pace(speed, 0.0, running, late) for speed, running, late in states]
    order = preference(paces, 1.0, random.Random(0))
    assert sorted(order) == list(range(len(paces)))
    assert [paces[at].overdue for at in order] == sorted(pace.overdue for pace in paces)


def test_equal_replicas_share_the_load_and_a_slow_one_gets_little():
    equal = first_choices([pace_of(0.01), pace_of(0.01), Pace()])
    assert equal == pytest.approx([1 / 3] * 3, abs=0.03)
    assert 0 < first_choices([pace_of(0.01), pace_of(0.1)])[1] < 0.02


def test_a_fast_replica_does_not_look_slow_for_being_busy():
    busy = Pace(running=3)
    busy.record(0.03, 0, 0.0)
    busy.running -= 1
    assert first_choices([busy, pace_of(0.1)])[1] < 0.05


def slow_at(*times, seconds=1.0):
    pace = Pace()
    for now in times:
        pace.record(seconds, 0, now, [pace_of(0.01)])
    return pace


@pytest.mark.parametrize("seconds", [0.1, 1, 10])
def test_a_replica_whose_first_answers_were_slow_is_used_again_within_seconds(seconds):
    cold = slow_at(0, 0.01, 0.02, seconds=seconds)
    assert first_choices([pace_of(0.01, 4), cold], now=4)[1] > 0.15


def test_a_hiccup_of_a_replica_that_has_long_been_fast_is_forgotten_within_seconds():
    pace = slow_at(0)
    for now, seconds in [*((now, 0.01) for now in range(1, 60)), (60, 2), (60, 2), (60, 2)]:
        pace.record(seconds, 0, now, [pace_of(0.01)])
    assert first_choices([pace_of(0.01, 64), pace], now=64)[1] > 0.15


def test_a_replica_that_stays_slow_is_tried_ever_less_often():
    rng, slow, tries = random.Random(0), Pace(), []
    for now in np.arange(0, 120, 0.01):
        if preference([fast := pace_of(0.01, now), slow], now, rng)[0]:
            slow.record(1.0, 0, now, [fast])
            tries.append(now)
    assert tries[1] < 2 and len(tries) <= 10


def test_a_replica_that_was_slow_for_long_is_tried_again_and_soon_trusted():
    recovered = slow_at(-60, 0)
    assert first_choices([pace_of(0.01, 60), recovered], now=60)[1] > 0.1
    recovered.record(0.01, 0, 60)
    assert first_choices([pace_of(0.01, 60), recovered], now=60)[1] > 0.2


@given(st.lists(st.floats(0, 1e3)), st.integers(0, 1 << 30))
def test_a_fetch_is_late_within_the_documented_bounds(seconds, size):
    assert 0.3 <= late_after([Pace(), *map(pace_of, seconds)], size) <= 1.5


@given(st.lists(st.floats(0, 0.1), min_size=50, max_size=500))
def test_hedges_stay_within_their_budget_when_every_fetch_is_late(gaps):
    budget, hedges = HedgeBudget(0.0), 0
    for now in itertools.accumulate(gaps):
        budget.earn()
        hedges += budget.spend(now)
    assert 16 <= hedges <= 16 + 0.05 * len(gaps) + sum(gaps) + 1e-6


def test_pauses_grow_to_a_bound_and_differ_between_clients():
    one, other = ([backoff.next() for _ in range(20)] for backoff in (Backoff(), Backoff()))
    assert one != other
    assert one[0] <= 0.02 and all(0.2 <= pause <= 0.4 for pause in one[5:])
