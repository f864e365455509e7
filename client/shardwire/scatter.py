"""Reads a batch whose records lie in several places, all at once, and puts them back in order."""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

import numpy as np

from shardwire.threads import in_thread
from shardwire_protos.arrays import Ints, groups
from shardwire_protos.packing import Records

# Given a part, positions in the batch and a byte budget, returns the leading records that fit.
ReadPart = Callable[[int, Ints, int], Records]


def read_parts(parts: Ints, read: ReadPart, max_bytes: int) -> Records:
    """The leading records that fit. `parts` says where each record of the batch is."""
    if (parts == parts[0]).all():
        return read(int(parts[0]), np.arange(len(parts)), max_bytes)
    values, sizes = np.empty(len(parts), object), np.zeros(len(parts))
    missing, left = dict(groups(parts)), max_bytes
    while missing and left > 0:
        count = sum(map(len, missing.values()))
        # Records may be larger in one part than another, so each gets more than its share.
        calls = [
            partial(read, part, at, int(left * min(1, len(at) / count + 1 / len(missing))) + 1)
            for part, at in missing.items()
        ]
        others = [in_thread(call) for call in calls[1:]]
        try:
            results = [calls[0](), *(other.result() for other in others)]
        except Exception:
            wait(others)  # or a caller that tries again would pile up reads of the slow parts
            raise
        for (part, at), records in zip(list(missing.items()), results, strict=True):
            arrived = len(records.values)
            values[at[:arrived]] = np.fromiter(records.values[:], object, arrived)
            sizes[at[:arrived]] = records.size / arrived
            left -= records.size
            missing[part] = at[arrived:]
            if arrived == len(at):
                del missing[part]
    gap = min((at[0] for at in missing.values()), default=len(parts))
    return Records(values[:gap].tolist(), int(sizes[:gap].sum()))
