"""Takes a file that the user has opened, where a path would do."""

import contextlib
import io
import os
import shutil
from typing import Any, BinaryIO, Literal, TypeGuard

from shardwire_core.errors import ConfigError
from shardwire_core.temporary import temporary_folder


def is_open_file(value: object) -> TypeGuard[BinaryIO]:
    """Recognizes a file by its methods, since wrappers such as NamedTemporaryFile fit no class."""
    return hasattr(value, "read") or hasattr(value, "write")


def name_of(file: BinaryIO) -> str:
    """Returns the path that a file was opened by, or an empty string."""
    name = getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def check_open_file(file: BinaryIO, use: Literal["read", "write"]) -> None:
    """Raises ConfigError unless it is binary, can seek, and is open for that use."""
    what = f"The file {name_of(file) or f'given ({type(file).__name__})'}"
    if getattr(file, "closed", False):
        raise ConfigError(f"{what} is closed; pass an open file or a path.")
    if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
        raise ConfigError(f"{what} is open as text; open it with the mode '{use[0]}b'.")
    if not _can(file, "seek", "seekable"):
        raise ConfigError(f"{what} cannot seek; pass a file on a disk, an io.BytesIO or a path.")
    if not _can(file, use, "readable" if use == "read" else "writable"):
        raise ConfigError(f"{what} is not open to {use}; open it with the mode '{use[0]}b'.")


def _can(file: Any, method: str, question: str) -> bool:
    return hasattr(file, method) and (not hasattr(file, question) or getattr(file, question)())


class OnDisk:
    """Gives a path with the whole contents of an open file, which is left open and where it was.

    Other threads and processes cannot share a file object, so one that has no path of its own is
    copied to a temporary `folder`, which lasts as long as this object.
    """

    def __init__(self, file: BinaryIO) -> None:
        check_open_file(file, "read")
        self.folder: str | None = None
        name = name_of(file)
        try:
            if _can(file, "flush", "writable"):
                file.flush()
            if _is_at(file, name):
                self.path = os.path.abspath(name)
                return
            self.folder = temporary_folder(self)
            self.path = os.path.join(self.folder, os.path.basename(name) or "default")
            position = file.tell()
            file.seek(0)
            with open(self.path, "wb") as copy:
                shutil.copyfileobj(file, copy)
            file.seek(position)
        except (OSError, EOFError) as error:
            what = name or "the open file"
            raise ConfigError(f"Cannot copy {what} to a temporary folder: {error}.") from None


def _is_at(file: BinaryIO, path: str) -> bool:
    raw = getattr(file, "raw", file)  # a gzip file has a name and a descriptor too, of other bytes
    with contextlib.suppress(OSError):
        return isinstance(raw, io.FileIO) and os.path.samestat(
            os.fstat(raw.fileno()), os.stat(path)
        )
    return False
