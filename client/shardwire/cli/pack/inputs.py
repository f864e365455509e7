"""Turns what `pack` was given into records: one for each file, or one for each line.

A first pass counts the records and refuses bad input, without holding any record in memory. What it
returns reads the input again.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardwire.cli.pack.lines import count_lines, split_lines, text_of, too_large
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.hidden import hidden_part
from shardwire_protos.limits import MAX_RECORD_BYTES

STDIN = "-"
# Read at once while counting lines: large enough to hide the calls, small enough for the cache.
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Records:
    count: int
    read: Callable[[], Iterator[bytes]]


@dataclass(frozen=True)
class Inputs:
    """The paths that were given, and what to take of the folders among them."""

    paths: Sequence[str]
    is_output: Callable[[str], bool]
    hidden: bool = False
    follow_links: bool = False

    def walk(self) -> Iterator[tuple[str, int | None]]:
        """Yields every file in order, with its size, or with None if it is a stream."""
        for path in self.paths:
            if path == STDIN:
                yield path, None
                continue
            if not os.path.lexists(path):
                raise ConfigError(f"There is no file or folder {path!r} to pack.")
            if self.is_output(path):
                raise ConfigError(f"{path} is both an input and part of the output.")
            with _reading(path):
                status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                yield from self._walk_folder(path, Path(path).resolve(), above=(status,))
            else:
                yield path, status.st_size if stat.S_ISREG(status.st_mode) else None

    def _walk_folder(
        self, folder: str, root: Path, above: tuple[os.stat_result, ...]
    ) -> Iterator[tuple[str, int]]:
        with _reading(folder):
            names = sorted(os.listdir(folder), key=os.fsencode)  # the same in every locale
        for name in names:
            path = os.path.join(folder, name)
            if (name.startswith(".") and not self.hidden) or self.is_output(path):
                continue
            with _reading(path):
                status = os.stat(path)
            if not self.follow_links and os.path.islink(path):
                self._check_link(path, root)
            if stat.S_ISREG(status.st_mode):
                yield path, status.st_size
            elif not stat.S_ISDIR(status.st_mode):
                raise ConfigError(f"{path} is neither a regular file nor a folder; move it away.")
            elif any(os.path.samestat(status, parent) for parent in above):
                raise ConfigError(f"{path} is a link to a folder that contains it; move it away.")
            else:
                yield from self._walk_folder(path, root, (*above, status))

    def _check_link(self, link: str, root: Path) -> None:
        real = Path(link).resolve()
        if not real.is_relative_to(root):
            where = f"outside {root}"
        elif not self.hidden and hidden_part(str(real), str(root)):
            where = "which is hidden"
        else:
            return
        raise ConfigError(
            f"{link} is a link to {real}, {where}; remove it, or give --follow-links."
        )


def file_records(inputs: Inputs) -> Records:

    def paths() -> Iterator[str]:
        for path, size in inputs.walk():
            if size is None:
                raise ConfigError(f"{_label(path)} is not a regular file; a stream needs --lines.")
            if size > MAX_RECORD_BYTES:
                raise too_large(f"{path} ({size:,} bytes)")
            yield path

    return Records(sum(1 for _ in paths()), lambda: map(_read_file, paths()))


def line_records(inputs: Inputs, spool: Path) -> Records:
    """Makes a record of each line. A stream can be read only once, so it is copied into `spool`."""
    count = 0
    copies: list[str] = []
    ended_by_returns: set[int] = set()
    for number, (path, size) in enumerate(inputs.walk()):
        chunks, label = _read_chunks(path), _label(path)
        if size is None:
            copies.append(str(spool / f"stream-{len(copies)}"))
            chunks = _copied(chunks, copies[-1])
        lines, at_returns = count_lines(text_of(chunks, label), label)
        count += lines
        if at_returns:
            ended_by_returns.add(number)

    def read() -> Iterator[bytes]:
        unread = iter(copies)
        for number, (path, size) in enumerate(inputs.walk()):
            chunks, label = _read_chunks(next(unread, path) if size is None else path), _label(path)
            yield from split_lines(text_of(chunks, label), number in ended_by_returns, label)

    return Records(count, read)


def _read_file(path: str) -> bytes:
    with _reading(path), open(path, "rb") as file:
        record = file.read()
    if len(record) > MAX_RECORD_BYTES:  # it grew after it was measured
        raise too_large(path)
    return record


def _read_chunks(path: str) -> Iterator[bytes]:
    with _reading(path), open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
        # read1, because read would sleep through a signal that arrives between two of its calls.
        yield from iter(partial(file.read1, CHUNK_BYTES), b"")


def _copied(chunks: Iterable[bytes], path: str) -> Iterator[bytes]:
    try:
        with open(path, "wb") as copy:
            for chunk in chunks:
                copy.write(chunk)
                yield chunk
    except OSError as error:
        raise ShardwireError(
            f"Cannot keep a copy of the stream beside the output: {error.strerror}."
        ) from error


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwireError(f"Cannot read {_label(path)}: {error.strerror}.") from error


def _label(path: str) -> str:
    return "stdin" if path == STDIN else path
