"""Compares and combines content hashes, which cover far more of the files than fingerprints do.

A shard's hash has two halves. The upper 32 bits come from samples, and the lower from every byte.
A half that the holder did not make is 0, and only halves that both sides have are compared. As
text, a dataset's hash is `c1-`, the samples' part and then, if there is one, `-` and the other.
"""

from collections.abc import Iterable

import numpy as np
import xxhash

from shardwire_core.arrays import Hashes, Mask

# Saved plan states hold content hashes, so what is hashed under a version never changes.
_VERSION = "c1"
# Up to this size, every byte of a dataset is hashed.
FULLY_HASHED_BYTES = 1 << 30
_HALVES = (np.uint64(0xFFFFFFFF << 32), np.uint64(0xFFFFFFFF))


def differing(ours: Hashes, theirs: Hashes) -> Mask:
    """Marks the shards that are known to hold other bytes."""
    differs = np.zeros(len(ours), np.bool_)
    for half in _HALVES:
        one, other = ours & half, theirs & half
        differs |= (one != other) & (one != 0) & (other != 0)
    return differs


def dataset_content(shards: Hashes, size: int) -> str | None:
    """Returns the content hash of a dataset of `size` bytes, if every shard has one."""
    sampled, full = ((shards & half).astype("<u8") for half in _HALVES)
    if not sampled.all():
        return None
    parts = [sampled, full] if full.all() and size <= FULLY_HASHED_BYTES else [sampled]
    return "-".join([_VERSION, *(xxhash.xxh3_64_hexdigest(part.tobytes()) for part in parts)])


def joined_content(datasets: Iterable[str | None]) -> str | None:
    """Joins the content hashes of a source's datasets, however often each was opened."""
    every = list(datasets)
    hashes = [each.split("-")[1:] for each in every if each]
    if len(hashes) < len(every):
        return None
    columns = [list(dict.fromkeys(column)) for column in zip(*hashes, strict=False)]
    parts = [xxhash.xxh3_64_hexdigest("".join(c).encode()) if c[1:] else c[0] for c in columns]
    return "-".join([_VERSION, *parts])


def same_content(one: str | None, other: str | None) -> bool:
    """Returns False only if both are known, by the same rule, and differ."""
    if not one or not other:
        return True
    version, *parts = zip(one.split("-"), other.split("-"), strict=False)
    return version[0] != version[1] or all(ours == theirs for ours, theirs in parts)
