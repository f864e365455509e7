"""Names for the NumPy arrays that are passed around, and the few operations they all need."""

from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints: TypeAlias = NDArray[np.int64]
Hashes: TypeAlias = NDArray[np.uint64]
Mask: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]

_Array = TypeVar("_Array", bound=NDArray[np.integer[Any]])


def any_of(mask: Mask) -> bool:
    """Says whether any is true. `mask.any()` takes several times as long to set up."""
    return b"\1" in mask.tobytes()


def starts_of(sizes: Ints) -> Ints:
    """Returns where each piece starts when they lie back to back, followed by the total."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=starts[1:])
    return starts


def numbers_in(starts: Ints, counts: Ints) -> Ints:
    """Returns the numbers of some runs, one run after another."""
    before = starts_of(counts)
    return np.repeat(starts - before[:-1], counts) + np.arange(before[-1])


def fitting(sizes: Ints, max_bytes: int) -> int:
    """Counts the leading pieces that fit in `max_bytes`. The first always does."""
    if int(sizes.sum()) <= max_bytes:
        return len(sizes)
    return max(1, int(np.searchsorted(np.cumsum(sizes), max_bytes, side="right")))


def distinct(numbers: Ints, bound: int) -> Ints:
    """Returns the different values among `numbers`, which lie below `bound`, in rising order."""
    if bound == 1 or len(numbers) == 1:
        return numbers[:1]
    seen = np.zeros(bound, np.bool_)  # several times faster than the sort in np.unique
    seen[numbers] = True
    return seen.nonzero()[0]


def rising_set(numbers: _Array) -> _Array:
    """Does what `np.unique` does, which aborts the process if Python exits while it runs."""
    rising = np.sort(numbers)
    return cast(_Array, np.append(rising[:1], rising[1:][rising[1:] != rising[:-1]]))


def among(numbers: Ints, wanted: ArrayLike) -> Mask:
    """Does what `np.isin` does, which may call `np.unique`."""
    rising = np.sort(wanted)
    return np.searchsorted(rising, numbers) < np.searchsorted(rising, numbers, side="right")


def groups(parts: Ints) -> Iterator[tuple[int, Ints]]:
    """Yields each different part, with the positions at which it occurs, in rising order."""
    narrow = parts.astype(np.min_scalar_type(parts.max(initial=0)))  # 16 bits get a radix sort
    order = np.argsort(narrow, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(narrow[order])) + 1):
        if len(positions):
            yield int(parts[positions[0]]), positions


def locate_in(starts: Ints, indices: Ints) -> tuple[Ints, Ints]:
    """Returns the piece that each index lies in, and its position within that piece."""
    pieces = np.searchsorted(starts, indices, side="right") - 1
    return pieces, indices - starts[pieces]


def scaled(values: Ints, times: int, over: int, plus: int = 0) -> Ints:
    """Computes `(values * times + plus) // over` for `plus < over`, however large the product."""
    fits = int(values.max(initial=1)) * times + over < 2**63
    exact = ((values if fits else values.astype(object)) * times + plus) // over
    return exact.astype(np.int64, copy=False)
