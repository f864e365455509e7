"""Finds the folder of the cache, which clients and servers share."""

import os
from pathlib import Path


def wanted_folder(chosen: str | None, part: str) -> Path:
    """Returns a part of the chosen cache, or else the user's. It may be read-only, or missing."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwire")
    return Path(os.path.expanduser(chosen or os.environ.get("SHARDWIRE_CACHE_DIR") or user), part)
