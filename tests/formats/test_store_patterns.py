"""Patterns name the same files in a store as on a disk."""

import pytest

from shardwire import ConfigError
from shardwire_server import paths
from shardwire_server.storage.s3 import patterns
from shardwire_server.storage.s3.addresses import Entry

KEYS = [
    *("._a.bag", ".old/c.bag", "a.bag", "a[1].bag", "b.bag", "d/._c.bag", "d/c.bag", "d/e/f.bag"),
    *("notes.txt", "t-00000-of-00002.bag", "t-00001-of-00002.bag"),
]


def under(prefix):
    entries = [Entry(f"s3://bucket/{key}", 1) for key in KEYS]
    return [entry for entry in entries if entry.path.startswith(prefix)]


@pytest.mark.parametrize("stars_only", [False, True])
@pytest.mark.parametrize(
    "pattern",
    ["", "d", "d/", "*.bag", ".*.bag", "*/*", "**", "**/*.bag", "d/**", "a[1].bag", "t@*.bag"],
)
def test_a_pattern_finds_in_a_store_what_it_finds_on_a_disk(tmp_path, pattern, stars_only):
    for key in KEYS:
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).touch()
    expanded = paths.expand([f"{tmp_path}/{pattern}"], stars_only=stars_only)
    local = [file for path in expanded for file in paths.files_in(path, (".bag",))]
    found = patterns.expand(f"s3://bucket/{pattern}", (".bag",), (), under, stars_only)
    assert found == [file.replace(str(tmp_path), "s3://bucket") for file in local]


@pytest.mark.parametrize(
    ("address", "message"),
    [("s3://bucket*/a.bag", "in its bucket"), ("s3://bucket/z*", "No object")],
)
def test_a_pattern_that_cannot_match_says_why(address, message):
    with pytest.raises(ConfigError, match=message):
        patterns.expand(address, (".bag",), (), under, False)
