import random

import pytest

import shardwire
from shardwire import CorruptDataError
from shardwire_server.formats import arrayrecord
from support.record_files import write_array_record
from support.shards import make_records

RECORDS = make_records(300)


@pytest.mark.parametrize(
    "options",
    [
        "group_size:1",
        "group_size:7,snappy",
        "group_size:64,transpose:true,brotli:1",
        "group_size:900,pad_to_block_boundary:true",
    ],
)
def test_every_way_of_writing_is_read_across_block_borders(tmp_path, options):
    records = [*make_records(1500), *[b""] * 1000, *make_records(3, 70_000, 140_000)]
    write_array_record(tmp_path / "a.array_record", records, options)
    source = shardwire.open(tmp_path, memory_cache_size=50_000)
    order = random.Random(0).choices(range(len(records)), k=300)
    assert source.get_batch(order) == [records[at] for at in order]
    assert list(source) == records


def test_a_chunks_header_may_lie_anywhere_around_a_blocks_header(tmp_path):
    expected = []
    for size in range(65_380, 65_440, 3):
        expected += (records := [bytes(size), b"next", b"last"])
        write_array_record(tmp_path / f"{size}.arrayrecord", records, "group_size:1,uncompressed")
    assert list(shardwire.open(tmp_path)) == expected


@pytest.fixture
def path(tmp_path):
    return write_array_record(tmp_path / "a.array_record", RECORDS, "group_size:1,uncompressed")


def test_a_cut_file_is_refused_even_at_a_chunks_end(path):
    whole = path.read_bytes()
    after_record = whole.index(RECORDS[9]) + len(RECORDS[9])
    for size in 0, 10, 64, 80, after_record, 1 << 16, len(whole) - (1 << 16), len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(CorruptDataError, match=r"a\.array_record"):
            shardwire.open(path)


def test_a_flipped_bit_fails_only_its_record(path):
    data = bytearray(path.read_bytes())
    data[data.index(RECORDS[5]) + 7] ^= 1
    path.write_bytes(data)
    source = shardwire.open(path)
    with pytest.raises(CorruptDataError, match=r"chunk at byte [\d,]+ of .*a\.array_re") as caught:
        source.get_batch(range(10))
    assert (caught.value.index, source.get_batch([4, 6])) == (5, [RECORDS[4], RECORDS[6]])


def test_no_flipped_bit_in_a_chunks_header_gives_other_records(path):
    whole = path.read_bytes()
    for at in range(64, 104, 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        with pytest.raises(CorruptDataError, match=r"a\.array_record"):
            shardwire.open(path)[0]


def test_reads_go_on_when_the_decoding_process_dies(path):
    source = shardwire.open(path)
    arrayrecord._child.peek()[0]._process.kill()
    assert source[7] == RECORDS[7]


def test_the_block_order_keeps_groups_whole(tmp_path):
    write_array_record(tmp_path / "a.array_record", [bytes(10_000)] * 100, "group_size:30")
    write_array_record(tmp_path / "b.array_record", RECORDS)
    blocks = shardwire.open(tmp_path)._view.description.blocks
    assert (blocks.shards.tolist(), blocks.records.tolist()) == ([0] * 4, [30, 30, 30, 10])
