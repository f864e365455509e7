import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire import DatasetChangedError
from shardwire.transport.cluster.assembly import assemble, compare
from shardwire_protos.description import Description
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
