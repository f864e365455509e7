import numpy as np
import pytest

from shardwire.order.division import Division
from shardwire_protos.description import Description
from shardwire_protos.natural_blocks import BLOCK_BYTES, NaturalBlocks
from shardwire_protos.shard_map import ShardMap
from shardwire_protos.v1 import shardwire_pb2 as pb

SHARDS = ShardMap(
    ("a", "b", "c"), np.array([5, 9, 4]), np.array([1, 2 * BLOCK_BYTES, 1]), np.zeros(3, np.uint64)
)


def blocks_of(*rows):
    return NaturalBlocks(*np.array(rows).T)


def test_small_neighbours_join_within_their_shard_whichever_others_are_held():
    half, large = BLOCK_BYTES // 2, 3 * BLOCK_BYTES
    first = [(0, 1, half), (0, 0, half), (0, 2, half), (0, 3, half), (0, 4, large), (0, 5, 9)]
    second = [(1, 1, half), (1, 1, half), (1, 1, half)]
    merged = blocks_of(*first, *second).merged()
    assert merged.records.tolist() == [3, 3, 4, 5, 2, 1]
    assert merged == blocks_of(*second).merged().united(blocks_of(*first).merged())
    assert merged.united(merged) == merged


def test_a_shard_without_blocks_is_cut_as_plain_ranges_in_its_place():
    sent = Description("d", "any", SHARDS, blocks=blocks_of((0, 2, 7), (0, 3, 7), (2, 4, 7)))
    assert Description.from_message(sent.to_message()) == sent
    assert Division.of_dataset(sent).text == "1x2,1x3,2x4,1x1,1x4"


@pytest.mark.parametrize(
    ("shards", "records", "sizes"),
    [
        ([0], [4], [1]),
        ([0, 0], [5, 0], [1, 1]),
        ([0, 0], [6, -1], [1, 1]),
        ([2, 0], [4, 5], [1, 1]),
        ([3], [1], [1]),
        ([-1], [4], [1]),
        ([0], [5], [-1]),
        ([0], [5], [2**62]),
        ([0], [5], []),
    ],
)
def test_blocks_that_do_not_cover_their_shards_are_refused(shards, records, sizes):
    with pytest.raises(ValueError, match=r"blocks|inhomogeneous"):
        NaturalBlocks.from_message(pb.Blocks(shards=shards, records=records, sizes=sizes), SHARDS)
