"""Makes `bytes` objects that are filled in afterwards, which saves a copy and a pass of zeros."""

import ctypes
from collections.abc import Iterable
from itertools import repeat

import numpy as np

from shardwire_core.arrays import Bytes

# ctypes makes a class for each length of array, so one length stands for all.
_Memory = ctypes.c_char * (1 << 31)
# A view of every address. Never print it: only slices that lie within an object can be read.
_EVERYWHERE = memoryview((ctypes.c_char * (1 << 56)).from_address(1)).cast("B")
_DATA_OFFSET = bytes.__basicsize__ - 1  # the data is the object's last field

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def empty_bytes(size: int) -> tuple[bytes, Bytes]:
    """Makes a `bytes` with undefined contents, and an array through which to fill it."""
    made: bytes = _new_bytes(None, size)
    memory = _Memory.from_address(id(made) + _DATA_OFFSET)
    memory.owner = made  # type: ignore[attr-defined]
    return made, np.frombuffer(memoryview(memory), np.uint8, size)


def many_empty_bytes(sizes: Iterable[int]) -> tuple[list[bytes], list[memoryview]]:
    """Makes a `bytes` of each size, and views to fill them by, which do not keep them alive."""
    made: list[bytes] = list(map(_new_bytes, repeat(None), sizes))
    first = _DATA_OFFSET - 1
    return made, [_EVERYWHERE[id(each) + first : id(each) + first + len(each)] for each in made]
