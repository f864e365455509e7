"""Routing, assembly and scattering, which need no server."""

import itertools
import random
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire import DatasetChangedError
from shardwire.transport.cluster.assembly import assemble, compare
from shardwire.transport.cluster.routing import HedgeBudget, Pace, assign, late_after, preference
from shardwire.transport.scatter import read_parts
from shardwire_core.backoff import Backoff
from shardwire_protos.description import Description
from shardwire_protos.fetch import Records
from shardwire_protos.shard_map import NOT_HELD, ShardMap

SHARDS = 6
shard_numbers = st.integers(0, SHARDS - 1)
masks = st.lists(st.booleans(), min_size=SHARDS, max_size=SHARDS).map(np.array)
clusters = st.lists(masks, min_size=1, max_size=5)
EVERYTHING = np.ones(SHARDS, bool)


def described(held, altered=None):
    numbers = np.arange(len(held))
    shard_map = ShardMap(
        tuple(f"shard-{number}" for number in numbers),
        np.where(held, 10 * numbers, NOT_HELD),
        held * 100 * numbers,
        (held * (1 + numbers + 50 * (numbers == altered))).astype(np.uint64),
        {"compressed": held * (numbers % 2)},
    )
    return Description("train", "bagz", shard_map)


def pace_of(seconds, now=0.0):
    pace = Pace()
    pace.record(seconds, 0, now)
    return pace


def first_choices(paces, now=0.0):
    rng = random.Random(0)
    firsts = Counter(preference(paces, now, rng)[0] for _ in range(4000))
    return [firsts[at] / 4000 for at in range(len(paces))]


@given(clusters)
def test_the_assembled_map_is_what_one_server_with_those_shards_would_have(holdings):
    whole = assemble({f"s{at}": described(held) for at, held in enumerate(holdings)})
    assert whole.to_message() == described(np.any(holdings, axis=0)).to_message()


@given(clusters, masks, shard_numbers)
def test_a_copy_that_differs_is_named_with_both_its_servers(holdings, odd, shard):
    odd[shard] = holdings[-1][shard] = True
    servers = {f"s{at}": described(held) for at, held in enumerate(holdings)}
    with pytest.raises(DatasetChangedError, match=f"copies of shard-{shard} differ") as raised:
        assemble({**servers, "odd": described(odd, altered=shard)})
    named = set(str(raised.value).split()[0:3:2])
    assert named in [{"odd", f"s{at}"} for at, held in enumerate(holdings) if held[shard]]


def test_servers_that_list_other_shards_disagree():
    with pytest.raises(DatasetChangedError, match="one lists 6 shards and the other 5"):
        assemble({"a": described(EVERYTHING), "b": described(EVERYTHING[1:])})


@given(masks, shard_numbers, st.integers(1, SHARDS))
def test_a_returning_server_is_trusted_only_with_the_shards_that_match(held, altered, count):
    same, changed = compare(described(EVERYTHING), described(held[:count], altered))
    for shard in range(SHARDS):
        assert same[shard] == (shard < count and held[shard] and shard != altered)
        assert changed[shard] == (shard >= count or (held[shard] and shard == altered))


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


def test_a_replica_that_was_slow_is_tried_again_and_soon_trusted():
    recovered = pace_of(1.0)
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


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 50)), min_size=1), st.integers(1, 1000))
def test_a_scattered_read_gives_leading_records_in_order(places, max_bytes):
    parts, sizes = np.array(places).T

    def read(part, at, budget):
        assert (parts[at] == part).all()
        count = max(1, int((np.cumsum(sizes[at]) <= budget).sum()))
        return Records(at[:count].tolist(), int(sizes[at[:count]].sum()))

    values = read_parts(parts, read, max_bytes).values
    assert values == list(range(max(1, len(values))))
    assert len(values) == len(parts) or sizes.sum() >= max_bytes


def test_a_scattered_read_that_fails_leaves_nothing_running():
    started, ended = threading.Event(), threading.Event()

    def read(part, at, budget):
        if part == 0:
            started.wait(30)
            raise DatasetChangedError("part 0")
        started.set()
        ended.wait(0.1)
        ended.set()

    with pytest.raises(DatasetChangedError):
        read_parts(np.array([0, 1]), read, 100)
    assert ended.is_set()
