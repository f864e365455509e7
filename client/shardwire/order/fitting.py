"""Decides which documents share a pack or a bucket. It sees only their lengths.

Checkpoints rely on every constant and step here. docs/specification.md defines them: a different
layout needs a new name beside these.
"""

from bisect import bisect_right
from typing import Final, NamedTuple

import numpy as np

from shardwire_core.arrays import Ints, rising_set, starts_of

WHOLE, CUT, BUCKETS = "pack-whole-1", "pack-cut-1", "buckets-1"

# Documents that are packed together: 0.1% padding on web lengths, and 2 ms to lay out.
GROUP_DOCUMENTS: Final = 4096
# A bucket that is filled by tokens has less padding than one part in this many.
_PADDING_PARTS: Final = 20


class Fitted(NamedTuple):
    """Entry e is the pieces from `bounds[e]` up to `bounds[e + 1]`, and makes `repeats[e]` packs.

    Only the full pieces of a long document repeat, each one pack's length further into it.
    """

    documents: Ints
    skips: Ints  # the tokens of its document before each piece
    counts: Ints
    bounds: Ints
    repeats: Ints


def group_packs(length: int) -> int:
    """The packs in a group without padding: about 4 million tokens, however long a pack is."""
    return min(1024, max(8, (1 << 22) // length))


def count_whole(lengths: Ints, length: int) -> int:
    """Counts the packs that `fit` makes of whole documents, in half its time."""
    full, rests = np.divmod(lengths, length)
    waiting: list[int] = np.sort(rests[rests > 0]).tolist()
    packs, take = int(full.sum()), waiting.pop
    while waiting:
        packs += 1
        room = length - take()
        while at := bisect_right(waiting, room):
            room -= take(at - 1)
    return packs


def fit(lengths: Ints, length: int, cut: bool) -> Fitted:
    """Lays out one group. With `cut`, its lengths add up to a whole number of packs."""
    full, rests = np.divmod(lengths, length)
    documents, bounds = _longest_first(rests, length)
    packs = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    openers, skips, counts = documents[bounds[:-1]], full[documents] * length, rests[documents]
    if cut:
        kept = int(rests.sum()) // length
        rows, packs, before, counts = _poured(counts, packs, bounds[: kept + 1], length)
        documents, skips, openers = documents[rows], skips[rows] + before, openers[:kept]
    # Packs stand where their first documents do, so a stretch of them is a fair sample.
    long = np.flatnonzero(full)
    keys = np.concatenate([2 * long, 2 * openers[packs] + 1])
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return Fitted(
        np.concatenate([long, documents])[order],
        np.concatenate([np.zeros_like(long), skips])[order],
        np.concatenate([np.full_like(long, length), counts])[order],
        np.append(firsts, len(keys)),
        np.where(keys[firsts] % 2, 1, full[keys[firsts] // 2]),
    )


def _longest_first(sizes: Ints, length: int) -> tuple[Ints, Ints]:
    """Fills one pack after another with the longest piece that fits, the earliest among equals.

    Returns the pieces in the order taken, and where each pack starts among them.
    """
    some = np.flatnonzero(sizes)[::-1]
    some = some[np.argsort(sizes[some], kind="stable")]
    waiting, numbers = sizes[some].tolist(), some.tolist()
    taken: list[int] = []
    bounds = [0]
    while waiting:
        room = length
        while at := bisect_right(waiting, room):
            room -= waiting.pop(at - 1)
            taken.append(numbers.pop(at - 1))
        bounds.append(len(taken))
    return np.array(taken, np.int64), np.array(bounds, np.int64)


def _poured(counts: Ints, packs: Ints, bounds: Ints, length: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Cuts the pieces beyond the packs of `bounds` into those packs' gaps, which they just fill.

    Returns for each new piece its old one, its pack, the old one's tokens before it, and its own.
    """
    stay = int(bounds[-1])
    gaps = starts_of(length - np.diff(starts_of(counts)[bounds]))
    left = starts_of(counts[stay:])
    edges = rising_set(np.concatenate([gaps, left]))
    rows, into = (np.searchsorted(each, edges[:-1], side="right") - 1 for each in (left, gaps))
    return (
        np.concatenate([np.arange(stay), stay + rows]),
        np.concatenate([packs[:stay], into]),
        np.concatenate([np.zeros(stay, np.int64), edges[:-1] - left[rows]]),
        np.concatenate([counts[:stay], np.diff(edges)]),
    )


def bucket_bounds(falling: Ints, max_tokens: int | None, batch_size: int | None) -> Ints:
    """Cuts lengths in falling order into buckets. Returns where each starts, and then the end."""
    total, most = len(falling), batch_size or len(falling)
    if max_tokens is None:
        # The longest records differ the most, so the bucket that is not full takes those.
        return np.append(0, np.arange(total, 0, -most)[::-1])
    sums, lengths, bounds = starts_of(falling).tolist(), falling.tolist(), [0]

    def is_wasteful(end: int) -> bool:
        cells = (end - first) * longest
        return bool(_PADDING_PARTS * (cells - sums[end] + sums[first]) >= max(cells, 1))

    while (first := bounds[-1]) < total:
        longest = lengths[first]
        end = min(total, first + min(most, max_tokens // max(longest, 1)))
        if is_wasteful(end):
            end = first + bisect_right(range(first + 1, end), False, key=is_wasteful)
        bounds.append(end)
    return np.array(bounds, np.int64)
