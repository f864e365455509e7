import datetime
import decimal
import json
import pickle
import runpy
import struct

import numpy as np
import pytest
import zstandard

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.cli.records import for_inspection
from support.commands import run, succeeds
from support.part_files import COMPRESSORS, write_mds

TEXT = [("text", "str", None)]
SHARDS = [[(b"%d-%d" % (shard, n) * 9,) for n in range(3)] for shard in range(2)]
ROWS = [{"text": text.decode()} for shard in SHARDS for (text,) in shard]


@pytest.fixture
def read(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def read(paths, **options):
        with shardwire.open(paths, cache_dir=cache, **options) as source:
            return list(source)

    return read


def edit_index(folder, edit):
    index = json.loads((folder / "index.json").read_text())
    edit(index["shards"][-1])
    (folder / "index.json").write_text(json.dumps(index))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_records_are_those_of_mosaic(samples, read):
    digest = runpy.run_path(samples / "more/canon.py")["digest"]
    cases = json.loads((samples / "more/cases.json").read_text())
    cases = [case for case in cases if case["format"] == "mds"]
    assert len(cases) == 3
    for case in cases:
        folder = samples / "more" / case["paths"]
        for paths in (folder, folder / "index.json", f"{folder}/**/*.mds*", f"{folder}/**"):
            assert list(map(digest, read(paths))) == case["records"]


def test_every_encoding_gives_its_type(tmp_path, read):
    items = struct.pack("<3I", 2, 1, 2) + b"abc"
    cases = [
        ("int", 8, struct.pack("<q", -5), -5),
        ("uint64", 8, b"\xff" * 8, np.uint64(2**64 - 1)),
        ("int8", 1, b"\xff", np.int8(-1)),
        ("float16", 2, struct.pack("<e", 1.5), np.float16(1.5)),
        ("str_int", None, b"-" + b"9" * 30, 1 - 10**30),
        ("str_float", None, b"1e-3", 0.001),
        ("str_decimal", None, b"1.10", decimal.Decimal("1.10")),
        ("json", None, b'{"a": [Infinity, null]}', {"a": [float("inf"), None]}),
        ("pkl", None, pickle.dumps({1: (2, b"3")}), {1: (2, b"3")}),
        ("ndarray", None, b"\x11\x08\x01\x02\xff\xff\x02\x00", np.array([[-1, 2]], np.int16)),
        ("ndarray:uint8", None, b"\x05\x00\x01" + bytes(256), np.zeros(256, np.uint8)),
        ("ndarray:float32:1,1", 4, struct.pack("<f", 2), np.array([[2]], np.float32)),
        *((name, None, b"stored\0", b"stored\0") for name in ("bytes", "jpeg", "png", "pil")),
        *((name, None, items, [b"a", b"bc"]) for name in ("jpeg_array", "jpegarray")),
        *((f"list[{n}]", None, bytes(4) + items, [b"a", b"bc"]) for n in ("jpeg", "png", "pil")),
    ]
    columns = [(name, name, size) for name, size, _, _ in cases]
    write_mds(tmp_path, columns, [[[stored for _, _, stored, _ in cases]]])
    [row] = read(tmp_path)
    assert repr(row) == repr({name: value for name, _, _, value in cases})
    assert row["ndarray"].flags.writeable


def test_a_pickle_runs_no_code_unless_that_is_allowed(tmp_path, read):
    day = datetime.date(2020, 1, 2)
    write_mds(tmp_path, [("day", "pkl", None)], [[(pickle.dumps(day),)]])
    with pytest.raises(ConfigError, match=r"Record 0 of shard.*'day' needs.*allow_pickle=True"):
        read(tmp_path)
    assert read(tmp_path, allow_pickle=True) == [{"day": day}]
    with shardwire.open(tmp_path) as source:
        assert "datetime.date" in repr(for_inspection(source, False)[0]["day"])


@pytest.mark.parametrize("compression", [None, *COMPRESSORS])
def test_every_compression_is_read_and_its_hash_verified(tmp_path, read, compression):
    paths = write_mds(tmp_path, TEXT, SHARDS, compression, hashes=True)
    assert read(tmp_path) == ROWS
    flip(paths[1], -2)
    with pytest.raises(CorruptDataError, match=f"{paths[1].name} does not match the xxh64 hash"):
        read(tmp_path)


def test_hashes_can_be_left_unchecked(tmp_path, read):
    flip(write_mds(tmp_path, TEXT, SHARDS, hashes=True)[1], -1)
    assert read(tmp_path, check_hashes=False)[:-1] == ROWS[:-1]


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("change", [-1, 1])
def test_a_shard_must_unpack_to_its_listed_size(tmp_path, read, compression, change):
    write_mds(tmp_path, TEXT, SHARDS, compression)
    edit_index(tmp_path, lambda it: it["raw_data"].update(bytes=it["raw_data"]["bytes"] + change))
    with pytest.raises(CorruptDataError, match=r"00001.* does not unpack"):
        read(tmp_path)


def test_a_shard_that_mosaic_has_unpacked_is_read_in_its_place(tmp_path, read):
    plain = write_mds(tmp_path, TEXT, SHARDS)
    packed = write_mds(tmp_path, TEXT, SHARDS, "zstd")
    plain[1].write_bytes(zstandard.decompress(packed[1].read_bytes()))
    packed[1].unlink()
    assert read(tmp_path) == read(f"{tmp_path}/shard.*") == ROWS


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"samples": 2}, CorruptDataError, "holds 3 samples, but .* says 2"),
        ({"samples": 1 << 30}, CorruptDataError, "too small"),
        ({"samples": -1}, CorruptDataError, "is damaged"),
        ({"format": "csv"}, ConfigError, "as 'csv'"),
        ({"version": 3}, ConfigError, "version 3"),
        ({"compression": "lz4"}, ConfigError, "unknown compression 'lz4'"),
        ({"column_encodings": ["video"]}, ConfigError, "encoding 'video'"),
        ({"column_sizes": [4]}, CorruptDataError, "the size 4"),
        ({"column_names": []}, CorruptDataError, "each column"),
        ({"raw_data": {"basename": "../a.mds", "bytes": 9}}, CorruptDataError, "outside"),
        ({"raw_data": {"basename": "/a.mds", "bytes": 9}}, CorruptDataError, "outside"),
        ({"raw_data": {"basename": "a.mds", "bytes": 1 << 31}}, CorruptDataError, "the limit"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, read, edit, error, message):
    write_mds(tmp_path, TEXT, SHARDS, "zstd")
    edit_index(tmp_path, lambda shard: shard.update(edit))
    with pytest.raises(error, match=message):
        read(tmp_path)


