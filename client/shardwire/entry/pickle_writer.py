"""Writes pickles back to back, byte for byte as Chainer's PickleDatasetWriter does."""

import os
import pickle
import weakref
from contextlib import AbstractContextManager
from typing import BinaryIO

from shardwire.entry.open_files import check_open_file, is_open_file
from shardwire_core.errors import ConfigError
from shardwire_core.replacement import Replacement

_PROTOCOLS = range(6)  # those whose opcodes a server knows


def write_pickles(path: str | os.PathLike[str] | BinaryIO, protocol: int = 5) -> "PickleWriter":
    """Starts a pickle dataset, in the same bytes as Chainer's writer.

    ```python
    with shardwire.write_pickles("train.pkl") as writer:
        writer.write((image, label))
    ```

    Records go to a hidden `.shardwire-*` file, which `close` renames to `path`. If the block or a
    write fails, the old file stays. Its permissions carry over and a symbolic link stays a link;
    other hard links keep the old data. If the writer is never closed, neither file is deleted and
    a warning names the hidden one; with no old file, the new one takes the path.

    `path` may also be an open binary file that can seek. It is written from its position on, so
    `"ab"` adds records, and is left open.
    """
    if type(protocol) is not int or not (protocol < 0 or protocol in _PROTOCOLS):
        raise ConfigError(f"protocol must be an integer from 0 to 5, not {protocol!r}.")
    if protocol < 0:  # pickle's way to say the highest
        protocol = _PROTOCOLS[-1]
    if is_open_file(path):
        check_open_file(path, "write")
        return PickleWriter(path, protocol)
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(
            f"write_pickles takes a path or an open binary file, not {type(path).__name__}."
        )
    try:
        replacement = Replacement(os.path.expanduser(path))
    except OSError as error:
        raise ConfigError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None
    return PickleWriter(replacement.file, protocol, replacement)


class PickleWriter(AbstractContextManager["PickleWriter"]):
    """Writes records as pickles. `write_pickles` returns one, which is a context manager."""

    def __init__(
        self, file: BinaryIO, protocol: int, replacement: Replacement | None = None
    ) -> None:
        self._file, self._protocol, self._replacement = file, protocol, replacement
        self._closed = False
        if replacement:
            weakref.finalize(self, replacement.leave)

    def write(self, record: object) -> None:
        """Adds a record. One that cannot be pickled leaves the file as it was."""
        if self._closed:
            raise ConfigError("The writer is closed, so it takes no more records.")
        rest = pickle.dumps(record, self._protocol)
        try:
            while rest:  # an unbuffered file may take only a part
                rest = rest[self._file.write(rest) or len(rest) :]
        except BaseException:
            self._abandon()  # the file may end within the record
            raise

    def flush(self) -> None:
        """Shows the records so far at the path. The old file is hidden beside it until `close`."""
        if not self._closed:
            self._file.flush()
            if self._replacement:
                self._replacement.show()

    def close(self) -> None:
        """Replaces the old file with the new one. A file that was passed in stays open."""
        try:
            if self._replacement and not self._closed:
                self._replacement.finish()
            elif not (self._closed or getattr(self._file, "closed", False)):
                self._file.flush()
        except BaseException:
            self._abandon()
            raise
        finally:
            self._closed = True

    def _abandon(self) -> None:
        if self._replacement and not self._closed:
            self._closed = True
            self._replacement.abandon()

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind:
            self._abandon()
        self.close()
