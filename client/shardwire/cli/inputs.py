"""Turns what `pack` was given into records: one for each file, or one for each line.

A survey counts the records and refuses bad input without holding any record in memory. What it
returns reads the input again.
"""

import codecs
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from pathlib import Path

from shardwire_protos.errors import ConfigError, ShardwireError
from shardwire_protos.limits import MAX_RECORD_BYTES

STDIN = "-"
# Read at once while counting lines: large enough to hide the calls, small enough for the cache.
CHUNK_BYTES = 1 << 20

IsOutput = Callable[[str], bool]


@dataclass(frozen=True)
class Records:
    count: int
    read: Callable[[], Iterator[bytes]]


def survey_files(inputs: Sequence[str], is_output: IsOutput) -> Records:
    """Each file is a record."""

    def paths() -> Iterator[str]:
        for path, size in _walk(inputs, is_output):
            if size is None:
                raise ConfigError(f"{_label(path)} is not a regular file; a stream needs --lines.")
            if size > MAX_RECORD_BYTES:
                raise _too_large(f"{path} ({size:,} bytes)")
            yield path

    return Records(sum(1 for _ in paths()), lambda: map(_read_file, paths()))


def survey_lines(inputs: Sequence[str], is_output: IsOutput, spool: Path) -> Records:
    """Each line is a record. A stream can be read only once, so it is copied into `spool`."""
    count = 0
    copies: list[str] = []
    for path, size in _walk(inputs, is_output):
        chunks = _read_chunks(path)
        if size is None:
            copies.append(str(spool / f"stream-{len(copies)}"))
            chunks = _copied(chunks, copies[-1])
        count += _count_lines(chunks, _label(path))

    def read() -> Iterator[bytes]:
        unread = iter(copies)
        for path, size in _walk(inputs, is_output):
            yield from _read_lines(next(unread, path) if size is None else path)

    return Records(count, read)


def _walk(inputs: Sequence[str], is_output: IsOutput) -> Iterator[tuple[str, int | None]]:
    """Every file in order, with its size, or with None if it is a stream."""
    for path in inputs:
        if path == STDIN:
            yield path, None
            continue
        if not os.path.lexists(path):
            raise ConfigError(f"There is no file or folder {path!r} to pack.")
        if is_output(path):
            raise ConfigError(f"{path} is both an input and part of the output.")
        with _reading(path):
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            yield from _walk_folder(path, is_output, above=(status,))
        else:
            yield path, status.st_size if stat.S_ISREG(status.st_mode) else None


def _walk_folder(
    folder: str, is_output: IsOutput, above: tuple[os.stat_result, ...]
) -> Iterator[tuple[str, int]]:
    with _reading(folder):
        names = sorted(os.listdir(folder), key=os.fsencode)  # the same in every locale
    for name in names:
        path = os.path.join(folder, name)
        if is_output(path):
            continue
        with _reading(path):
            status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield path, status.st_size
        elif not stat.S_ISDIR(status.st_mode):
            raise ConfigError(f"{path} is neither a regular file nor a folder; move it away.")
        elif any(os.path.samestat(status, parent) for parent in above):
            raise ConfigError(f"{path} is a link to a folder that contains it; move it away.")
        else:
            yield from _walk_folder(path, is_output, (*above, status))


def _read_file(path: str) -> bytes:
    with _opened(path) as file:
        record = file.read()
    if len(record) > MAX_RECORD_BYTES:  # it grew after it was measured
        raise _too_large(path)
    return record


def _read_chunks(path: str) -> Iterator[bytes]:
    with _opened(path) as file:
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


def _count_lines(chunks: Iterable[bytes], label: str) -> int:
    ended = 0  # lines whose newline has been seen
    open_bytes = 0  # the length so far of the line after them
    head = b""  # enough of the start to tell a byte order mark, and whether anything follows it
    for chunk in chunks:
        head += chunk[: 4 - len(head)]
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ConfigError(f"{label} is UTF-16 text; convert it to UTF-8 to pack its lines.")
        first = chunk.find(b"\n")
        open_bytes += len(chunk) if first < 0 else first
        if open_bytes > MAX_RECORD_BYTES:
            raise _too_large(f"Line {ended + 1:,} of {label}")
        if first >= 0:
            ended += chunk.count(b"\n")
            open_bytes = len(chunk) - chunk.rfind(b"\n") - 1
    return 0 if head == codecs.BOM_UTF8 else ended + bool(open_bytes)


def _read_lines(path: str) -> Iterator[bytes]:
    with _opened(path) as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        for line in file:
            yield line[: -2 if line.endswith(b"\r\n") else -1] if line.endswith(b"\n") else line


@contextmanager
def _opened(path: str) -> Iterator[BufferedReader]:
    is_stdin = path == STDIN
    with _reading(path), open(0 if is_stdin else path, "rb", closefd=not is_stdin) as file:
        yield file


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwireError(f"Cannot read {_label(path)}: {error.strerror}.") from error


def _label(path: str) -> str:
    return "stdin" if path == STDIN else path


def _too_large(what: str) -> ConfigError:
    return ConfigError(f"{what} is over the {MAX_RECORD_BYTES >> 30} GiB limit of a record.")
