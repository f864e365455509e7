import bisect
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire_protos.description import Description
from shardwire_protos.shard_map import NOT_HELD, ShardMap
from shardwire_protos.v1 import shardwire_pb2 as pb


def map_of(lengths, interleaved=False):
    lengths = np.array(lengths, np.int64)
    names = tuple(f"shard-{shard}" for shard in range(len(lengths)))
    fingerprints = ~np.arange(len(lengths), dtype=np.uint64)
    details = {"compressed": lengths % 2}
    return ShardMap(names, lengths, lengths.clip(0) * 8, fingerprints, details, interleaved)


@given(st.lists(st.integers(0, 3) | st.integers(0, 10**12), min_size=1, max_size=30), st.data())
def test_an_index_is_located_in_the_shard_that_owns_it(lengths, data):
    starts = [0, *itertools.accumulate(lengths)]
    edges = [start + step for start in starts for step in (-1, 0, 1)]
    others = data.draw(st.lists(st.integers(0, starts[-1])))
    indices = [index for index in edges + others if 0 <= index < starts[-1]]
    shards, local = map_of(lengths).locate(np.array(indices, np.int64))
    assert shards.tolist() == [bisect.bisect_right(starts, index) - 1 for index in indices]
    assert (np.array(starts)[shards] + local).tolist() == indices


@given(st.integers(1, 9), st.integers(0, 50))
def test_interleaved_shards_take_turns(count, length):
    dealt = [range(length)[shard::count] for shard in range(count)]
    shards, local = map_of(list(map(len, dealt)), interleaved=True).locate(np.arange(length))
    assert [dealt[shard][at] for shard, at in zip(shards, local, strict=True)] == [*range(length)]


@given(st.lists(st.integers(NOT_HELD, 10**12), min_size=1, max_size=10), st.booleans())
def test_a_description_survives_the_wire_and_pickling(lengths, interleaved):
    description = Description("é", "bagz", map_of(lengths, interleaved), {"dictionary": b"\0"})
    message = pb.Dataset.FromString(description.to_message().SerializeToString())
    for copy in (Description.from_message(message), pickle.loads(pickle.dumps(description))):
        assert copy == description
        assert copy.to_message() == message


def test_a_server_that_lacks_a_shard_claims_no_length_or_fingerprint():
    message = Description("a", "bagz", map_of([3, NOT_HELD])).to_message()
    assert (message.length, message.fingerprint, message.shard_lengths) == (-1, "", [3, -1])


@pytest.mark.parametrize("field", ["shard_names", "shard_lengths", "shard_fingerprints"])
def test_a_description_whose_lists_differ_in_length_is_refused(field):
    message = Description("a", "bagz", map_of([3, 4])).to_message()
    getattr(message, field).pop()
    with pytest.raises(ValueError, match="Not every list"):
        Description.from_message(message)
