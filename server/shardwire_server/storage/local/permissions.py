"""Chooses the mode of a file that is made from others, so that it gains them no readers.

A user can read a file who may read it and may enter every folder above it. Whatever does not show
who that is, such as a store, a pipe or an access control list, counts as private.
"""

import functools
import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

_OWNER, _GROUP, _ALL = 0o600, 0o660, 0o666
_READ, _ENTER = 4, 1


def no_wider_than(paths: Iterable[str], folder: str | os.PathLike[str] | None = None) -> int:
    """Returns a mode, after the umask, that admits only those who can read all `paths`.

    `folder` is where the file is created, which decides its group. Without it, the group may read
    only what everyone may.
    """
    if sys.platform != "linux":  # nothing shows whether a file has an access control list
        return _OWNER
    group = None if folder is None else _group_of_new_files(folder)

    @functools.cache
    def reached(parent: str) -> int:
        real = Path(os.path.realpath(parent))
        return min(_open_to(str(each), group, _ENTER) for each in (real, *real.parents))

    mode = _ALL
    for path in paths:
        if path == "-" or "://" in path:
            mode = _OWNER
        else:
            real = os.path.realpath(path) if os.path.islink(path) else path
            mode = min(mode, _open_to(real, group, _READ), reached(os.path.dirname(real)))
        if mode == _OWNER:
            break
    return mode & ~_umask()


def _open_to(path: str, group: int | None, right: int) -> int:
    """Returns the widest of the three modes whose readers all have that right on `path`."""
    try:
        status = os.stat(path)
    except OSError:
        return _OWNER
    if stat.S_ISDIR(status.st_mode):
        right |= _ENTER
    elif not stat.S_ISREG(status.st_mode):
        return _OWNER
    if status.st_mode >> 3 & right != right or _has_list(path, "access"):
        return _OWNER
    if status.st_mode & right == right:
        return _ALL
    return _GROUP if status.st_gid == group else _OWNER


def _group_of_new_files(folder: str | os.PathLike[str]) -> int | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    if _has_list(folder, "default"):  # the group's bits then admit whomever that list names
        return None
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def _has_list(path: str | os.PathLike[str], kind: str) -> bool:
    try:
        return sys.platform != "linux" or bool(os.getxattr(path, f"system.posix_acl_{kind}"))
    except OSError:
        return False


def _umask() -> int:
    """Reads the umask, which os.umask tells only by changing it, also for other threads."""
    found = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else 0o077
