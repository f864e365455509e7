"""Reads where documents end from the `x.csv.gz` beside `x.npy`: lines of `start,end,anything`."""

import csv
import gzip
import os
import zlib
from collections.abc import Iterator

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError
from shardwire_core.progress import Advance
from shardwire_server.formats.stream import buffered
from shardwire_server.formats.tokens.scan import BLOCK_ENDS
from shardwire_server.storage.files import Files

SIDECAR_SUFFIX = ".csv.gz"
_LONGEST_LINE = 1 << 20


def sidecar_path(path: str) -> str:
    return os.path.splitext(path)[0] + SIDECAR_SUFFIX


def listed_ends(files: Files, file: int, num_tokens: int, advance: Advance) -> Iterator[Ints]:
    path = files.paths[file]
    ends, last = [], 0
    for number, row in _rows(files, file, advance):
        try:
            start, end = int(row[0]), int(row[1])
        except (ValueError, IndexError):
            if not "".join(row).strip():
                continue
            found = ",".join(row)[:100]
            raise CorruptDataError(
                f"Line {number} of {path} must be start,end but is {found!r}."
            ) from None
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


def _rows(files: Files, file: int, advance: Advance) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with its line number. Only the first two columns need be text."""
    stored = buffered(files, file, advance)
    try:
        with gzip.open(stored, "rt", encoding="utf-8-sig", errors="replace", newline="") as text:
            rows = csv.reader(iter(lambda: text.readline(_LONGEST_LINE), ""), skipinitialspace=True)
            for row in rows:
                yield rows.line_num, row
    except csv.Error as error:
        raise CorruptDataError(
            f"Line {rows.line_num} of {files.paths[file]} is not CSV: {error}."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise CorruptDataError(
            f"The sidecar {files.paths[file]} is not gzip, or is damaged or cut short."
        ) from None
