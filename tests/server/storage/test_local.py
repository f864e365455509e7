"""Each of the three ways to gather ranges, against slices."""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwire_server.storage.local import files as local
from shardwire_server.storage.local import gather, mapping
from shardwire_server.storage.local.files import LocalFiles
from support.programs import run_python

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


def check_numpy_gather():
    mapping.install_guard()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(gather, "_gather_in_numpy", wraps=gather._gather_in_numpy) as spy,
    ):
        files = LocalFiles(write_files(folder))
        check_gather(files)
        for size, first in ((1, 0), (7, 1), (100, 1), (1000, 1)):  # up to the file's last byte
            starts = first + size * np.random.default_rng(0).integers(0, 70_000 // size, 600)
            out = np.empty(600 * size, np.uint8)
            assert gather._gather_on_grid(files._mappings.addresses[3] + starts, size, out)
            assert out.tobytes() == b"".join(CONTENTS[3][at : at + size] for at in starts)
    print(spy.call_count)


def test_numpy_gathers_any_ranges():
    calls = run_python("from server.storage.test_local import *; check_numpy_gather()")
    assert int(calls) >= 10


def test_the_kernel_gathers_any_ranges(tmp_path, monkeypatch):
    monkeypatch.delattr(LocalFiles, "_gather_by_reading")
    assert not mapping.guarded()
    check_gather(LocalFiles(write_files(tmp_path)))


@pytest.mark.parametrize("lacking", ["mappings", "the system call"])
def test_plain_reads_gather_any_ranges(tmp_path, monkeypatch, lacking):
    if lacking == "mappings":
        monkeypatch.setattr(mapping, "_most_mappings", lambda: 0)
    else:
        monkeypatch.setattr(local, "gather", lambda *arguments: False)
    check_gather(LocalFiles(write_files(tmp_path)))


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
