"""Reads where documents end from the `x.csv.gz` beside `x.npy`: lines of `start,end,anything`."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwire_protos.arrays import Ints
from shardwire_protos.errors import CorruptDataError
from shardwire_server.formats.tokens.scan import BLOCK_ENDS, CHUNK_BYTES
from shardwire_server.progress import Advance
from shardwire_server.storage.files import Files

SIDECAR_SUFFIX = ".csv.gz"
_LONGEST_LINE_BYTES = 1 << 20
_OFFSETS = re.compile(rb'\s*"?(\d{1,18})"?\s*,\s*"?(\d{1,18})"?\s*(?:,|$)')


def sidecar_path(path: str) -> str:
    return os.path.splitext(path)[0] + SIDECAR_SUFFIX


def listed_ends(files: Files, file: int, num_tokens: int, advance: Advance) -> Iterator[Ints]:
    path = files.paths[file]
    ends, last = [], 0
    for number, line in enumerate(_lines(files, file, advance), 1):
        match = _OFFSETS.match(line.removeprefix(codecs.BOM_UTF8))
        if not match:
            if not line.strip():
                continue
            found = line[:100].decode(errors="replace").strip()
            raise CorruptDataError(f"Line {number} of {path} must be start,end but is {found!r}.")
        start, end = int(match[1]), int(match[2])
        if start != last or not start <= end <= num_tokens:
            raise CorruptDataError(
                f"Line {number} of {path} lists tokens {start:,} to {end:,}, but must start at "
                f"{last:,} and end within the file's {num_tokens:,}. Is the type wrong, or is "
                "this the sidecar of another file?"
            )
        ends.append(last := end)
        if len(ends) == BLOCK_ENDS:
            yield np.array(ends, np.int64)
            ends.clear()
    yield np.array(ends, np.int64)


def _lines(files: Files, file: int, advance: Advance) -> Iterator[bytes]:
    stored = io.BufferedReader(_Stream(files, file, advance), CHUNK_BYTES)
    try:
        with io.BufferedReader(gzip.GzipFile(fileobj=stored)) as text:
            yield from iter(lambda: text.readline(_LONGEST_LINE_BYTES), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise CorruptDataError(
            f"The sidecar {files.paths[file]} is not gzip, or is damaged or cut short."
        ) from None


class _Stream(io.RawIOBase):
    """One of `files`, read from start to end."""

    def __init__(self, files: Files, file: int, advance: Advance) -> None:
        self._files, self._file, self._advance = files, file, advance
        self._at = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), int(self._files.sizes[self._file]) - self._at)
        [buffer[:size]] = self._files.read(self._file, [(self._at, size)])
        self._at += size
        self._advance(size)
        return size
