import codecs
import gzip
import json
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import shardwire
from shardwire import CorruptDataError
from shardwire_core import unpacking
from shardwire_server import formats
from shardwire_server.formats import jsonl
from support.record_files import json_lines
from support.shards import write_bag

VALUES = [{"text": "a\u2028b", "n": 1}, [1, 2], None, "é", {"text": ""}]
CLEAN = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES).encode()
FORMS = {
    "bom": codecs.BOM_UTF8 + CLEAN,
    "bom on a blank line": codecs.BOM_UTF8 + b"\r\n" + CLEAN,
    "bom on every line": b"".join(codecs.BOM_UTF8 + line for line in CLEAN.splitlines(True)),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b"\n\r\n") + b"\n  ",
    "indented": CLEAN.replace(b"\n", b" \n\t"),
    "no last newline": CLEAN[:-1],
}
PACKS = {".jsonl": bytes, ".JSONL.GZ": gzip.compress, ".ndjson.zst": zstandard.compress}


@pytest.fixture
def opened(tmp_path):
    def opened(data, name="data.jsonl", **options):
        (tmp_path / name).write_bytes(data)
        return shardwire.open(tmp_path / name, **options)

    return opened


@pytest.mark.parametrize("suffix", PACKS)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, suffix):
    for number, data in enumerate(FORMS.values()):
        (tmp_path / f"{number}{suffix}").write_bytes(PACKS[suffix](data))
    for litter in f"._0{suffix}", ".DS_Store":
        (tmp_path / litter).write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    for path in tmp_path, tmp_path / f"*{suffix}":
        assert list(shardwire.open(path)) == VALUES * len(FORMS)


def test_compression_is_known_by_content_and_may_differ_between_files(tmp_path):
    for name, pack in ("a.jsonl", gzip.compress), ("b.jsonl.gz", bytes), ("c.jsonl", bytes):
        (tmp_path / name).write_bytes(pack(CLEAN))
    order = random.Random(0).choices(range(15), k=40)
    assert shardwire.open(tmp_path).get_batch(order) == [VALUES[at % 5] for at in order]


def test_values_are_those_of_json_loads(opened):
    lines = [
        *("NaN", "-Infinity", "1e999", "-0", "-0.0", "1E2", "0.1234567890123456789", "5e-324"),
        *(str(2**64), str(-(2**63) - 1), str(10**40), r'"\ud83d"', r'"\ud83d\ude00\u0000"'),
        '{"a": 1, "b": 2, "a": 3}',
    ]
    assert repr(list(opened("\n".join(lines).encode()))) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("seed", range(30))
def test_lines_and_their_numbers_do_not_depend_on_where_chunks_end(seed):
    rng, emitted = random.Random(seed), [np.empty(0, np.int64)]
    data = b"1\n" + b"".join(rng.choices([b"\n", b"\r\n", b" ", b"\t", b"{}", b"\0"], k=600))
    size = rng.randint(1, 80)
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    count = jsonl.scan_lines("a", chunks, emitted.append)["records"]
    ends, numbers = np.split(np.concatenate(emitted), [count])
    lines = {n: line.strip() for n, line in enumerate(data.split(b"\n"), 1) if line.strip()}
    found = [data[start:end].strip() for start, end in zip([0, *ends], ends, strict=False)]
    assert found == list(lines.values())
    assert [*range(1, count - len(numbers) + 1), *numbers] == list(lines)


@pytest.mark.parametrize("blank", [0, 3])
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"a": 1,}', "is not JSON .* at column [89]"),
        (b'{"a": "cut', "is not JSON"),
        (b"1 2", "is not JSON"),
        (b"\0" * 100, "is not JSON"),
        (b'"caf\xe9"', "is not UTF-8: it holds the byte 0xe9"),
        (b"[" * 100_000 + b"]" * 100_000, "is nested more deeply"),
        (b"1" * 100_000, "does not load"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_bad_line_fails_only_its_record_and_is_named(opened, line, fault, blank):
    source = opened(b"0\n" + b"\n" * blank + b"1\n" + line + b"\n3\n")
    with pytest.raises(CorruptDataError, match=f"Line {3 + blank} of data.jsonl {fault}") as caught:
        source.get_batch([3, 0, 2, 1])
    assert (caught.value.index, caught.value.shard) == (2, "data.jsonl")
    assert source.get_batch([0, 1, 3]) == [0, 1, 3]


def test_a_bad_first_line_of_lists_is_not_taken_for_an_array(opened):
    assert opened(b"[1,\n[2]\n[3]\n")[1:].get_batch([0, 1]) == [[2], [3]]


ROWS = [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(ROWS).encode(), "is one JSON array"),
        (json.dumps(ROWS * 20_000).encode() + b"\n", "is one JSON array"),
        (codecs.BOM_UTF8 + json.dumps(ROWS, indent=2).encode(), "is one JSON array"),
        (b'[{"a": 1},\r\n{"a": 2}]\r\n', "is one JSON array"),
        (json.dumps([{"a": "x" * 99_999}] * 3).replace("}, ", "},\n").encode(), "one JSON array"),
        (json.dumps(["x" * 99_999] * 3, indent=0).encode(), "is one JSON array"),
        (gzip.compress(json.dumps(ROWS, indent=2).encode(), mtime=0), "is one JSON array"),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS).encode(), "is indented JSON"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.decode().encode("utf-16-le"), "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_file_that_is_something_else_is_named_as_that(opened, data, message):
    with pytest.raises(CorruptDataError, match=f"data.jsonl .*{message}"):
        opened(data)


