"""The same files are found, and left out, in a store as on a disk."""

import glob
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardwire import ConfigError
from shardwire_server.config.spec import spec_from_value
from shardwire_server.storage.files import Entry
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.remote.client import StoreClient

BUCKET = "s3://bucket/top"
FOLDERS = ["d", "e", ".h", "._d", "_tmp", "_k=1", ".k=1", "[d]", "a,b", "me@2", "é", "x.pq", "a\nb"]
FILES = [
    *("a.bag", "b.BAG", ".a.bag", "._a.bag", "a[1].bag", "a1.bag", "^.bag", "a b.bag", "a,b.bag"),
    *("{a}.bag", "!a.bag", "a.bag\n", "d_$folder$", "a.pq", "_a.pq", "t@1.bag", "notes"),
    *("t-00000-of-00001.bag", "t-00000-of-00002.bag"),
]
WILD = ["*", "**", "?", "[de]", "[!d]*", ".*"]
ENDS = ["", "*", "**", "*.bag", ".*", "a?.bag", "a[1].bag", "[^a].bag", "{a}*", "!*", "t@*.bag"]


def paths_of(folders, ends):
    parts = st.tuples(st.lists(st.sampled_from(folders), max_size=2), st.sampled_from(ends))
    return parts.map(lambda each: "/".join([*each[0], each[1]]))


trees = st.sets(paths_of(FOLDERS, FILES), min_size=8, max_size=40)


class Keys:
    """A store of one-byte objects, ten to a page. The tests in `remote` ask real ones."""

    place = ""

    def __init__(self, keys):
        self.entries = [Entry(f"{BUCKET}/{key}", 1) for key in keys]

    async def list(self, prefix, page):
        found, end = [e for e in self.entries if e.path.startswith(prefix)], int(page or 0) + 10
        return found[end - 10 : end], str(end) if end < len(found) else ""

    async def stat(self, address):
        return next((entry for entry in self.entries if entry.path == address), None)

    async def close(self):
        pass


def put_in_store(patch, keys):
    client = StoreClient(Keys(keys))
    patch.setattr(
        "shardwire_server.storage.remote.client.client_for", lambda options, address: client
    )


def in_both(keys, ask, **options):
    """What `ask(listing, root)` finds on a disk and in a store, or None where it is refused."""
    answers = []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        put_in_store(patch, keys)
        write(folder, keys)
        for root in folder, BUCKET:
            try:
                found = ask(Listing(spec_from_value({"paths": root, **options})), root)
                answers.append([path.removeprefix(f"{root}/") for path in found])
            except ConfigError:
                answers.append(None)
    return answers


def write(folder, keys):
    for key in keys:
        Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, key).write_bytes(b"1")


def expanding(pattern, suffixes=(".bag",), nested=(), stars_only=False):
    return lambda listing, root: listing.expand([f"{root}/{pattern}"], suffixes, nested, stars_only)


@settings(max_examples=200)
@given(trees, paths_of(FOLDERS + WILD * 3, ENDS), st.booleans(), st.booleans())
@example({"[d]/a.bag", "d/b.bag"}, "[d]/*.bag", False, False)
@example({"a,b/a.bag"}, "a,b/*.bag", False, False)
@example({"me@2/a.bag"}, "me@2", False, False)
@example({"t@1.bag", "t-00000-of-00001.bag"}, "t@1.bag", False, False)
def test_a_pattern_finds_in_a_store_what_it_finds_on_a_disk(keys, pattern, stars_only, hidden):
    local, remote = in_both(keys, expanding(pattern, stars_only=stars_only), hidden=hidden)
    if local is None or all(name in keys for name in local):  # or opening finds it missing
        assert remote == local


@given(trees, st.sampled_from(["", "d", "d/", "x.pq", "[d]", "a,b"]), st.booleans())
def test_a_folder_holds_the_same_tables_and_objects_in_both(keys, folder, hidden):
    def objects(listing, root):
        return [entry.path for entry in listing.objects([f"{root}/{folder.strip('/')}/"], False)]

    keys |= {f"{folder.strip('/') or 'd'}/a.pq"}
    tables = [expanding(folder, suffixes, (".pq",)) for suffixes in [(".pq",), (".pq", ".bag")]]
    for ask in [*tables, objects] if folder else tables:
        local, remote = in_both(keys, ask, hidden=hidden)
        assert remote == local


@settings(max_examples=200)
@given(trees, paths_of(["d", "e", ".h", *WILD], ENDS[1:-1]))
def test_a_glob_finds_what_pythons_finds_less_what_is_no_data(keys, pattern):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, keys)
        names = set(glob.glob(pattern, root_dir=folder, recursive=True)) & keys
        literal = os.path.exists(f"{folder}/{pattern}")
    expected = sorted(n for n in names if "/._" not in f"/{n}" and not n.endswith("_$folder$"))
    assert literal or in_both(keys, expanding(pattern)) == [expected or None] * 2


@pytest.mark.parametrize(
    ("stars_only", "hidden", "expected"),
    [
        (False, False, ["a"]),
        (False, "markers", ["a", "d_$folder$"]),
        (True, False, [".a", "a"]),
        (True, True, ["._a", ".a", "a", "d_$folder$"]),
    ],
)
def test_hidden_files_and_markers_are_kept_only_on_request(stars_only, hidden, expected):
    ask = expanding("*", stars_only=stars_only)
    assert in_both(["._a", ".a", "a", "d_$folder$"], ask, hidden=hidden) == [expected] * 2


@pytest.mark.parametrize(
    ("address", "message"),
    [("s3://bucket*/a.bag", "in its bucket"), ("s3://bucket/z*", "No file matches")],
)
def test_a_pattern_that_cannot_match_says_why(address, message, monkeypatch):
    put_in_store(monkeypatch, [])
    with pytest.raises(ConfigError, match=message):
        Listing(spec_from_value(address)).expand([address], (".bag",))


def test_a_suffix_may_hold_the_numbers_of_a_shard():
    keys = ["a.REC", "b.rec-00001-of-00002", "c.rec-1", "d-0-of-1.rec", "e.txt-0-of-1"]
    ask = expanding("", (".rec", ".rec-i-of-n"))
    assert in_both(keys, ask) == [["a.REC", "b.rec-00001-of-00002", "d-0-of-1.rec"]] * 2


def test_a_folder_holds_the_same_markers_in_both():
    def markers(listing, root):
        items, names = ["t", "t/", "u", "t/index.json"], ["index.json", "_log/", "index.json/", "x"]
        return [f"{i} {n}" for i in items for n in names if listing.holds(f"{root}/{i}", n)]

    expected = ["t index.json", "t _log/", "t/ index.json", "t/ _log/"]
    assert in_both(["t/index.json", "t/_log/0"], markers) == [expected] * 2


def test_a_dataset_is_not_partly_on_a_disk(tmp_path, monkeypatch):
    put_in_store(monkeypatch, ["a.bag"])
    paths = [f"{tmp_path}/a.bag", f"{BUCKET}/a.bag"]
    with pytest.raises(ConfigError, match=r"not all on a disk .*shardwire\.concat"):
        Listing(spec_from_value(paths)).open(paths, None, 0)
