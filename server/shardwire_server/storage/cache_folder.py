"""Where indexes and cached data are kept, since the folders of the data are often read-only."""

import errno
import logging
import tempfile
from pathlib import Path

from shardwire_core.cache import wanted_folder
from shardwire_core.errors import ConfigError
from shardwire_core.temporary import temporary_folder

INDEXES = "indexes"
# Others may open an index whose own mode lets them, but list nothing. Cached data is private.
_INDEXES_MODE, _DATA_MODE = 0o711, 0o700

_log = logging.getLogger(__name__)
_stand_ins: dict[Path, Path] = {}


def cache_folder(chosen: str | None, part: str) -> Path:
    """Returns a folder to write in: the wanted one, or else one that ends with this process."""
    folder = wanted_folder(chosen, part)
    try:
        if folder.parts[0] == "~":  # as in a container that runs under an unlisted user id
            raise OSError(errno.ENOENT, "this user has no home folder")
        make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if not (folder in _stand_ins and _stand_ins[folder].is_dir()):
            _stand_ins[folder] = _stand_in(f"Cannot write in {folder} ({error.strerror})") / part
            make_folder(_stand_ins[folder])
        return _stand_ins[folder]
    return folder.absolute()


def make_folder(folder: Path) -> None:
    folder.mkdir(_INDEXES_MODE if folder.name == INDEXES else _DATA_MODE, True, exist_ok=True)


def _stand_in(problem: str) -> Path:
    try:
        folder = temporary_folder(owner=_log)  # which lasts as long as the process
    except OSError:
        raise ConfigError(
            f"{problem} or in a temporary folder; set SHARDWIRE_CACHE_DIR to a writable one."
        ) from None
    _log.warning(
        "%s, so a temporary folder is used; set SHARDWIRE_CACHE_DIR to keep its contents.", problem
    )
    return Path(folder)
