import gzip
import random
import struct
import zlib

import pytest

import shardwire
from shardwire import CorruptDataError
from support.record_files import tfrecords

RECORDS = [b"first", b"", b"third record"]
WHOLE = tfrecords(RECORDS)


@pytest.fixture
def opened(tmp_path):
    def opened(data, name="data.tfrecord"):
        (tmp_path / name).write_bytes(data)
        return shardwire.open(tmp_path / name)

    return opened


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_records_may_span_chunks_and_compression_needs_no_suffix(opened, pack):
    rng = random.Random(0)
    # The second header straddles the first MiB's end.
    records = [rng.randbytes(size) for size in ((1 << 20) - 21, 0, 2_200_000, 7)]
    assert list(opened(pack(tfrecords(records)), "a.TFRecords-00000-of-00001")) == records


@pytest.mark.parametrize("size", [376, 559_903])
def test_a_length_that_looks_like_a_magic_number_is_a_length(opened, size):
    assert list(opened(tfrecords([b"x" * size]))) == [b"x" * size]


def test_a_cut_is_noticed_wherever_it_splits_a_record(opened):
    for size in set(range(len(WHOLE))) - {0, 21, 37}:
        record = (size > 21) + (size > 37)
        with pytest.raises(CorruptDataError, match=f"ends at byte {size}, inside record {record}"):
            opened(WHOLE[:size])


def test_any_flipped_bit_is_noticed(opened):
    for at in range(0, len(WHOLE), 3):
        record = (at >= 21) + (at >= 37)
        with pytest.raises(CorruptDataError, match=f"ecord {record} of .*data.tfrecord.* checksum"):
            list(opened(WHOLE[:at] + bytes([WHOLE[at] ^ 1 << at % 8]) + WHOLE[at + 1 :]))


def test_damaged_data_fails_only_its_record(opened):
    source = opened(WHOLE.replace(b"third", b"thirD"))
    with pytest.raises(CorruptDataError) as caught:
        source.get_batch([0, 2, 1])
    assert (caught.value.index, source.get_batch([1, 0])) == (2, [b"", b"first"])


def test_a_length_over_the_limit_is_refused_at_once(opened):
    for length in 1 << 31, 2**64 - 1:
        header = tfrecords([struct.pack("<Q", length)])[12:]
        with pytest.raises(CorruptDataError, match=r"Record 3 of .* the limit is 1 GiB"):
            opened(WHOLE + header)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_without_a_suffix_are_known_by_their_start(tmp_path, pack):
    for name in "train-00000-of-00002", "train-00001-of-00002":
        (tmp_path / name).write_bytes(pack(WHOLE))
    assert list(shardwire.open(tmp_path)) == list(shardwire.open(tmp_path / "tr*")) == RECORDS * 2
