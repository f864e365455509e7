"""Writes pickles back to back, byte for byte as Chainer's PickleDatasetWriter does."""

import os
import pickle
from typing import BinaryIO, Self

from shardwire.entry.open_files import check_open_file, is_open_file
from shardwire_core.errors import ConfigError
from shardwire_core.replacement import Replacement

_PROTOCOLS = range(6)  # those whose opcodes a server knows


def write_pickles(path: str | os.PathLike[str] | BinaryIO, protocol: int = 5) -> "PickleWriter":
    """Starts a pickle dataset at a path, or goes on with one in an open binary file.

    with shardwire.write_pickles("train.pkl") as writer:
        writer.write((image, label))

    If the block fails, the file that was at the path is kept.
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


class PickleWriter:
    """Get one from `shardwire.write_pickles`."""

    def __init__(
        self, file: BinaryIO, protocol: int, replacement: Replacement | None = None
    ) -> None:
        self._file, self._protocol, self._replacement = file, protocol, replacement
        self._closed = False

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
        """Lets readers that open the file from now on see every record so far."""
        if not self._closed:
            self._file.flush()
            if self._replacement:
                self._replacement.show()

    def close(self) -> None:
        """Puts the new file in the place of the old one. A file that was passed in stays open."""
        if self._closed:
            return
        self._closed = True
        if self._replacement:
            self._replacement.finish()
        elif not getattr(self._file, "closed", False):
            self._file.flush()

    def _abandon(self) -> None:
        if self._replacement and not self._closed:
            self._closed = True
            self._replacement.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind:
            self._abandon()
        self.close()
