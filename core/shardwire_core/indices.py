"""Turns the indices that a caller gives into an array that is known to be in range."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwire_core.arrays import Ints

Indices: TypeAlias = Iterable[SupportsIndex] | NDArray[np.integer[Any]]


def checked_index(index: SupportsIndex, length: int, name: str, reach: int = 0) -> int:
    """Checks an index, and counts a negative one from the end. `name` is the dataset's.

    A mix goes on past its length, up to its `reach`.
    """
    if isinstance(index, bool | np.bool_):  # a mask, most likely, which would read records 0 and 1
        raise TypeError(f"An index must be an integer, not the bool {index}.")
    try:
        number = operator.index(index)
    except TypeError:
        raise TypeError(f"An index must be an integer, not {type(index).__name__}.") from None
    if not -length <= number < (reach or length):
        raise IndexError(f"Index {number} is out of range for {name!r}, of {length:,} records.")
    return number + length if number < 0 else number


def checked_indices(indices: Indices, length: int, name: str, reach: int = 0) -> Ints:
    """Checks many indices, as `checked_index` does one."""
    array = as_array(indices, length, name, reach)
    # As unsigned numbers, negative indices are out of range too: one pass clears most batches.
    if array.view(np.uint64).max(initial=0) < (reach or length):
        return array
    if len(array):
        checked_index(array.min(), length, name, reach)
        checked_index(array.max(), length, name, reach)
    return np.where(array < 0, array + length, array)


def as_array(indices: Indices, length: int, name: str, reach: int = 0) -> Ints:
    """Copies integers into a new array. They may still be negative or out of range."""
    if type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind == "i":
        return indices.astype(np.int64)
    if isinstance(indices, range) and indices[1:]:
        for end in (indices[0], indices[-1]):  # first, since a wrong range may not fit in memory
            checked_index(end, length, name, reach)
        return np.arange(len(indices), dtype=np.int64) * indices.step + indices.start
    items: Any = indices.tolist() if hasattr(indices, "tolist") else indices  # also torch and JAX
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise TypeError(f"A batch must be a sequence of integers, not {type(items).__name__}.")
    items = list(items)
    if set(map(type, items)) == {int} and -length <= min(items) and max(items) < length:
        return np.array(items, np.int64)
    return np.array([checked_index(item, length, name, reach) for item in items], np.int64)
