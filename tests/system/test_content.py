"""Files that differ where a fingerprint does not look do not pass for the same data."""

import os
import pickle
import shutil

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, DatasetChangedError, Plan
from shardwire_server.formats import content
from support.cluster import Node, running
from support.shards import make_records, write_shards


def flip(path, at):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


@pytest.fixture
def twins(tmp_path):
    """Two copies of a dataset that is large enough to be cached. One bit of them differs."""
    (tmp_path / "a").mkdir()
    write_shards(tmp_path / "a/t@2.bag", make_records(100, 50_000, 50_000))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    flip(tmp_path / "b/t-00001-of-00002.bag", 20_001)
    return [str(tmp_path / name / "t@2.bag") for name in "ab"]


def test_a_state_is_refused_by_data_that_differs_in_one_bit(twins):
    one, other = (shardwire.concat([shardwire.open(paths)[5:]]).map(len) for paths in twins)
    assert one.fingerprint == other.fingerprint
    state = Plan(one, 4).state(3)
    with pytest.raises(ConfigError, match=r"content hash.*check_data=False"):
        Plan(other, 4, state=state)
    assert len(Plan(other, 4, state=state, check_data=False)) == len(Plan(one, 4, state=state))
    del state["content"]
    assert Plan(other, 4, state=state).state(0)["offset"] == 12


def test_objects_with_equal_names_and_sizes_are_told_apart(tmp_path):
    for folder, text in (("a", "cat"), ("b", "cat"), ("c", "dog")):
        (tmp_path / folder).mkdir()
        for number in range(600):
            (tmp_path / folder / f"{number}.txt").write_text(text if number == 301 else "any")
    a, b, c = (shardwire.open(tmp_path / folder, format="objects") for folder in "abc")
    assert a.fingerprint == c.fingerprint
    assert a.content_hash == b.content_hash != c.content_hash


def test_replicas_that_differ_are_refused_and_parts_agree_with_the_whole(twins):
    nodes = [Node(f"t={twins[0]}", "--part", f"{part}/2") for part in range(2)]
    with running(*nodes, Node(f"t={twins[1]}")) as nodes:
        endpoints = [node.endpoint for node in nodes]
        whole = shardwire.open(twins[0]).content_hash
        assert shardwire.connect(endpoints[:2]).content_hash == whole
        with pytest.raises(DatasetChangedError, match=r"00001-of-00002\.bag have the same size"):
            shardwire.connect(endpoints)


def test_a_server_that_returns_with_other_bytes_gives_none_of_them(twins):
    with running(Node(f"t={twins[0]}")) as [node]:
        source = shardwire.connect(node.endpoint, timeout=30)
        first = source[0]
        node.kill()
        node.start(f"t={twins[1]}")
        with pytest.raises(DatasetChangedError) as caught:
            source[50]
        assert caught.value.shard == "t-00001-of-00002.bag"
        assert source[0] == first


def test_an_unpickled_source_notices_an_edit_that_the_cache_has_not_seen(twins):
    pickled = pickle.dumps(shardwire.open(twins[0]))
    flip(twins[0].replace("@2", "-00000-of-00002"), 20_001)
    with pytest.raises(DatasetChangedError):
        pickle.loads(pickled)[0]


def test_the_files_are_hashed_once(twins, monkeypatch):
    first = shardwire.open(twins[0]).content_hash
    monkeypatch.delattr(content, "_hashed")
    assert shardwire.open(twins[0]).content_hash == first


def test_beyond_a_gibibyte_samples_are_compared(tmp_path):
    def write(name, marked_at):
        size = 1 << 30
        with open(tmp_path / name, "wb") as file:  # sparse
            os.pwrite(file.fileno(), b"x", marked_at)
            os.pwrite(file.fileno(), np.array([size // 2, size], "<u8").tobytes(), size)
        return shardwire.open(tmp_path / name)

    plain, sampled = write("a.bag", 100_000), write("b.bag", (1 << 30) // 64 + 100)
    assert plain.fingerprint == sampled.fingerprint
    assert plain.content_hash != sampled.content_hash
    assert plain.content_hash.count("-") == 1


def test_a_content_hash_never_changes(tmp_path):
    paths = write_shards(tmp_path / "t@2.bag", [bytes([i]) * 40_000 for i in range(20)])
    assert shardwire.open(paths).content_hash == "c1-d930317613a77ed0-41dc53d6f55907e5"
