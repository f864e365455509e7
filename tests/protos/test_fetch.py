import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire_core.arrays import fitting
from shardwire_protos.checksum import GarbledError, check_seal, sealed
from shardwire_protos.fetch import (
    Request,
    Selection,
    pack_reply,
    pack_request,
    read_selection,
    unpack_reply,
    unpack_request,
)
from shardwire_protos.v1 import shardwire_pb2 as pb

# The longer ones lie where a size needs one more byte.
batches = st.lists(st.binary() | st.sampled_from([127, 128, 16383, 16384]).map(bytes), max_size=40)
seeds = st.integers(0, (1 << 64) - 1)


def selection_of(records):
    def copy_to(out):
        out[:] = np.frombuffer(b"".join(records), np.uint8)

    return Selection(len(records), np.array(list(map(len, records)), np.int64), copy_to)


@given(batches, seeds)
def test_records_survive_packing(records, seed):
    reply = pack_reply(selection_of(records), seed)
    check_seal(reply, seed)
    assert unpack_reply(reply, len(records))[:] == records
    assert read_selection(selection_of(records))[:] == records


@given(st.integers(0, 9), st.integers(250, 260), st.integers(0, 300), st.integers(0, 300))
def test_many_records_of_one_size_keep_their_zeros_in_any_run(size, count, first, last):
    records = [bytes([at % 256, 0, 0] * 3)[:size] for at in range(count)]
    packed = unpack_reply(pack_reply(selection_of(records), 0), count)
    assert packed[first:last] == records[first:last] and packed[:] == records


@given(batches, seeds)
def test_our_framing_and_protobufs_are_interchangeable(records, seed):
    message = pb.FetchResponse.FromString(pack_reply(selection_of(records), seed))
    assert (message.count, message.data) == (len(records), b"".join(records))
    assert np.frombuffer(message.sizes, "<u4").tolist() == list(map(len, records))
    assert unpack_reply(message.SerializeToString(), len(records))[:] == records


def test_the_checksum_shows_any_flipped_bit_any_cut_and_another_request():
    reply = pack_reply(selection_of([b"one", b"", b"three"]), 7)
    number = int.from_bytes(reply)
    flipped = [(number ^ 1 << bit).to_bytes(len(reply)) for bit in range(8 * len(reply))]
    for message in [*flipped, *(reply[:size] for size in range(len(reply)))]:
        with pytest.raises(GarbledError):
            check_seal(message, 7)
    with pytest.raises(GarbledError):
        check_seal(reply, 8)


@pytest.mark.parametrize(
    "body",
    [
        pb.FetchResponse(count=3, sizes=bytes(12)).SerializeToString(),
        pb.FetchResponse(count=2, sizes=bytes(4)).SerializeToString(),
        pb.FetchResponse(count=1, sizes=b"\2\0\0\0", data=b"a").SerializeToString(),
        pb.FetchResponse(count=1, sizes=b"\2\0\0\0", data=b"ab").SerializeToString()[:-1],
        b"\x08\x01\x12\xff\xff\x7f",
        b"\x08" + b"\xff" * 20,
    ],
)
def test_a_reply_that_does_not_add_up_is_garbled_whatever_its_checksum(body):
    with pytest.raises(GarbledError):
        unpack_reply(sealed(body, 0), asked=2)


@given(
    st.text(),
    st.lists(st.tuples(st.integers(0, (1 << 32) - 1), st.integers(0, (1 << 63) - 1))),
    st.lists(seeds),
    st.integers(1, 16 << 20),
)
def test_a_request_survives_packing(name, places, fingerprints, max_bytes):
    shards, indices = np.array(places, np.int64).reshape(-1, 2).T
    request = Request(name, shards, indices, np.array(fingerprints, np.uint64), max_bytes)
    found = unpack_request(pack_request(request))
    assert list(zip(found.shards.tolist(), found.indices.tolist(), strict=True)) == places
    assert found.fingerprints.tolist() == fingerprints
    assert (found.dataset, found.max_bytes) == (name, max_bytes)


@given(st.lists(st.integers(0, 20), min_size=1), st.integers(0, 100))
def test_a_budget_takes_the_longest_prefix_that_fits_and_at_least_one(sizes, budget):
    longest = max(count for count in range(len(sizes) + 1) if sum(sizes[:count]) <= budget)
    assert fitting(np.array(sizes), budget) == max(1, longest)
