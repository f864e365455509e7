"""The system calls, against what `os` reports."""

import os
import random
import sys

import numpy as np
import pytest

from shardwire_core.native import _loops


def status_of(path):
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns]


def test_a_file_is_the_same_only_if_it_is_there_with_all_of_its_status(tmp_path):
    (path := tmp_path / "file").write_bytes(b"abc")
    os.utime(path, ns=(0, -(10**9)))
    paths, rng = b"missing\0" + os.fsencode(path), random.Random(0)
    with path.open("rb") as file:
        found = {(file.fileno(), 0): True, (file.fileno(), -1): True, (-1, 8): True}
        found |= dict.fromkeys([(-1, 0), (-1, -1), (-1, len(paths)), (2**32, 8), (2**30, 8)], False)
        ways = rng.choices(list(found), k=200)
        statuses = np.array([status_of(path)] * len(ways), np.uint64)
        fields = [rng.randrange(8) for _ in ways]
        for status, field in zip(statuses, fields, strict=True):
            status[field : field + 1] += 1
        descriptors, starts = np.array(ways).T
        same = _loops.same_status(descriptors, paths, starts, statuses.ravel())
    assert list(same) == [
        found[way] and field >= 4 for way, field in zip(ways, fields, strict=True)
    ]
    for wrong in (starts[1:], statuses.ravel()), (starts, statuses.ravel()[1:]):
        with pytest.raises(ValueError):
            _loops.same_status(descriptors, paths, *wrong)


def test_the_time_of_access_is_set_alone(tmp_path):
    (path := tmp_path / "file").touch()
    os.utime(path, ns=(5, 7 * 10**9))
    for now in False, True:
        _loops.set_access_time(os.fsencode(path), now)
        assert (path.stat().st_atime_ns > 10**18, path.stat().st_mtime) == (now, 7)
    with pytest.raises(FileNotFoundError):
        _loops.set_access_time(os.fsencode(tmp_path / "missing"), True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")
def test_a_watch_has_unread_bytes_once_something_happens(tmp_path):
    created, watch = 0x100, _loops.inotify_open()
    with open(watch, "rb", buffering=0) as events:
        assert _loops.inotify_watch(watch, os.fsencode(tmp_path / "missing"), created) == -1
        assert _loops.inotify_watch(watch, os.fsencode(tmp_path), created) >= 0
        assert (_loops.unread_bytes(watch), _loops.is_on_fuse(watch)) == (0, False)
        (tmp_path / "file").touch()
        assert _loops.unread_bytes(watch) == len(events.read(4096)) > 0
    with pytest.raises(OSError):
        _loops.unread_bytes(-1)
