"""Gathering ranges of mapped files, against slices."""

import mmap
import os
import random

import numpy as np
import pytest

from shardwire_core.native import _loops

CONTENTS = [random.Random(size).randbytes(size) for size in (1, mmap.PAGESIZE, 70_001)]
UNMAPPED, SKIPPED = len(CONTENTS), -1
LARGEST = 2**63 - 1


def ints(*values):
    return np.array(values, np.int64)


def lay(mappings, place, path, content, size=0, cached=False):
    path.write_bytes(content)
    with path.open("rb") as file:
        assert mappings.map(place, file.fileno(), size or len(content), cached)


def gathered(mappings, place, start, size):
    out = np.zeros(size, np.uint8)
    return out.tobytes() if mappings.gather(ints(place), ints(start), ints(size), out) else None


@pytest.fixture
def mappings(tmp_path):
    mappings = _loops.Mappings(len(CONTENTS) + 1)
    for place, content in enumerate(CONTENTS):
        lay(mappings, place, tmp_path / str(place), content)
    return mappings


def test_any_ranges_are_copied_and_nothing_else_is_written(mappings):
    rng = random.Random(0)
    for _ in range(200):
        rows, expected = [], b""
        for _ in range(rng.choice([0, 1, 2, 23, 24, 25, 300])):
            place = rng.randrange(SKIPPED, len(CONTENTS))
            content = b"-" * 99 if place == SKIPPED else CONTENTS[place]
            size = min(len(content), rng.randrange(rng.choice([2, 100, 5000])))
            room = len(content) - size
            rows.append((place, start := rng.choice([0, room, rng.randint(0, room)]), size))
            expected += content[start : start + size]
        columns = np.array(rows, np.int64).reshape(-1, 3).T  # which are not contiguous
        out = np.full(len(expected) + 2, ord("-"), np.uint8)
        assert mappings.gather(*columns, out[1:-1])
        assert out.tobytes() == b"-" + expected + b"-"


@pytest.mark.parametrize(
    ("place", "start", "size"),
    [
        (0, 0, 2),
        (0, 1, 1),
        (1, mmap.PAGESIZE - 1, 2),
        (1, -1, 1),
        (1, 1, -1),
        (1, LARGEST, 1),
        (1, LARGEST, LARGEST),
        (-2, 0, 1),
        (UNMAPPED + 1, 0, 0),
        (2**32, 0, 1),
    ],
)
def test_a_range_outside_its_file_is_refused(mappings, place, start, size):
    ranges = ints(place), ints(start), ints(size)
    for call in (
        lambda: mappings.gather(*ranges, np.empty(max(0, min(size, 9)), np.uint8)),
        lambda: mappings.touch(*ranges),
        lambda: mappings.announce(*ranges),
        lambda: mappings.send(*ranges, -1, bytes(300), b"", 0),
    ):
        with pytest.raises(ValueError, match=r"[Pp]lace"):
            call()


def test_arguments_that_do_not_fit_together_are_refused(mappings):
    one, out = ints(1), np.empty(1, np.uint8)
    for arguments in (
        (one, one, ints(2), out),
        (one, one, ints(0), out),
        (one, ints(1, 1), one, out),
        (ints(), one, one, out),
        (ints(-1, -1, -1), ints(0, 0, 0), ints(LARGEST, LARGEST, 3), out),  # 1, modulo 2**64
    ):
        with pytest.raises(ValueError):
            mappings.gather(*arguments)
    for wrong in ([1], one.astype(np.int32), one.astype(float), one.astype(">i8"), one[None]):
        with pytest.raises(TypeError):
            mappings.gather(one, one, wrong, out)
    with pytest.raises(TypeError):
        mappings.gather(one, one, one, b"1")
    with pytest.raises(ValueError):
        _loops.Mappings(-1)
    with pytest.raises(MemoryError):
        _loops.Mappings(LARGEST)


def test_a_place_without_a_file_has_only_empty_ranges(mappings):
    assert not mappings.map(UNMAPPED, -1, 10, False)
    assert (gathered(mappings, UNMAPPED, 0, 1), gathered(mappings, UNMAPPED, 0, 0)) == (None, b"")


def test_a_file_that_was_cut_fails_only_the_calls_that_reach_beyond_its_end(mappings, tmp_path):
    os.truncate(tmp_path / "2", 1)
    for _ in range(3):
        assert gathered(mappings, 2, 0, 70_001) is None
        assert not mappings.touch(ints(2), ints(0), ints(70_001))
        assert mappings.touch(ints(2, 1), ints(0, 5), ints(1, 9))
        assert gathered(mappings, 1, 5, 9) == CONTENTS[1][5:14]


def test_a_place_takes_another_file_of_its_size_or_zeros(tmp_path):
    mappings, before = _loops.Mappings(1), _loops.mappings_in_use()
    for content in b"old", b"new":
        lay(mappings, 0, tmp_path / content.decode(), content, 1 << 20, cached=True)
        assert gathered(mappings, 0, 0, 3) == content
    with pytest.raises(ValueError, match="cannot hold"):
        lay(mappings, 0, tmp_path / "other", b"other")
    mappings.clear(0)
    assert (gathered(mappings, 0, 0, 3), _loops.mappings_in_use()) == (bytes(3), before + 1)
    del mappings
    assert _loops.mappings_in_use() <= before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_files_but_never_the_addresses_of_cached_ones(mappings, tmp_path):
    cached = _loops.Mappings(1)
    lay(cached, 0, tmp_path / "cached", b"cached", cached=True)
    expected = CONTENTS[2], None if hasattr(mmap, "MADV_DONTFORK") else b"cached"
    if not (child := os.fork()):
        try:
            os._exit((gathered(mappings, 2, 0, 70_001), gathered(cached, 0, 0, 6)) != expected)
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], gathered(cached, 0, 0, 6)) == (0, b"cached")
