"""Finds the folder of the cache, which clients and servers share, and keeps small results in it."""

import contextlib
import logging
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from shardwire_core.replacement import Replacement

_log = logging.getLogger("shardwire")


def wanted_folder(chosen: str | None, part: str) -> Path:
    """Returns a part of the chosen cache, or else the user's. It may be read-only, or missing."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwire")
    return Path(os.path.expanduser(chosen or os.environ.get("SHARDWIRE_CACHE_DIR") or user), part)


def remembered(part: str, name: str, label: str, compute: Callable[[], bytes]) -> bytes:
    """Returns the bytes kept under `name`, or computes and keeps them. `label` is for the log."""
    path = wanted_folder(None, part) / name
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum finds damage
        return zlib.decompress(path.read_bytes())
    data = compute()
    try:
        _store(path, zlib.compress(data, 1))
    except OSError as error:
        _log.warning("Cannot keep %s in the cache (%s); set SHARDWIRE_CACHE_DIR.", label, error)
    return data


def _store(path: Path, data: bytes) -> None:
    if not path.is_absolute() and path.parts[0] == "~":
        raise OSError("this user has no home folder")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    new = Replacement(str(path))
    try:
        new.file.write(data)
        new.finish()
    except BaseException:
        new.abandon()
        raise
