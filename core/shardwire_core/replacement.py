"""Writes a file beside the one that it replaces, so that a failure leaves the old one whole."""

import contextlib
import errno
import logging
import os
import shutil
import uuid
from collections.abc import Iterable
from typing import BinaryIO

_log = logging.getLogger(__name__)


def replace_with_lines(path: str | os.PathLike[str], lines: Iterable[str], mode: int) -> None:
    """Writes lines of ASCII to a new file of that mode, and renames it to `path`."""
    new = os.path.join(os.path.dirname(path), f".shardwire-{uuid.uuid4().hex}.new")
    descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(descriptor)
        os.replace(new, path)
    except BaseException:
        os.unlink(new)
        raise


class Replacement:
    """Write to `file`, then call `finish` or `abandon`. A link stays, and its target changes.

    The new file is at `_new` until it is shown; from then on the old one is at `_old`.
    """

    def __init__(self, path: str) -> None:
        self._path, self._process = os.path.realpath(path), os.getpid()
        hidden = os.path.join(os.path.dirname(self._path), f".shardwire-{uuid.uuid4().hex}")
        self._new, self._old = f"{hidden}.new", f"{hidden}.old"
        self._has_old = os.path.isfile(self._path)
        # A device or a pipe has no contents to keep, and `open` names what is wrong with the rest.
        self._shown = self._direct = not self._has_old and (
            os.path.exists(path) or os.path.lexists(self._path) or not os.path.basename(path)
        )
        if self._has_old and not os.access(self._path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        self.file: BinaryIO = open(path, "wb") if self._direct else self._create()  # noqa: SIM115

    def _create(self) -> BinaryIO:
        mode = 0o600 if self._has_old else 0o666
        descriptor = os.open(self._new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if self._has_old:
            with contextlib.suppress(PermissionError):  # then only its writer may read it
                old = os.stat(self._path)
                os.chown(self._new, -1 if os.geteuid() else old.st_uid, old.st_gid)
                shutil.copystat(self._path, self._new)
                os.utime(self._new)
        return open(descriptor, "wb")

    def show(self) -> None:
        """Puts the unfinished file at the path, and sets the old one aside."""
        if not self._shown:
            with contextlib.suppress(FileNotFoundError):
                if self._has_old:
                    os.replace(self._path, self._old)
            os.replace(self._new, self._path)
            self._shown = True

    def finish(self) -> None:
        with self.file:
            if not self._direct:
                self.file.flush()
                os.fsync(self.file.fileno())
        if not self._shown:
            os.replace(self._new, self._path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._old)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._old, self._path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._new)

    def leave(self) -> None:
        """Keeps both files of an unclosed writer, since the new one may or may not be complete."""
        if self.file.closed or os.getpid() != self._process:
            return
        self.file.close()
        if not self._has_old:
            self.show()
            return
        kind, aside = ("old", self._old) if self._shown else ("new", self._new)
        _log.warning(
            "The writer of %s was never closed, so the %s file is at %s.", self._path, kind, aside
        )
