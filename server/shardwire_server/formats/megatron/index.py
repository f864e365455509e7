"""Reads a Megatron `.idx`, a block at a time.

After its header come the length in tokens of each of N sequences, the offset in bytes of each, and
M edges: document d is the sequences from edge d up to edge d + 1. There is no checksum, but the
offsets follow from the lengths, so comparing the two shows nearly any damage.
"""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.progress import Advance

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, N, M
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_BLOCK = 1 << 16  # numbers


def header_of(dtype: np.dtype[np.generic], documents: int) -> bytes:
    """Starts the index of that many documents, of one sequence each."""
    [code] = (code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    return _HEADER.pack(_MAGIC, 1, code, documents, documents + 1)


class Index:
    """An index of `size` bytes, of which `read(start, size)` gives any range."""

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._path, self._read = path, read
        head = read(0, min(size, _HEADER.size)) if size else b""
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise CorruptDataError(
                f"{path} starts with {head[: len(_MAGIC)]!r}, but a Megatron index starts with "
                "MMIDIDX. If the .bin is bare tokens, set format=tokens and its dtype."
            )
        if size < _HEADER.size:
            raise CorruptDataError(f"{path} ends at byte {size}, within its header.")
        _, version, code, sequences, edges = _HEADER.unpack(head)
        if version != 1 or code not in _TYPES:
            raise self._damaged(9, f"it gives the version {version} and the type {code}")
        self.dtype = np.dtype(_TYPES[code])
        if self.dtype.kind == "f":
            raise ConfigError(f"{path} lists {self.dtype} numbers, but tokens are integers.")
        self._sequences: int = sequences
        self._edges: int = edges
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._edges_at = self._offsets_at + 8 * self._sequences
        if size == self._edges_at - 8:
            raise ConfigError(f"{path} is fairseq's kind of index, which has no documents.")
        end = self._edges_at + 8 * edges
        if size not in (end, end + sequences):  # a multimodal one adds a byte for each sequence
            raise CorruptDataError(
                f"{path} is {size:,} bytes, but its header makes it {end:,}. Was it cut short?"
            )

    def count_tokens(self, tokens_path: str, size: int) -> int:
        """Counts the tokens, which must fill the `.bin` of this size."""
        end, last = 0, self._sequences - 1
        if last >= 0:
            end = int(self._numbers(self._offsets_at, "<i8", last, 1)[0])
            end += int(self._numbers(_HEADER.size, "<i4", last, 1)[0]) * self.dtype.itemsize
        if size != end or size % self.dtype.itemsize:
            raise CorruptDataError(
                f"{tokens_path} is {size:,} bytes, but its index {self._path} ends at byte "
                f"{end:,}. Was the copy cut short, or is this the index of another file?"
            )
        return size // self.dtype.itemsize

    def document_ends(self, advance: Advance) -> Iterator[Ints]:
        """Yields where documents end, in tokens. If the writer ended none, each sequence is one."""
        if self._edges <= 1:
            yield from (bounds[1:] for _, bounds in self._sequence_bounds(advance))
            return
        blocks = self._sequence_bounds(advance)
        first, bounds = 0, np.zeros(1, np.int64)
        for edges in self._last_edges(advance):
            while len(edges):
                if edges[0] >= first + len(bounds):
                    first, bounds = next(blocks)
                within = np.searchsorted(edges, first + len(bounds))
                yield bounds[edges[:within] - first]
                edges = edges[within:]

    def _sequence_bounds(self, advance: Advance) -> Iterator[tuple[int, Ints]]:
        """Yields the number of a sequence, and the token at which it and each next one starts."""
        start = 0
        for first in range(0, self._sequences, _BLOCK):
            count = min(_BLOCK, self._sequences - first)
            lengths = self._numbers(_HEADER.size, "<i4", first, count)
            offsets = self._numbers(self._offsets_at, "<i8", first, count)
            bounds = start + starts_of(lengths)
            wrong = (lengths < 0) | (offsets != bounds[:-1] * self.dtype.itemsize)
            for at in np.flatnonzero(wrong) + first:
                fault = f"sequence {at:,} does not follow the one before it"
                raise self._damaged(self._offsets_at + 8 * at, fault)
            yield first, bounds
            start = int(bounds[-1])
            advance(12 * count)

    def _last_edges(self, advance: Advance) -> Iterator[Ints]:
        """Yields the edges but for the first, which must rise from 0 to the count of sequences."""
        for first in range(0, self._edges - 1, _BLOCK):
            edges = self._numbers(
                self._edges_at, "<i8", first, min(_BLOCK + 1, self._edges - first)
            )
            wrong = (edges[1:] < edges[:-1]) | (edges[1:] > self._sequences)
            wrong[0] |= first == 0 and edges[0] != 0
            wrong[-1] |= first + len(edges) == self._edges and edges[-1] != self._sequences
            for at in np.flatnonzero(wrong) + first:
                fault = f"document {at:,} does not fit its {self._sequences:,} sequences"
                raise self._damaged(self._edges_at + 8 * at, fault)
            yield edges[1:]
            advance(8 * len(wrong))

    def _numbers(self, start: int, dtype: str, first: int, count: int) -> Ints:
        width = np.dtype(dtype).itemsize
        stored = self._read(start + first * width, count * width)
        return np.frombuffer(stored, dtype).astype(np.int64)

    def _damaged(self, byte: int | np.integer, fault: str) -> CorruptDataError:
        return CorruptDataError(f"{self._path} is damaged near byte {byte:,}: {fault}.")
