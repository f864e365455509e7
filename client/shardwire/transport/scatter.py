"""Reads a batch whose records lie in several places, all at once, and puts them back in order."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from shardwire_core.arrays import Ints, groups
from shardwire_core.threads import Group, try_submit
from shardwire_protos.fetch import Records

# Given a part, positions in the batch and a byte budget, returns the leading records that fit.
ReadPart = Callable[[int, Ints, int], Records]
_PARTS = Group("parts", 16)


def read_parts(parts: Ints, read: ReadPart, max_bytes: int) -> Records:
    """Returns the leading records that fit. `parts` says where each record of the batch is."""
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
        results = _side_by_side(calls)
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


def _side_by_side(calls: Sequence[Callable[[], Records]]) -> list[Records]:
    """Runs the calls on this thread, and on whichever shared threads are free."""
    waiting, results = deque(enumerate(calls)), {}

    def work() -> None:
        while True:
            try:
                number, call = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = call()
            except BaseException:
                waiting.clear()
                raise

    others: list[Future[None]] = []
    while len(others) < len(calls) - 1 and (other := try_submit(_PARTS, work)):
        others.append(other)
    try:
        work()
    except Exception:
        wait(others)  # or a caller that tries again would pile up reads of the slow parts
        raise
    for other in others:
        other.result()
    return [results[number] for number in range(len(calls))]
