"""`check --write-digests` and `check --digests`."""

import gzip
import hashlib
import json
import os
import resource
import shutil
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire.cli.check import digests
from shardwire_server.config.paths import shard_names
from support.commands import fails, run, succeeds
from support.modes import mode_of, public_folder
from support.shards import make_records, write_shards

SHARDS = [Path(name) for name in shard_names("t@3.bag")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    paths = write_shards(folder / "t@3.bag", make_records(600, smallest=1000, largest=1000))
    assert "wrote 3 digests" in succeeds("check", paths, "--write-digests", folder / "sums")
    return folder


@pytest.fixture(autouse=True)
def copy_elsewhere(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def problems(*arguments):
    result = run("check", *arguments)
    assert result.returncode == 1, result.stderr
    return result.stdout.decode().splitlines()


def test_digests_are_plain_sha256_and_fit_a_copy_in_another_folder():
    entry = {"role": "shard", "shard": str(SHARDS[0]), "size": 201_600}
    entry["sha256"] = hashlib.sha256(SHARDS[0].read_bytes()).hexdigest()
    document = json.loads(Path("sums").read_text())
    assert (document["shardwire_digests"], document["files"][0]) == (2, entry)
    assert succeeds("check", "t@3.bag", "--digests", "sums").endswith("verified 3 digests\n")


def test_digests_notice_a_bit_that_the_fingerprint_misses():
    before = shardwire.open("t@3.bag").fingerprint
    flip(SHARDS[1], 20_000)
    assert shardwire.open("t@3.bag").fingerprint == before
    assert problems("t@3.bag", "--digests", "sums") == [
        f"changed: {SHARDS[1]} has the same size, but other bytes."
    ]


def test_cut_missing_and_extra_shards_are_named():
    SHARDS[0].write_bytes(b"")
    SHARDS[2].rename("u.bag")
    assert problems("*.bag", "--digests", "sums") == [
        f"changed: {SHARDS[0]} is 0 bytes, but was 201,600.",
        f"extra: u.bag has no digest, but holds the bytes of {SHARDS[2]}.",
        f"missing: {SHARDS[2]} has a digest, but was not found.",
    ]


def test_hosts_with_some_shards_verify_and_write_their_own(original):
    SHARDS[0].unlink()
    present = ["check", "t@3.bag", "--present-only"]
    output = succeeds(*present, "--digests", "sums", "--write-digests", "first")
    assert output.startswith("ok: 400 records in 2 shards of 3\nverified 2 digests\n")
    succeeds("check", original / SHARDS[0], "--write-digests", "second")
    both = ["--digests", "first", "--digests", "second"]
    assert "verified 3" in succeeds("check", original / "t@3.bag", *both)
    assert "would hide" in fails(2, "check", "*.bag", "--present-only")
    assert "No shard" in fails(2, "check", "none@3.bag", "--present-only")


def test_separate_limits_and_the_dictionary_are_covered():
    Path("s.bag").write_bytes(b"abcd")
    Path("limits.s.bag").write_bytes(struct.pack("<2Q", 2, 4))
    Path("words").write_bytes(b"some words")
    dataset = ["s.bag", "--option", "limits=separate", "--option", "dictionary=words"]
    succeeds("check", *dataset, "--write-digests", "sums")
    flip(Path("limits.s.bag"), 0)
    flip(Path("words"), 0)
    assert problems(*dataset, "--digests", "sums") == [
        "changed: the limits file of s.bag has the same size, but other bytes.",
        "changed: the dictionary file has the same size, but other bytes.",
    ]


def test_a_missing_shard_is_one_problem():
    SHARDS[1].unlink()
    for paths in ("t@3.bag", "*.bag"):
        result = run("check", paths, "--digests", "sums")
        assert result.stdout.decode() == f"missing: {SHARDS[1]} has a digest, but was not found.\n"
        assert b"Found 1 problem; 400 records" in result.stderr


@pytest.fixture
def tokens():
    for name in "ab":
        Path(f"{name}.npy").write_bytes(struct.pack("<4H", 5, 0, 6, 0))
        Path(f"{name}.mask").write_bytes(bytes([1, 1, 0, 1]))
        Path(f"{name}.csv.gz").write_bytes(gzip.compress(b"0,2\n2,4\n"))
    options = ["dtype=uint16", "sidecar=true", "label_mask_paths=a.mask,b.mask"]
    dataset = ["a.npy,b.npy", *(f"--option={option}" for option in options)]
    assert "wrote 6 digests" in succeeds("check", *dataset, "--write-digests", "sums")
    return dataset


def test_masks_and_sidecars_are_covered(tokens):
    Path("a.csv.gz").write_bytes(gzip.compress(b"0,1\n1,4\n"))
    flip(Path("a.mask"), 0)
    Path("b.mask").unlink()
    assert problems(*tokens, "--digests", "sums") == [
        "changed: the mask file of a.npy has the same size, but other bytes.",
        "changed: the sidecar file of a.npy has the same size, but other bytes.",
        "missing: the mask file of b.npy has a digest, but was not found.",
    ]


def test_digests_of_version_1_verify_and_say_what_they_leave_out(tokens):
    entries = [e for e in json.loads(Path("sums").read_text())["files"] if e["role"] == "shard"]
    Path("old").write_text(json.dumps({"shardwire_digests": 1, "files": entries}))
    result = run("check", *tokens, "--digests", "old")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, b"verified 2 digests")
    assert b"do not cover the mask file of a.npy" in result.stderr


def test_a_tables_common_metadata_is_covered():
    Path("table/year=1").mkdir(parents=True)
    pq.write_table(pa.table({"a": [1]}), "table/year=1/part.parquet")
    pq.write_metadata(pa.schema({"a": pa.int64()}), "table/_common_metadata")
    succeeds("check", "table", "--write-digests", "sums")
    pq.write_metadata(pa.schema({"b": pa.int64()}), "table/_common_metadata")
    [problem] = problems("table", "--digests", "sums")
    assert problem.startswith("changed: the _common_metadata file")


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_digests_are_as_private_as_their_files(mode):
    with public_folder() as folder:
        shard = write_shards(folder / "a.bag", [b"a"])
        os.chmod(shard, mode)
        succeeds("check", shard, "--write-digests", folder / "sums")
        assert mode_of(folder / "sums") == mode


def test_the_old_digests_stay_when_the_data_is_damaged_or_the_write_fails():
    def little_space():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    before, files = Path("sums").read_bytes(), sorted(os.listdir())
    write = ["check", "t@3.bag", "--write-digests", "sums"]
    assert "Cannot write sums" in fails(1, *write, preexec_fn=little_space)
    os.truncate(SHARDS[0], 1001)
    assert "No digests were written" in fails(1, *write)
    assert (Path("sums").read_bytes(), sorted(os.listdir())) == (before, files)


def test_digests_never_replace_another_kind_of_file():
    assert "no file of digests" in fails(2, "check", "t@3.bag", "--write-digests", SHARDS[0])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('digests": 2', 'digests": 3', "has version 3"),
        ("]}", "", "not a file of digests"),
        ('"size"', '"bytes"', "not a file of digests"),
        ("201600", "7", "contradicts"),
    ],
)
def test_a_file_of_digests_that_cannot_be_trusted_is_refused(old, new, words):
    Path("odd").write_text(Path("sums").read_text().replace(old, new))
    with pytest.raises(shardwire.ConfigError, match=words):
        digests.load([Path("sums"), Path("odd")])
