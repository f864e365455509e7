"""Objects below a local folder."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, Object
from shardwire.cli.bench import _time_stream
from support.cluster import Node, endpoints, running
from support.commands import succeeds

FILES = {
    "B": b"upper",
    "a-b": b"",
    "a/x.JPG": b"one\ntwo",
    "a0.png": b"\xff\0",
    "é/深.txt": b"deep",
}


def write(folder, files):
    for key, data in files.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    return folder


def objects(paths, **options):
    return shardwire.open(paths, format="objects", **options)


def contents(source):
    return [(record.key, record.data) for record in source]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", FILES)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("objects"), FILES)
    with running(Node(f"files={folder}", "--option", "format=objects")) as [server]:
        yield server.endpoint


def test_a_folder_is_its_files_in_the_byte_order_of_their_keys(folder, served):
    write(folder, {".hidden": b"", ".git/config": b""})
    os.mkfifo(folder / "pipe")
    for source in objects(folder), shardwire.connect(served):
        assert contents(source) == list(FILES.items())
        assert source.keys() == list(FILES)
        assert source[0].bucket == ""


def test_a_name_that_is_not_utf8_keeps_its_bytes(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    source = objects(write(tmp_path, {name: b"x"}))
    assert source.keys() == [name] and contents(source) == [(name, b"x")]


def test_links_to_folders_are_followed(folder, tmp_path):
    (tmp_path / "subset").mkdir()
    for name in "cat", "dog":
        (tmp_path / "subset" / name).symlink_to(folder / "a")
    assert objects(tmp_path / "subset").keys() == ["cat/x.JPG", "dog/x.JPG"]


@pytest.mark.parametrize("target", ["..", "missing", "link"])
def test_a_link_that_loops_or_leads_nowhere_is_named(folder, target):
    (folder / "a" / "link").symlink_to(target)
    with pytest.raises(ConfigError, match="a/link"):
        objects(folder)


def test_a_list_keeps_its_order_and_ignores_empty_items(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert objects(["a0.png", "", "a", "B", " "]).keys() == ["a0.png", "x.JPG", "B"]


@pytest.mark.parametrize("suffixes", [".jpg, .PNG", [".jpg", ".png"]])
def test_suffixes_choose_objects_in_any_case(folder, suffixes):
    assert objects(folder, suffixes=suffixes).keys() == ["a/x.JPG", "a0.png"]


def test_finding_nothing_is_an_error_that_shows_where(folder):
    (folder / "empty").mkdir()
    with pytest.raises(ConfigError, match=r"no object under .*empty"):
        objects(folder / "empty")
    with pytest.raises(ConfigError, match="absent: No such file"):
        objects(folder / "absent")
    with pytest.raises(ConfigError, match=r"data ends in \.gif"):
        objects(folder, suffixes=".gif")
    with pytest.raises(ConfigError, match="'suffixes' is a list"):
        objects(folder, suffixes=3)


def test_an_object_is_a_seekable_read_only_file():
    record = Object("bucket", "key", b"one\ntwo")
    assert (record.read(2), record.tell(), record.readline()) == (b"on", 2, b"e\n")
    assert record.seek(-2, io.SEEK_END) == 5
    assert record.readinto(buffer := bytearray(4)) == 2 and buffer == b"wo\0\0"
    record.seek(0)
    assert list(io.TextIOWrapper(record)) == ["one\n", "two"]
    assert pickle.loads(pickle.dumps(record)).read() == record.data
    with pytest.raises(io.UnsupportedOperation):
        record.write(b"")


def test_libraries_that_take_a_file_take_an_object(tmp_path):
    np.savez(tmp_path / "a.npz", values=np.arange(3))
    source = objects(tmp_path)
    assert np.load(source[0])["values"].tolist() == [0, 1, 2]
    assert zipfile.ZipFile(source[0]).namelist() == ["values.npy"]


def test_a_repeated_record_has_a_position_of_its_own(folder, served):
    for source in objects(folder), shardwire.connect(served):
        assert [record.read() for record in source.get_batch([0, 2, 0])][::2] == [b"upper"] * 2


def test_many_objects_make_few_shards_and_their_keys_come_in_runs(tmp_path, monkeypatch):
    files = {f"{at:04}": b"%d" % at for at in range(1000)}
    monkeypatch.setattr("shardwire.sources.objects.MAX_KEYS_IN_A_RUN", 3)
    monkeypatch.setattr("shardwire.sources.objects.MESSAGE_BYTES", 500)
    source = objects(write(tmp_path, files))
    assert len(source.shard_map) == 256
    assert source.keys() == list(files)
    assert contents(source) == list(files.items())


def test_the_fingerprint_follows_keys_and_sizes_but_not_the_folder(tmp_path):
    sets = [{"a": b"1"}, {"a": b"1"}, {"b": b"1"}, {"a": b"12"}, {"a": b"1", "b": b""}]
    prints = [objects(write(tmp_path / str(at), each)).fingerprint for at, each in enumerate(sets)]
    assert prints[0] == prints[1] and len(set(prints)) == 4


def test_the_fingerprint_is_the_same_in_every_release(folder):
    assert objects(folder).fingerprint == "v1-b14bacaaa35861a32d58039cfdc48512"


def test_hidden_files_are_objects_only_on_request(tmp_path):
    write(tmp_path, {".env": b"", ".git/config": b"", "a/1": b"", "a_$folder$": b""})
    assert objects(tmp_path).keys() == ["a/1"]
    assert objects(tmp_path, hidden="markers").keys() == ["a/1", "a_$folder$"]
    assert objects(tmp_path, hidden=True).keys() == [".env", ".git/config", "a/1", "a_$folder$"]


def test_a_part_that_gets_no_object_still_serves(tmp_path):
    dataset = f"one={write(tmp_path, {'a': b'1'})}", "--option", "format=objects"
    with running(*(Node(*dataset, "--part", f"{part}/2") for part in range(2))) as nodes:
        assert contents(shardwire.connect(endpoints(nodes))) == [("a", b"1")]


def test_get_prints_an_objects_name_or_writes_its_data(served):
    assert succeeds("get", served, 2) == "Object(bucket='', key='a/x.JPG', size=7)\n"
    assert succeeds("get", served, 2, 1, 0, "--raw") == "one\ntwoupper"


def test_bench_counts_the_bytes_of_objects(served):
    records, size, _ = _time_stream(shardwire.connect(served), len(FILES), 1e-9, stored=1000)
    assert (records, size) == (len(FILES), sum(map(len, FILES.values())))