def test_an_index_may_have_a_bom_but_not_be_cut_or_missing(tmp_path, read):
    write_mds(tmp_path, TEXT, SHARDS)
    index = tmp_path / "index.json"
    text = json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n")
    index.write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "._shard.00000.mds").write_text("litter")
    assert read(tmp_path) == ROWS
    index.write_text(text[:-20])
    with pytest.raises(CorruptDataError, match=r"index\.json is damaged"):
        read(tmp_path)
    index.unlink()
    with pytest.raises(ConfigError, match=r"No index\.json"):
        read(tmp_path)


@pytest.mark.parametrize("text", ["", "[1]", '{"version": 2, "shards": ["a.jsonl"]}'])
def test_another_programs_index_does_not_make_a_folder_mds(tmp_path, read, text):
    (tmp_path / "index.json").write_text(text)
    (tmp_path / "a.jsonl").write_text("7\n")
    assert read(tmp_path) == [7]


def test_a_merged_index_decides_over_other_files_and_may_mix_columns(tmp_path, read):
    write_mds(tmp_path / "b", TEXT, SHARDS)
    write_mds(tmp_path / "a", [("n", "int8", 1)], [[(b"\x07",)]], "gz")
    shards = []
    for name in "ba":
        for shard in json.loads((tmp_path / name / "index.json").read_text())["shards"]:
            for file in filter(None, (shard["raw_data"], shard["zip_data"])):
                file["basename"] = f"{name}/{file['basename']}"
            shards.append(shard)
        (tmp_path / name / "index.json").unlink()
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    (tmp_path / "log.jsonl").write_text("{}\n")
    assert read(tmp_path) == [*ROWS, {"n": 7}]
    assert read(tmp_path / "b/shard.00001.mds") == ROWS[3:]


def test_a_split_is_a_subfolder(tmp_path, read):
    write_mds(tmp_path / "train", TEXT, SHARDS[:1])
    write_mds(tmp_path / "val", TEXT, SHARDS[1:])
    assert read(tmp_path, split="val") == read(tmp_path, split="validation") == ROWS[3:]
    assert read(tmp_path, split="all") == ROWS
    for paths in (tmp_path, f"{tmp_path}/*/index.json", f"{tmp_path}/*/*.mds"):
        with pytest.raises(ConfigError, match="holds the splits train, val"):
            read(paths)
    with pytest.raises(ConfigError, match="Unknown split 'test'"):
        read(tmp_path / "train", split="test")


@pytest.mark.parametrize(
    ("at", "message"), [(-31, "sizes of its columns"), (19, "table of offsets is damaged")]
)
def test_a_damaged_sample_fails_alone(tmp_path, at, message):
    flip(write_mds(tmp_path, TEXT, SHARDS)[1], at)
    with shardwire.open(tmp_path) as source:
        with pytest.raises(CorruptDataError, match=f"Record 2 of .*00001.*{message}") as caught:
            source.get_batch(range(6))
        assert (caught.value.index, source.get_batch(range(5))) == (5, ROWS[:5])


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("str", b"\xff"),
        ("json", b"[" * 100_000),
        ("ndarray", b"\x08\x04\xff"),
        ("jpeg_array", b"\xff" * 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_does_not_fit_its_encoding_names_its_column(tmp_path, read, encoding, stored):
    write_mds(tmp_path, [("x", encoding, None)], [[(stored,)]])
    with pytest.raises(CorruptDataError, match="column 'x' does not fit"):
        read(tmp_path)


def test_check_finds_each_damaged_shard_and_a_snapshot_opens(tmp_path, read):
    paths = write_mds(tmp_path / "mds", TEXT, SHARDS * 2, "zstd", hashes=True)
    succeeds("snapshot", tmp_path / "mds", "--output", tmp_path / "a.snapshot")
    assert read(tmp_path / "a.snapshot") == ROWS * 2
    paths[0].write_bytes(b"cut")
    flip(paths[2], 20)
    result = run("check", tmp_path / "mds")
    named = [path.name.encode() in result.stdout + result.stderr for path in paths]
    assert result.returncode and named == [True, False, True, False]


def test_parts_without_a_merged_index_are_named(tmp_path, read):
    for number, shard in enumerate(SHARDS):
        write_mds(tmp_path / str(number), TEXT, [shard])
    with pytest.raises(ConfigError, match=r"join them with the glob .*/\*/index\.json"):
        read(tmp_path)
    assert read(tmp_path / "*/index.json") == ROWS


def test_a_folder_that_is_named_like_a_shard_is_read_by_its_index(tmp_path, read):
    write_mds(tmp_path / "a.mds", TEXT, SHARDS)
    (tmp_path / "a.mds/shard.00001.mds").unlink()
    with pytest.raises(ConfigError, match=r"shard\.00001\.mds"):
        read(tmp_path / "a.mds")
