"""A new format needs only an entry in the table. These tests enter one for lines of text."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, DatasetChangedError
from shardwire_server.config.options import Options
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats import FORMATS
from shardwire_server.formats.format import FileSet, Format, SideFiles
from shardwire_server.formats.ranges import scan_ranges
from shardwire_server.formats.snapshot import take_snapshot
from shardwire_server.formats.stream import buffered
from shardwire_server.storage import snapshots
from shardwire_server.storage.listing import Listing

SUFFIXES = (".lines", ".lines.raw", ".lines-i-of-n")


class LineOptions(Options):
    notes: bool = False


@pytest.fixture(autouse=True)
def scanned(tmp_path, monkeypatch):
    """Enters the format, and gives the paths that it has scanned."""
    paths = []

    def list_shards(listing, options, placement):
        shards = listing.expand(listing.paths, SUFFIXES)
        notes = SideFiles([f"{shard}.notes" for shard in shards])
        return FileSet(shards, {"notes": notes} if options.notes else {})

    def open_shards(part):
        data = part.open(part.paths)

        def scan(file, emit, advance):
            paths.append(data.paths[file])
            at = 0
            for line in buffered(data, file, advance):
                if line.strip():
                    emit(np.array([[at, at + len(line.rstrip())]]))
                at += len(line)
            return {}

        return scan_ranges(data, "lines 1", scan, part.host)[0]

    entry = Format("lines", "bytes", SUFFIXES, LineOptions, open_shards, list_shards, "LINES")
    monkeypatch.setitem(FORMATS, "lines", entry)
    monkeypatch.chdir(tmp_path)
    return paths


def write(files):
    for name, data in files.items():
        Path(name).write_bytes(data)


def test_records_with_gaps_between_them_are_found_by_one_scan(scanned):
    write({"a.lines": b"\none\r\n\n\ntwo \nthree", "b.lines": b"\n", "c.lines": b"four\n"})
    source = shardwire.open(".")
    assert source.get_batch([3, 0, 2, 1, 0]) == [b"four", b"one", b"three", b"two", b"one"]
    assert list(pickle.loads(pickle.dumps(source))) == list(shardwire.open(".")) == list(source)
    assert (source.shard_map.lengths.tolist(), len(scanned)) == ([3, 0, 1], 3)


@pytest.mark.parametrize("name", ["a.lines.raw", "A.LINES.RAW", "a.lines-00000-of-00001"])
def test_a_compound_suffix_chooses_the_format(name):
    write({name: b"one", "other.raw": b"two"})
    assert list(shardwire.open(name)) == list(shardwire.open(".")) == [b"one"]


def test_a_marker_chooses_the_format_of_a_folder():
    write({"a.lines": b"one", "b.pkl": b"N."})
    with pytest.raises(ConfigError, match="one format"):
        shardwire.open(".")
    write({"LINES": b""})
    assert list(shardwire.open(".")) == [b"one"]


def test_options_are_checked_and_a_snapshot_holds_them_and_the_side_files():
    write({"a.lines": b"one", "a.lines.notes": b"note"})
    with pytest.raises(ConfigError, match=r"'note' for the format lines.*notes"):
        shardwire.open(".", note=True)
    taken = take_snapshot(Listing(spec_from_value({"paths": ".", "notes": "yes"})))
    assert [(Path(entry.path).name, entry.size) for entry in taken.beside] == [("a.lines.notes", 4)]
    assert taken.options == {"notes": "yes"}
    snapshots.write("snapshot", taken)
    assert list(shardwire.open("snapshot")) == [b"one"]
    write({"a.lines": b"longer"})
    with pytest.raises(DatasetChangedError, match="snapshot says 3"):
        shardwire.open("snapshot")
