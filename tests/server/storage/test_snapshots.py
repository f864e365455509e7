"""Snapshots of local files."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, DatasetChangedError
from shardwire.cli.snapshot import snapshot
from support.commands import fails, succeeds
from support.modes import mode_of, public_folder
from support.shards import write_shards

HEADER = '{"shardwire_snapshot": 1, "format": "objects", "count": 2}\n'
FIRST, SECOND = '["data/a", 1, "", "a"]\n', '["data/\\u00e9", 2, "", "\\u00e9"]\n'
TEXT = HEADER + FIRST + SECOND
WRITTEN = HEADER.replace(": 1", ": 2") + '{"folders": ["data/"]}\n' + FIRST + SECOND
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
    frozen = shardwire.open("snap")
    assert frozen.fingerprint == shardwire.open("snap", **options).fingerprint == before.fingerprint
    assert list(map(repr, frozen)) == list(map(repr, before))
    assert len(shardwire.open(data, format=format, **options)) == len(frozen) + 1


def freeze(paths, output="snap", **options):
    snapshot([paths], output, [f"{key}={value}" for key, value in options.items()])
    return shardwire.open(paths, **options)


def test_a_snapshot_of_a_table_keeps_its_filter_unless_another_is_given(data):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"id": [1, 2, 3], "x": [0, 0, 0]}), data / "0.parquet")
    before = freeze("data", where="id > 1", columns="id")
    (data / "_common_metadata").write_text("came later")
    assert list(shardwire.open("snap", where=None)) == [{"id": 2}, {"id": 3}]
    assert list(shardwire.open("snap", where="id = 1")) == [{"id": 1}]
    with shardwire.serve({"t": "snap"}) as server, shardwire.connect(server.endpoint) as source:
        assert source.fingerprint == before.fingerprint
    with pytest.raises(ConfigError, match=r"option 'where', which data/0\.parquet does not share"):
        shardwire.open("snap,data/0.parquet")
    assert len(shardwire.open(["snap", "snap"])) == 4


@pytest.mark.parametrize("side", ["x.mask", "x.csv.gz"])
def test_a_snapshot_keeps_masks_and_sidecars_and_moves_with_them(data, tmp_path, side):
    for at, name in enumerate("xyz"):
        np.full(2, 5 + at, "u2").tofile(data / f"{name}.npy")
        np.array([at == 0, at == 1]).tofile(data / f"{name}.mask")
        (data / f"{name}.csv.gz").write_bytes(gzip.compress(b"0,2\n"))
    options = {"dtype": "uint16", "sidecar": True, "source_permutation_seed": 5}
    before = freeze("data/*.npy", label_mask_paths="data/*.mask", **options)
    expected = list(map(repr, before))
    (data / "a.mask").write_bytes(bytes(2))
    moved = data.parent.rename(tmp_path / "there")
    assert list(map(repr, shardwire.open(moved / "snap"))) == expected
    assert shardwire.open(moved / "snap").fingerprint == before.fingerprint
    (moved / "data" / side).write_bytes(gzip.compress(b"0,1\n1,2\n"))
    with pytest.raises(DatasetChangedError, match=f"{side} is .* its snapshot says"):
        shardwire.open(moved / "snap")


@pytest.mark.parametrize("side", ["limits.x.bag", "words"])
def test_a_snapshot_keeps_separate_limits_and_a_dictionary(data, side, monkeypatch):
    (data / "x.bag").write_bytes(b"ab")
    (data / "limits.x.bag").write_bytes(np.array([1, 2], "<u8").tobytes())
    (data / "words").write_text("some words")
    freeze("data", limits="separate", dictionary="data/words")
    monkeypatch.chdir(data)
    assert list(shardwire.open("../snap")) == [b"a", b"b"]
    (data / side).write_bytes((2).to_bytes(8, "little"))
    with pytest.raises(DatasetChangedError, match=f"{side} is 8 bytes"):
        shardwire.open("../snap")


def test_a_snapshot_holds_no_password(file):
    freeze("data", format="objects", endpoint_url="http://me:secret@127.0.0.1:1")
    assert '{"endpoint_url": "http://127.0.0.1:1"}' in file.read_text()


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_snapshot_has_no_more_readers_than_its_files(mode):
    with public_folder() as folder:
        Path(folder, "a").touch(mode)
        freeze(str(folder), str(folder / ".snap"), format="objects")
        assert mode_of(folder / ".snap") == mode


def test_the_command_writes_version_2_and_replaces_it_only_by_force(file):
    call = ("snapshot", "data", "--option", "format=objects", "-o", "snap")
    assert succeeds(*call).startswith("Wrote snap: 2 files of the format objects")
    assert file.read_text() == WRITTEN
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
        WRITTEN.encode("utf-16"),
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
        (WRITTEN.replace('{"folders": ["data/"]}\n', ""), "line 2 should hold its settings"),
        (WRITTEN.replace('["data/"]', "[1]"), "line 2"),
        (WRITTEN.replace('"folders"', '"other"'), "line 2"),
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
    file.write_text('{"shardwire_snapshot": 3}\nanything\n')
    with pytest.raises(ConfigError, match=r"version 3.*upgrade"):
        shardwire.open(file)
