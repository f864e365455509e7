"""Copies many ranges of mapped memory into one buffer, with no Python work for each range.

There are two ways, and both release the GIL, so a page that is not cached stalls only its thread.
The kernel copies for about 300 ns a range and reports a page that is gone. NumPy overlaps the cache
misses of small ranges and is 2 to 4 times faster on them, but a page that is gone raises SIGBUS.
"""

import ctypes
import os

import numpy as np

from shardwire_core.arrays import Bytes, Ints, any_of, starts_of
from shardwire_protos.limits import MOST_VECTORS
from shardwire_server.storage.local import mapping

# From this mean size on, the kernel is as fast: NumPy copies twice.
_SMALL_RANGE_BYTES = 768
# NumPy holds on to the GIL when it picks 500 items or fewer.
_FEWEST_PIECES = 512

_process_vm_writev = mapping.libc.process_vm_writev
_process_vm_writev.restype = ctypes.c_ssize_t
_process_vm_writev.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


def gather(addresses: Ints, sizes: Ints, out: Bytes) -> bool:
    """Copies the ranges back to back into `out`. Returns False if not all could be copied."""
    count = len(sizes)
    if count < _FEWEST_PIECES or not mapping.guarded():
        return _gather_in_kernel(addresses, sizes, out)
    if (
        len(out)
        and not any_of(sizes != sizes[0])
        and _gather_on_grid(addresses, int(sizes[0]), out)
    ):
        return True
    if len(out) >= count * _SMALL_RANGE_BYTES:
        return _gather_in_kernel(addresses, sizes, out)
    _gather_in_numpy(addresses, sizes, out)
    return True


def _gather_on_grid(addresses: Ints, size: int, out: Bytes) -> bool:
    """Copies ranges of one size as the items of an ordinary array, if they lie whole multiples of
    that size apart. NumPy then copies them only once."""
    if len({address % size for address in addresses[:8].tolist()}) > 1:  # the usual way out
        return False
    lowest = int(addresses.min())
    places = addresses - lowest
    items = places // size
    if any_of(items * size != places):
        return False
    # No longer than needed: if it seemed to overlap `out`, NumPy would copy by way of a buffer.
    grid = np.ndarray(int(items.max()) + 1, f"V{size}", _MEMORY, lowest - _LOWEST_ADDRESS)
    grid.take(items, out=out.view(grid.dtype), mode="clip")  # the default mode would buffer
    return True


def _gather_in_kernel(addresses: Ints, sizes: Ints, out: Bytes) -> bool:
    """Has this process write the ranges into its own memory."""
    count = len(sizes)
    vectors = np.empty((count + 1, 2), np.int64)  # struct iovec: the ranges, then the target
    vectors[:count, 0], vectors[:count, 1] = addresses, sizes
    first, target, process = vectors.ctypes.data, out.ctypes.data, os.getpid()
    for at in range(0, count, MOST_VECTORS):
        some = min(count - at, MOST_VECTORS)
        size = len(out) if some == count else int(sizes[at : at + some].sum())
        vectors[count] = target, size
        copied = _process_vm_writev(process, first + 16 * at, some, first + 16 * count, 1, 0)
        if copied != size:
            return False
        target += size
    return True


def _gather_in_numpy(addresses: Ints, sizes: Ints, out: Bytes) -> None:
    """Copies a range of 2^k up to 2^(k+1) bytes as two overlapping pieces of 2^k, its head and its
    tail, since NumPy picks items of one width only."""
    if not len(out):
        return
    if not any_of(sizes != sizes[0]):
        out[:] = _pieces(int(sizes[0]))[addresses - _LOWEST_ADDRESS].view(np.uint8)
        return
    targets = starts_of(sizes)[:-1]
    bit_lengths = np.frexp(sizes)[1]
    for bits in range(max(1, bit_lengths.min()), bit_lengths.max() + 1):
        chosen, width = np.flatnonzero(bit_lengths == bits), 1 << (bits - 1)
        if width > _SMALL_RANGE_BYTES:
            for at in chosen:
                ctypes.memmove(out[targets[at] :].ctypes.data, int(addresses[at]), int(sizes[at]))
        elif len(chosen):
            picks = np.repeat(addresses[chosen] - _LOWEST_ADDRESS, 2)
            places = np.repeat(targets[chosen], 2)
            tails = sizes[chosen] - width
            picks[1::2] += tails
            places[1::2] += tails
            if len(picks) < _FEWEST_PIECES:
                picks = np.resize(picks, _FEWEST_PIECES)
            into = np.ndarray(len(out) - width + 1, f"V{width}", out, strides=(1,))
            into[places] = _pieces(width)[picks][: len(places)]


_LOWEST_ADDRESS = 4096  # an array cannot start at 0
_ADDRESSES = 1 << 48  # Linux maps nothing above this unless it is asked to
_MEMORY = (
    memoryview((ctypes.c_char * _ADDRESSES).from_address(_LOWEST_ADDRESS)).cast("B").toreadonly()
)


def views(addresses: Ints, sizes: Ints) -> list[memoryview]:
    starts = addresses - _LOWEST_ADDRESS
    memory = _MEMORY
    return [
        memory[start:end]
        for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    ]


def _pieces(width: int) -> np.ndarray:
    """All of memory as an array with an item of `width` bytes at every address.

    Never print it, as a debugger might: only the mapped parts can be read.
    """
    return np.ndarray(_ADDRESSES - width, f"V{width}", _MEMORY, strides=(1,))
