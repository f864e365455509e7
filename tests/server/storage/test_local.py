"""Both ways to gather ranges, against slices."""

import mmap
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwire_server.storage.local import mapping, readahead
from shardwire_server.storage.local.files import LocalFiles

CONTENTS = [random.Random(size).randbytes(size) for size in (0, 1, 4096, 70_001)]
MARGIN = 64


def write_files(folder):
    paths = [Path(folder, str(len(content))) for content in CONTENTS]
    for path, content in zip(paths, CONTENTS, strict=True):
        path.write_bytes(content)
    return list(map(str, paths))


def check_gather(files):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        seed=st.integers(0, 1000),
        count=st.sampled_from([600, 0, 1, 7, 512, 1024, 1025, 2500]),
        widths=st.lists(st.integers(0, 70) | st.integers(0, 5000), min_size=1, max_size=6),
        among=st.lists(st.sampled_from([3, 2, 1, 0]), min_size=1, max_size=4),
    )
    def check(seed, count, widths, among):
        rng = np.random.default_rng(seed)
        chosen = rng.choice(among, count)
        sizes = np.minimum(rng.choice(widths, count), files.sizes[chosen])
        room = files.sizes[chosen] - sizes
        # A third touch each end of their file, where a byte too many leaves the mapping.
        starts = rng.integers(-room, 2 * room + 1).clip(0, room)
        ranges = zip(chosen.tolist(), starts.tolist(), sizes.tolist(), strict=True)
        expected = b"".join(CONTENTS[file][start : start + size] for file, start, size in ranges)
        out = np.full(len(expected) + 2 * MARGIN, ord("-"), np.uint8)
        files.gather(chosen, starts, sizes, out[MARGIN:-MARGIN])
        assert out.tobytes() == b"-" * MARGIN + expected + b"-" * MARGIN

    check()


def test_mappings_gather_any_ranges(tmp_path, monkeypatch):
    monkeypatch.delattr(LocalFiles, "_gather_by_reading")
    check_gather(LocalFiles(write_files(tmp_path)))


def test_plain_reads_gather_any_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_most_mappings", lambda: 0)
    check_gather(LocalFiles(write_files(tmp_path)))


_OFFSETS = st.integers(0, 1 << 20) | st.sampled_from([0, mmap.PAGESIZE])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-1, 2), _OFFSETS, _OFFSETS), max_size=8))
def test_exactly_the_pages_of_the_ranges_are_announced_each_once(ranges):
    def pages(place, start, size):
        numbers = range(start // mmap.PAGESIZE, -(-(start + size) // mmap.PAGESIZE))
        return [(place, page) for page in numbers if size and place != mapping.SKIPPED]

    announced = np.array(readahead.pages_of(*np.array(ranges, np.int64).reshape(-1, 3).T)).T
    wanted = {page for each in ranges for page in pages(*each)}
    assert [page for each in announced.tolist() for page in pages(*each)] == sorted(wanted)


def test_files_are_unmapped_when_they_are_dropped(tmp_path):
    files = LocalFiles(write_files(tmp_path))
    assert str(tmp_path) in Path("/proc/self/maps").read_text(errors="replace")
    del files
    assert str(tmp_path) not in Path("/proc/self/maps").read_text(errors="replace")


def test_threads_can_open_files_at_the_same_time(tmp_path):
    paths, interval = write_files(tmp_path)[1:2], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            opened = list(threads.map(LocalFiles, [paths] * 600))
    finally:
        sys.setswitchinterval(interval)
    assert [files.sizes[0] for files in opened] == [1] * 600
