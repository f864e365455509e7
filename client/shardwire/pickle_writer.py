"""Writes pickles back to back, byte for byte as Chainer's PickleDatasetWriter does."""

import os
import pickle
from typing import BinaryIO, Self

from shardwire.open_files import check_open_file, is_open_file
from shardwire_protos.errors import ConfigError

_PROTOCOLS = range(6)  # those whose opcodes a server knows


def write_pickles(path: str | os.PathLike[str] | BinaryIO, protocol: int = 5) -> "PickleWriter":
    """Starts a pickle dataset at a path, or goes on with one in an open binary file.

    with shardwire.write_pickles("train.pkl") as writer:
        writer.write((image, label))
    """
    if type(protocol) is not int or not (protocol < 0 or protocol in _PROTOCOLS):
        raise ConfigError(f"protocol must be an integer from 0 to 5, not {protocol!r}.")
    if protocol < 0:  # pickle's way to say the highest
        protocol = _PROTOCOLS[-1]
    if is_open_file(path):
        check_open_file(path, "write")
        return PickleWriter(path, protocol, owns_file=False)
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(
            f"write_pickles takes a path or an open binary file, not {type(path).__name__}."
        )
    try:
        return PickleWriter(open(os.path.expanduser(path), "wb"), protocol, owns_file=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None


class PickleWriter:
    """Get one from `shardwire.write_pickles`."""

    def __init__(self, file: BinaryIO, protocol: int, owns_file: bool) -> None:
        self._file, self._protocol, self._owns_file = file, protocol, owns_file
        self._closed = False

    def write(self, record: object) -> None:
        """Adds a record. One that cannot be pickled leaves the file as it was."""
        if self._closed:
            raise ConfigError("The writer is closed, so it takes no more records.")
        rest = pickle.dumps(record, self._protocol)
        while rest:  # an unbuffered file may take only a part
            rest = rest[self._file.write(rest) or len(rest) :]

    def flush(self) -> None:
        """Lets readers that open the file from now on see every record so far."""
        if not self._closed:
            self._file.flush()

    def close(self) -> None:
        """Flushes. A file that was passed in stays open."""
        if self._owns_file:
            self._file.close()
        elif not getattr(self._file, "closed", False):
            self.flush()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