def test_one_list_is_a_record_if_the_user_or_another_file_says_so(opened, tmp_path):
    assert list(opened(json_lines([ROWS]), check_lines=False)) == [ROWS]
    (tmp_path / "more.jsonl").write_bytes(json_lines([ROWS, ROWS]))
    assert list(shardwire.open(tmp_path)) == [ROWS] * 3


@pytest.mark.parametrize(
    "pack", [gzip.compress, zstandard.ZstdCompressor(write_checksum=True).compress]
)
def test_a_cut_or_damaged_compressed_file_is_refused(opened, pack):
    whole = pack(CLEAN)
    for size in 4, 12, len(whole) // 2, len(whole) - 4, len(whole) - 1, len(whole) + 9:
        with pytest.raises(CorruptDataError, match=f"data.jsonl ends inside .* at byte {size}"):
            opened((whole * 2)[:size])
    with pytest.raises(CorruptDataError, match=r"data\.jsonl does not unpack before byte"):
        opened(whole[:-1] + bytes([whole[-1] ^ 1]))


def test_a_bomb_is_refused_long_before_its_end(opened, monkeypatch):
    monkeypatch.setattr(unpacking, "_FREE_BYTES", 1 << 20)
    with pytest.raises(CorruptDataError, match=r"first 4,096 bytes .* 1 MiB plus 500 times"):
        opened(zstandard.compress(b"\n" * (2 << 20)) * 100_000)


def test_an_endless_line_is_refused_at_the_limit_in_little_memory():
    def endless():
        yield b"1\n\n"
        while True:
            yield chunk

    chunk = b"x" * (1 << 20)
    tracemalloc.start()
    with pytest.raises(CorruptDataError, match="Line 3 of a is over the limit of 1 GiB"):
        jsonl.scan_lines("a", endless(), lambda numbers: None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


@pytest.mark.parametrize("pack", [bytes, zstandard.compress])
def test_indexing_ten_times_as_much_takes_no_more_memory(tmp_path, pack):
    def peak(times):
        (path := tmp_path / f"{times}.jsonl").write_bytes(some * times)
        tracemalloc.start()
        assert len(shardwire.open(path)) == 20_000 * times
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    rng = random.Random(0)
    some = pack(json_lines(rng.randbytes(20).hex() for _ in range(20_000)).replace(b"\n", b"\n\n"))
    peak(1)
    assert peak(50) < 1.25 * peak(5)


def test_metadata_is_a_folders_data_only_if_it_has_no_other(tmp_path):
    (tmp_path / "metadata.jsonl").write_bytes(CLEAN)
    assert list(shardwire.open(tmp_path)) == VALUES
    (tmp_path / "year=1").mkdir()
    pq.write_table(pa.table({"a": [7]}), tmp_path / "year=1/part.parquet")
    assert list(shardwire.open(tmp_path)) == [{"a": 7, "year": 1}]
    write_bag(tmp_path / "a.bag", [b"one"])
    assert list(shardwire.open(tmp_path)) == [b"one"]
    assert list(shardwire.open(tmp_path, format="jsonl")) == VALUES
    with pytest.raises(shardwire.ConfigError, match="one format"):
        shardwire.open(tmp_path / "*.*")


def test_the_scan_gives_the_content_hash_that_a_second_pass_would(opened, tmp_path, monkeypatch):
    source = opened(CLEAN)
    monkeypatch.setattr(formats.unpacking, "FULLY_HASHED_BYTES", 0)
    again = shardwire.open(tmp_path, cache_dir=tmp_path / "other")
    assert source.content_hash == again.content_hash and source.content_hash.count("-") == 2
