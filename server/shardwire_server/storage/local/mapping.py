"""Maps files into memory, and survives the ones that are cut afterwards.

Python's own `mmap` keeps a descriptor for each file, so this calls the C library's. Touching a
mapped page that can no longer be read raises SIGBUS. A server installs a handler that lays zeros
over that file's mapping and marks it broken: the copy runs to its end, and is then thrown away.
"""

import ctypes
import faulthandler
import functools
import mmap
import os
import platform
import signal
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_long
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_MAP_FIXED = 0x10
_SA_SIGINFO = 4
_FAULT_ADDRESS_OFFSET = 16  # of si_addr in siginfo_t
_USUAL_MAPPINGS = 48_000  # where the system does not tell: about what Linux's default would give

# Not a WeakSet, which cannot be listed while another thread adds to it.
_all: "set[weakref.ref[Mappings]]" = set()
_guarded = False


class Mappings:
    """Where each of some files lies in memory. Those that are not `usable` must not be touched."""

    def __init__(self, count: int) -> None:
        self.addresses = np.zeros(count, np.int64)
        self.sizes = np.zeros(count, np.int64)
        self.usable = np.zeros(count, np.bool_)
        self.inherited = True  # by a forked child
        mapped = sum(np.count_nonzero(other.addresses) for other in _living())
        self._room = _most_mappings() - int(mapped)
        _all.add(weakref.ref(self, _all.discard))
        # Not at exit, when background threads may still be copying.
        weakref.finalize(self, _unmap, self.addresses, self.sizes).atexit = False

    def add(self, file: int, descriptor: int, size: int) -> None:
        """Maps a file, where the system allows that."""
        if size and self._room > 0:
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if address != -1:
                self.addresses[file], self.sizes[file] = address, size
                self._room -= 1
        self.usable[file] = self.sizes[file] == size

    def lay(self, place: int, size: int, descriptor: int) -> bool:
        """Maps a file's first `size` bytes over those of the last file in this place, if any.

        The file may be shorter. A forked child does not get the mapping.
        """
        if address := int(self.addresses[place]):
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
        elif self._room > 0:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        else:
            return False
        if (address := libc.mmap(address, size, mmap.PROT_READ, flags, descriptor, 0)) == -1:
            return False
        self.inherited = False
        libc.madvise(address, size, mmap.MADV_DONTFORK)
        self._room -= not self.addresses[place]
        self.addresses[place], self.sizes[place], self.usable[place] = address, size, True
        return True

    def clear(self, place: int) -> None:
        """Lays zeros over a file, so that a copy that is under way runs to its end."""
        self.usable[place] = False
        if self.addresses[place]:
            _lay_zeros(int(self.addresses[place]), int(self.sizes[place]))


def _lay_zeros(address: int, size: int) -> bool:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    return bool(libc.mmap(address, size, mmap.PROT_READ, flags, -1, 0) == address)


def _living() -> list[Mappings]:
    return [mappings for reference in _all.copy() if (mappings := reference()) is not None]


def _forget_parents() -> None:
    """Forgets the mappings that a fork has left behind, since others will take their addresses."""
    for mappings in _living():
        if not mappings.inherited:
            mappings.usable[:], mappings.addresses[:], mappings.sizes[:] = False, 0, 0


os.register_at_fork(after_in_child=_forget_parents)


def guarded() -> bool:
    """Says whether this process survives touching the pages of a file that was cut."""
    return _guarded


def install_guard() -> None:
    """Takes over SIGBUS, where the layout of its structures is known. Only for our own process."""
    global _guarded
    if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64"):
        faulthandler.disable()  # it would put its own idea of the old handler back at exit
        action = _SignalAction(handler=_on_bus_error, flags=_SA_SIGINFO)
        _guarded = libc.sigaction(signal.SIGBUS, ctypes.byref(action), None) == 0


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _mend(number: int, info: int, context: int) -> None:
    # Running Python in a signal handler is sound here: this signal is raised by the very copy
    # that faults, which holds no lock but perhaps the GIL, and never at some random moment.
    address = ctypes.c_long.from_address(info + _FAULT_ADDRESS_OFFSET).value
    for mappings in _living():
        offsets = address - mappings.addresses
        for file in np.flatnonzero((offsets >= 0) & (offsets < mappings.sizes)):
            mappings.usable[file] = False
            if _lay_zeros(int(mappings.addresses[file]), int(mappings.sizes[file])):
                return
    libc.signal(signal.SIGBUS, None)  # not ours: the fault repeats, and ends the process


_on_bus_error: Callable[[int, int, int], None] = _Handler(_mend)


def _unmap(addresses: np.ndarray, sizes: np.ndarray) -> None:
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        if size:
            libc.munmap(address, size)


@functools.cache
def _most_mappings() -> int:
    """Three quarters of the system's limit, since threads and malloc need mappings too."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text()) * 3 // 4
    except (OSError, ValueError):
        return _USUAL_MAPPINGS
