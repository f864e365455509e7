"""Finds where documents end, a chunk at a time.

An index is 0 and then the end of each document, in tokens, so document i is entries i and i + 1.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.progress import Advance
from shardwire_server.formats.indexes import Emit
from shardwire_server.formats.tokens.layout import Layout

# Stays in the CPU's cache between the read and the comparison.
CHUNK_BYTES = 1 << 20
# Ends that are worked on at once, which bounds memory where nearly every token is one.
BLOCK_ENDS = 1 << 16


def scanned_ends(
    layout: Layout, eos: int | None, bos: int | None, advance: Advance
) -> Iterator[Ints]:
    """Yields each place that is after an EOS and before a BOS, where either may be left out."""
    width = layout.dtype.itemsize
    step, overlap = max(1, CHUNK_BYTES // width), int(bos is not None)
    advance(layout.start)
    for first in range(0, layout.count, step):
        count = min(step + overlap, layout.count - first)
        tokens = layout.read([(first, count)])
        ends = np.flatnonzero(
            tokens[1:] == bos if eos is None else tokens[: count - overlap] == eos
        )
        ends += 1
        for at in range(0, len(ends), BLOCK_ENDS):
            block = ends[at : at + BLOCK_ENDS]
            yield first + (block if bos is None else block[tokens[block] == bos])
        advance(min(step, count) * width)


def write_index(
    ends: Iterable[Ints], num_tokens: int, fragment_at: int | None, emit: Emit
) -> dict[str, int]:
    """Emits the index of the documents at `ends`, and of whatever follows the last of them."""
    digest, last = xxhash.xxh3_64(), 0

    def add(block: Ints) -> None:
        for piece in [block] if fragment_at is None else _fragments(last, block, fragment_at):
            digest.update(piece.astype("<i8").tobytes())
            emit(piece)

    emit(np.zeros(1, np.int64))
    for block in ends:
        if len(block):
            add(block)
            last = int(block[-1])
    if last < num_tokens:
        add(np.array([num_tokens]))
    return {"last_end": last, "digest": digest.intdigest()}


def _fragments(start: int, ends: Ints, length: int) -> Iterator[Ints]:
    """Cuts consecutive documents from `start` on into pieces, and yields the pieces' ends."""
    starts = np.concatenate([[start], ends[:-1]])
    first_pieces = starts_of(np.maximum(1, -((starts - ends) // length)))
    total = int(first_pieces[-1])
    for at in range(0, total, BLOCK_ENDS):
        pieces = np.arange(at, min(at + BLOCK_ENDS, total))
        documents = np.searchsorted(first_pieces, pieces, side="right") - 1
        whole = starts[documents] + (pieces - first_pieces[documents] + 1) * length
        yield np.minimum(whole, ends[documents])
