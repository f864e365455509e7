"""Where indexes and cached data are kept, since the folders of the data are often read-only."""

import functools
import logging
import os
import tempfile
from pathlib import Path

_log = logging.getLogger(__name__)


def cache_folder(chosen: str | None, part: str) -> Path:
    """A folder to write in, under the chosen cache folder or else the user's."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwire")
    folder = Path(os.path.expanduser(chosen or os.environ.get("SHARDWIRE_CACHE_DIR") or user), part)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Path(_stand_in(folder, error.strerror).name)
    return folder.absolute()


@functools.cache
def _stand_in(folder: Path, reason: str | None) -> "tempfile.TemporaryDirectory[str]":
    _log.warning(
        "Cannot write in %s (%s), so a temporary folder is used; set SHARDWIRE_CACHE_DIR to keep "
        "its contents.",
        folder,
        reason,
    )
    return tempfile.TemporaryDirectory(prefix="shardwire-")
