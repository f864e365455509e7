"""Writes one Megatron pair, so that it can be continued after a kill or a power cut.

Ids are appended to the `.bin`. Only once they are on the disk do their documents' lengths go to a
journal, which therefore says how much of the `.bin` to keep. The `.idx` appears last.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwire_core.arrays import Ints, starts_of
from shardwire_server.formats.megatron.index import header_of

_COMMIT_SECONDS = 1  # the most work that a kill loses
_LENGTH = np.dtype("<i4")
_BLOCK = 1 << 20  # lengths in memory at once


class Shard:
    def __init__(self, stem: Path, documents: int, dtype: np.dtype[Any]) -> None:
        self._bin, self._idx, self._journal, self._new_idx = (
            stem.with_suffix(suffix) for suffix in (".bin", ".idx", ".lengths", ".new")
        )
        self._documents, self._dtype = documents, dtype
        self.missing = documents
        self._uncommitted, self._due = bytearray(), 0.0

    def recover(self) -> int:
        """Keeps what an earlier run has committed, and returns how many documents that is."""
        if self._idx.exists():
            self.missing = 0
            return self._documents
        self._bin.touch()
        self._journal.touch()
        count = tokens = 0
        for lengths in self._lengths():
            # A power cut may leave zeros at the end, and every document has at least its EOS.
            kept = lengths[np.logical_and.accumulate(lengths > 0)]
            count, tokens = count + len(kept), tokens + int(kept.sum())
            if len(kept) < len(lengths):
                break
        if self._bin.stat().st_size < tokens * self._dtype.itemsize:
            count = tokens = 0
        os.truncate(self._journal, count * _LENGTH.itemsize)
        os.truncate(self._bin, tokens * self._dtype.itemsize)
        self.missing -= count
        if not self.missing:
            self._write_index()
        return count

    def append(self, ids: bytes, lengths: bytes) -> None:
        if self.missing == self._documents:  # a later shard may hold what a power cut left
            self._idx.unlink(missing_ok=True)
            for path in self._bin, self._journal:
                path.write_bytes(b"")
        self._uncommitted += lengths
        self.missing -= len(lengths) // _LENGTH.itemsize
        with self._bin.open("ab") as file:
            file.write(ids)
            if self.missing and time.monotonic() < self._due:
                return
            file.flush()
            os.fsync(file.fileno())
        with self._journal.open("ab") as file:
            file.write(self._uncommitted)
        self._uncommitted, self._due = bytearray(), time.monotonic() + _COMMIT_SECONDS
        if not self.missing:
            self._write_index()

    def _lengths(self) -> Iterator[Ints]:
        with self._journal.open("rb") as file:
            while len(block := np.fromfile(file, _LENGTH, _BLOCK)):
                yield block.astype(np.int64)

    def _write_index(self) -> None:
        """Writes each document as one sequence."""
        with self._new_idx.open("wb") as file:
            file.write(header_of(self._dtype, self._documents))
            file.writelines(lengths.astype(_LENGTH).tobytes() for lengths in self._lengths())
            start = 0
            for lengths in self._lengths():
                offsets = start + starts_of(lengths) * self._dtype.itemsize
                file.write(offsets[:-1].astype("<i8").tobytes())
                start = int(offsets[-1])
            for first in range(0, edges := self._documents + 1, _BLOCK):
                file.write(np.arange(first, min(first + _BLOCK, edges), dtype="<i8").tobytes())
            file.flush()
            os.fsync(file.fileno())
        self._new_idx.replace(self._idx)
        self._journal.unlink()
