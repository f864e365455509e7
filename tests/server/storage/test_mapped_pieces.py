"""Cached pieces are checked once, read from their pages, and dropped when their files change."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwire_server.storage.cache import mapped, watch
from shardwire_server.storage.cache.entries import OpenEntry
from shardwire_server.storage.disk_cache import NewEntry, disk_cache, key_for
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.cached import CachedPieces
from shardwire_server.storage.remote.pieces import Piece, cut, hinted_pieces
from support.waiting import eventually

SIZE, PIECE = 3 << 19, 100_000
DATA = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)


def cached_in(folder, capacity=1 << 30, name="a"):
    cache = disk_cache(str(folder), capacity)
    return CachedPieces(cache, "", [Entry(name, SIZE)], np.array([SIZE]))


def parts_of(ranges):
    starts, sizes = np.array(ranges, np.int64).reshape(-1, 2).T
    return cut(np.zeros_like(starts), starts, sizes)


def keep(cached, ranges):
    pieces = hinted_pieces(parts_of(ranges), np.array([SIZE]))
    cached.keep({piece: DATA[piece.start :][: piece.size].data for piece in pieces})


def gathered(cached, ranges):
    """Tells which parts were mapped, and checks their bytes."""
    parts = parts_of(ranges)
    found = cached.gather(parts, out := np.zeros(parts.sizes.sum(), np.uint8))
    for _, start, size, place in zip(*parts.only(found), strict=True):
        assert np.array_equal(out[place : place + size], DATA[start : start + size])
    return found.tolist()


def from_disk(cached, start, size):
    out = np.zeros(size, np.uint8)
    found = not cached.read(0, [(start, out.data)])
    assert not found or np.array_equal(out, DATA[start : start + size])
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


spans = st.tuples(st.integers(0, SIZE - 1), st.integers(1, 300_000)).map(
    lambda span: (span[0], min(span[1], SIZE - span[0]))
)


@settings(max_examples=30)
@given(st.lists(spans, min_size=1, max_size=6), st.lists(spans, max_size=6), st.uuids())
def test_any_pieces_give_right_bytes_and_the_last_is_found(folder, kept, wanted, name):
    cached = cached_in(folder, name=str(name))
    for span in kept:
        keep(cached, [span])
    gathered(cached, wanted)
    assert all(gathered(cached, kept[-1:]))
    for _, start, size, _ in zip(*parts_of(kept[-1:]), strict=True):
        assert from_disk(cached_in(folder, name=str(name)), int(start + size // 2), 1)


def test_an_entry_is_checked_when_it_is_mapped_and_not_when_it_is_read(tmp_path, monkeypatch):
    keep(cached_in(tmp_path), [(0, PIECE)])
    cached = cached_in(tmp_path)
    assert gathered(cached, [(5, 10)]) == [False]
    assert from_disk(cached, 5, 10)
    monkeypatch.delattr(OpenEntry, "read")
    assert gathered(cached, [(5, 10), (PIECE - 1, 2), (50_000, 9)]) == [True, False, True]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\0")


@pytest.mark.parametrize(
    "harm",
    [
        overwrite,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 5),
        lambda path: shutil.rmtree(path.parent.parent),
    ],
    ids=["overwritten", "emptied", "cut", "deleted"],
)
def test_an_entry_that_is_harmed_while_mapped_is_a_miss(tmp_path, harm):
    cached = cached_in(tmp_path)
    keep(cached, [(0, PIECE)])
    [path] = tmp_path.rglob("*.entry")
    path.chmod(0o600)
    assert from_disk(cached, 0, 10) and gathered(cached, [(0, 10)]) == [True]
    harm(path)
    assert gathered(cached, [(0, 10), (PIECE - 10, 10)]) == [False, False]
    assert not from_disk(cached, 0, 10)
    keep(cached, [(0, PIECE)])
    assert gathered(cached, [(0, 10)]) == [True]


def test_an_evicted_entry_frees_its_space_while_nobody_reads(tmp_path):
    keep(cached_in(tmp_path), [(0, PIECE)])
    [path] = tmp_path.rglob("*.entry")
    assert str(path) in Path("/proc/self/maps").read_text(errors="replace")
    path.unlink()
    eventually(lambda: str(path) not in Path("/proc/self/maps").read_text(errors="replace"))


def test_reading_a_mapped_entry_keeps_it_from_eviction(tmp_path):
    cached = cached_in(tmp_path, capacity=20 * PIECE)
    keep(cached, [(0, PIECE), (PIECE, PIECE)])
    for number in range(100):
        cached.cache.write(key_for(number), bytes(PIECE))
        assert gathered(cached, [(0, 10)]) == [True]
        if number % 4 == 0:
            time.sleep(0.01)  # a tick of the file system's clock
    assert not from_disk(cached, PIECE, 10)


def test_an_entry_that_was_just_read_outlasts_many_that_are_written_at_once(tmp_path):
    cached, size = cached_in(tmp_path, capacity=40 * 33_000), 1 << 15
    for at in range(30):
        keep(cached, [(at * size, size)])
    time.sleep(0.02)  # a tick of the file system's clock
    assert gathered(cached, [(0, 10)]) == [True]
    cached.cache.write_many(NewEntry(key_for(at), DATA[:size].data) for at in range(20))
    assert from_disk(cached, 0, 10) and not from_disk(cached, size, 10)


def test_an_entry_that_is_harmed_before_it_is_first_mapped_is_a_miss(tmp_path, monkeypatch):
    def harmed_meanwhile(new):
        written = write_many(new)
        [path] = tmp_path.rglob("*.entry")
        path.chmod(0o600)
        overwrite(path)
        return written

    cached = cached_in(tmp_path)
    write_many = cached.cache.write_many
    monkeypatch.setattr(cached.cache, "write_many", harmed_meanwhile)
    keep(cached, [(0, PIECE)])
    assert gathered(cached, [(0, 10)]) == [False]


def test_a_released_piece_is_kept_until_room_is_needed_and_then_goes_first(tmp_path):
    cached = cached_in(tmp_path, capacity=6 * PIECE)
    pieces = [(at * PIECE, PIECE) for at in range(5)]
    keep(cached, pieces)
    cached.release(Piece(0, *pieces[3]))
    cached.release(Piece(0, PIECE, PIECE - 1))  # which is not all of its entry
    assert len(list(tmp_path.rglob("*.entry"))) == 5
    cached.cache.write(key_for(0), bytes(PIECE))
    assert [from_disk(cached, *piece) for piece in pieces] == [True, True, True, False, True]


def test_with_every_slot_taken_only_a_needed_piece_replaces_another(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_SLOTS", 2)
    cached, firsts = cached_in(tmp_path), [(at * PIECE, 10) for at in range(3)]
    keep(cached, [(at * PIECE, PIECE) for at in range(3)])
    assert from_disk(cached, 0, 10)
    assert gathered(cached, firsts) == [False, True, True]


def test_without_inotify_every_read_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(watch._loops, "inotify_open", lambda: os.open("", os.O_RDONLY))
    cached = cached_in(tmp_path)
    keep(cached, [(0, PIECE)])
    assert from_disk(cached, 0, 10)
    assert gathered(cached, [(0, 10)]) == [False]
