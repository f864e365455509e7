"""Snapshots of local files."""

import json
import pickle

import numpy as np
import pytest

import shardwire
from cli.commands import fails, succeeds
from shards import write_shards
from shardwire import ConfigError, CorruptDataError, DatasetChangedError
from shardwire.cli.snapshot import snapshot

HEADER = '{"shardwire_snapshot": 1, "format": "objects", "count": 2}\n'
FIRST, SECOND = '["data/a", 1, "", "a"]\n', '["data/\\u00e9", 2, "", "\\u00e9"]\n'
TEXT = HEADER + FIRST + SECOND
OBJECTS = ["format=objects"]

WRITERS = {
    "bagz": lambda path, value: write_shards(f"{path}.bagz", [bytes([value])]),
    "objects": lambda path, value: path.write_bytes(bytes([value])),
    "pickle": lambda path, value: path.with_suffix(".pkl").write_bytes(pickle.dumps(value)),
    "tokens": lambda path, value: np.array([value, 0], "u2").tofile(f"{path}.npy"),
}
TOKENS = {"dtype": "uint16", "eos_token_id": 0}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    (tmp_path / "here" / "data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here" / "data"


@pytest.fixture
def file(data):
    (data / "a").write_bytes(b"1")
    (data / "é").write_bytes(b"22")
    return data.parent / "snap"


@pytest.mark.parametrize("format", WRITERS)
def test_a_snapshot_keeps_records_and_fingerprint_while_its_folder_grows(data, format):
    options = TOKENS | {"source_permutation_seed": 1} if format == "tokens" else {}
    for value in 2, 3, 4:
        WRITERS[format](data / f"part-{value}", value)
    before = shardwire.open(data, format=format, **options)
    snapshot(["data"], "snap", [f"{k}={v}" for k, v in {"format": format, **options}.items()])
    WRITERS[format](data / "part-1", 1)
    frozen = shardwire.open("snap", **options)
    assert frozen.fingerprint == before.fingerprint
    assert list(map(repr, frozen)) == list(map(repr, before))
    assert len(shardwire.open(data, format=format, **options)) == len(frozen) + 1


def test_the_command_writes_version_1_and_replaces_it_only_by_force(file):
    call = ("snapshot", "data", "--option", "format=objects", "-o", "snap")
    assert succeeds(*call).startswith("Wrote snap: 2 files of the format objects")
    assert file.read_text() == TEXT
    assert "--force" in fails(2, *call)


@pytest.mark.parametrize("written", ["data", "./data/", ".//data"])
def test_a_snapshot_moves_with_the_files_below_it(file, tmp_path, written):
    snapshot([written], "snap", OBJECTS)
    moved = file.parent.rename(tmp_path / "there")
    assert [record.data for record in shardwire.open(moved / "snap")] == [b"1", b"22"]


def test_a_snapshot_of_files_elsewhere_moves_without_them(file, data, tmp_path, monkeypatch):
    (file.parent / "lists").mkdir()
    monkeypatch.chdir("lists")
    snapshot(["../data"], "snap", OBJECTS)
    moved = (file.parent / "lists" / "snap").rename(tmp_path / "snap")
    assert shardwire.open(moved)[0].data == b"1"


def test_a_snapshot_inside_its_folder_does_not_list_itself(file):
    for _ in range(2):
        snapshot(["data"], "data/snap", OBJECTS, force=True)
    assert shardwire.open("data/snap").keys() == ["a", "é"]


@pytest.mark.parametrize(
    ("output", "message"),
    [("data/a", "one of the files"), ("absent/snap", "Cannot write"), ("data", "Cannot write")],
)
def test_a_wrong_output_is_refused_and_leaves_everything_as_it_was(file, data, output, message):
    with pytest.raises(ConfigError, match=message):
        snapshot(["data"], output, OBJECTS, force=True)
    assert sorted(path.name for path in file.parent.rglob("*")) == ["a", "data", "é"]
    assert (data / "a").read_bytes() == b"1"


def test_the_files_of_another_formats_snapshot_are_objects_with_names(data):
    WRITERS["bagz"](data / "train", 1)
    snapshot(["data"], "snap")
    assert shardwire.open("snap", format="objects").keys() == ["train.bagz"]


def test_a_file_that_changed_or_went_since_the_snapshot_is_named(file, data):
    file.write_text(TEXT)
    (data / "a").write_bytes(b"longer")
    with pytest.raises(DatasetChangedError, match="data/a is 6 bytes, but its snapshot says 1"):
        shardwire.open(file)
    (data / "a").unlink()
    with pytest.raises(ConfigError, match="data/a does not exist"):
        shardwire.open(file)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\\u00e9", "é").strip().encode(),
        f"\n {HEADER}\n{FIRST}{SECOND}\n".encode(),
        f"{json.dumps(json.loads(HEADER), sort_keys=True)}\n{FIRST}{SECOND}".encode(),
    ],
    ids=["mark", "utf-16", "crlf", "cr", "unescaped", "blank lines", "sorted header"],
)
def test_a_snapshot_is_read_as_editors_and_scripts_save_it(file, saved):
    file.write_bytes(saved)
    assert shardwire.open(file, format="objects").keys() == ["a", "é"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + FIRST, "lists 1 files, but its first line says 2"),
        (TEXT + FIRST, "lists 3 files"),
        (TEXT + TEXT, "line 4"),
        (TEXT[:-5], "line 3"),
        ("# a note\n" + TEXT, "line 1"),
        (TEXT[:25], "line 1"),
        (TEXT.replace(": 1", ': "1"'), "line 1"),
        (TEXT.replace(": 2", ": 0"), "line 1"),
        (TEXT.replace(", 1,", ", -1,"), "line 2"),
        (TEXT.replace(", 1,", ", true,"), "line 2"),
        (TEXT.replace("data/a", ""), "line 2"),
        (TEXT.replace("data/a", "\\u0000"), "line 2"),
        (TEXT.replace("data/a", "\\ud800"), "line 2"),
        (json.dumps(json.loads(HEADER), indent=2), "line 1"),
        (TEXT.replace("\\u00e9", "é"), "not utf-8"),
    ],
)
def test_a_damaged_snapshot_is_refused_with_the_reason(file, text, message):
    file.write_text(text, "latin-1")
    with pytest.raises(CorruptDataError, match=message):
        shardwire.open(file, format="objects")


def test_a_newer_snapshot_asks_for_an_upgrade(file):
    file.write_text('{"shardwire_snapshot": 2}\nanything\n')
    with pytest.raises(ConfigError, match=r"version 2.*upgrade"):
        shardwire.open(file)
