import random

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from shardwire_core.errors import CorruptDataError
from shardwire_protos import compression
from shardwire_protos.compression import Decompressor
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed
from shardwire_protos.shard_map import ShardMap

PLAIN, COMPRESSED = 0, 1
WORDS = b"words that the records share " * 10
NOISE = random.Random(0).randbytes(300_000)
# At these sizes a frame's header changes its form, or the frame takes more blocks.
SIZES = [255, 256, 65_791, 65_792, 131_073, 300_000]
contents = (
    st.binary()
    | st.just(WORDS[:50])
    | st.sampled_from(SIZES).map(bytes)
    | st.sampled_from(SIZES).map(lambda size: NOISE[:size])
)


def decompress(stored, shards=None, max_bytes=1 << 40, dictionary=None):
    ones = np.ones(2, np.int64)
    details = {"compressed": np.array([PLAIN, COMPRESSED])}
    shard_map = ShardMap(("a.bag", "b.bagz"), ones, ones, ones.astype(np.uint64), details)
    description = Description("d", "bagz", shard_map, {"dictionary": dictionary or b""})
    sizes = np.array(list(map(len, stored)), np.int64)
    packed = Packed(len(stored), sizes, b"head" + b"".join(stored) + b"seal", start=4)
    shards = np.array(shards or [COMPRESSED] * len(stored))
    return Decompressor(description)(packed, shards, np.arange(len(stored)), max_bytes)


@given(
    st.lists(st.tuples(contents, st.sampled_from([PLAIN, COMPRESSED])), max_size=6),
    st.fixed_dictionaries({"write_content_size": st.booleans(), "write_checksum": st.booleans()}),
    st.sampled_from([None, WORDS]),
    st.integers(1, 400_000),
)
def test_the_leading_records_that_fit_come_back(items, options, dictionary, max_bytes):
    records, shards = zip(*items, (b"one frame at least", COMPRESSED), strict=True)
    words = dictionary and zstandard.ZstdCompressionDict(dictionary)
    compress = zstandard.ZstdCompressor(dict_data=words, **options).compress
    stored = [
        compress(record) if record and shard == COMPRESSED else record
        for record, shard in zip(records, shards, strict=True)
    ]
    expected = list(records)
    while len(expected) > 1 and sum(map(len, expected)) > max_bytes:
        expected.pop()
    assert decompress(stored, shards, max_bytes, dictionary) == (expected, sum(map(len, expected)))


@pytest.mark.parametrize("checksum", [False, True])
def test_ordinary_frames_are_not_decompressed_one_by_one(monkeypatch, checksum):
    monkeypatch.delattr(Decompressor, "_one")
    records = [b"a", WORDS, *map(bytes, SIZES), *(NOISE[:size] for size in SIZES)]
    compress = zstandard.ZstdCompressor(write_checksum=checksum).compress
    assert decompress([*map(compress, records), b""])[0] == [*records, b""]


def test_a_frame_of_nothing_is_an_empty_record():
    assert decompress([zstandard.compress(b""), zstandard.compress(b"a")]) == ([b"", b"a"], 1)


@pytest.mark.parametrize("content", [b"short", WORDS, NOISE], ids=["raw", "packed", "blocks"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda frame: frame[:-1],
        lambda frame: frame[:3],
        lambda frame: frame[1:],
        lambda frame: frame + b"junk",
        lambda frame: frame + frame,
    ],
    ids=["cut", "stub", "headless", "junk", "two frames"],
)
def test_a_record_that_is_not_exactly_one_frame_is_named(content, damage):
    frame = zstandard.compress(content)
    with pytest.raises(CorruptDataError, match=r"Record 1 of b\.bagz does not decompress"):
        decompress([frame, damage(frame), frame])


def test_no_flipped_bit_gives_other_data_where_frames_have_checksums():
    frame = zstandard.ZstdCompressor(write_checksum=True).compress(WORDS)
    outcomes = set()
    for bit in range(8 * len(frame)):
        try:
            outcomes.update(
                decompress([(int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))])[0]
            )
        except CorruptDataError:
            outcomes.add("refused")
    assert outcomes - {WORDS} == {"refused"}


@pytest.mark.parametrize("stated", [True, False])
def test_a_record_that_expands_beyond_the_limit_is_refused(monkeypatch, stated):
    monkeypatch.setattr(compression, "MAX_RECORD_BYTES", 1 << 20)
    compress = zstandard.ZstdCompressor(write_content_size=stated).compress
    assert decompress([compress(bytes(1 << 20))])[1] == 1 << 20
    with pytest.raises(CorruptDataError, match="more than the limit"):
        decompress([compress(bytes((1 << 20) + 1))])


def test_a_damaged_dictionary_is_our_own_error():
    with pytest.raises(CorruptDataError, match="another dictionary"):
        decompress([zstandard.compress(b"a")], dictionary=b"\x37\xa4\x30\xec" + b"\xff" * 100)


@pytest.mark.parametrize("dictionary", [None, WORDS])
def test_a_large_frame_that_states_no_size_is_measured_and_then_read(monkeypatch, dictionary):
    monkeypatch.setattr(compression, "_UNMEASURED_BYTES", 1000)
    words = dictionary and zstandard.ZstdCompressionDict(dictionary)
    frame = zstandard.ZstdCompressor(dict_data=words, write_content_size=False).compress(
        WORDS + NOISE
    )
    assert decompress([frame], dictionary=dictionary)[0] == [WORDS + NOISE]
