"""Carries batches from a worker process to the trainer in shared memory that is used again.

Fresh memory costs a fault for each page, on both sides. So the worker keeps its slabs, and lends
them out. Every array in a slab refers to a lease, and the slab is free once its leases are gone on
both sides. Slabs have no name, so none outlives its processes, and no size of /dev/shm limits them.
A mapping holds no descriptor.
"""

import contextlib
import itertools
import mmap
import os
import secrets
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwire.workers.pickling import ALIGNMENT
from shardwire_core.arrays import Bytes
from shardwire_core.native import _loops

LEAST_SHARED_BYTES = 64 << 10  # less is sooner copied through the pipe
# For each worker. A process may have 65,530 mappings, so if the user holds more, the pipe is used.
_MOST_SLABS = 512
_IDLE_BATCHES = 200  # a slab that none of so many has needed is let go
_HAS_MEMFD = hasattr(os, "memfd_create")  # not if Python was built against an old C library

_forks = 0


class Place(NamedTuple):
    slab: int
    start: int
    stop: int


Part: TypeAlias = Place | bytearray
Returned: TypeAlias = tuple[int, bool]  # a slab, and whether it may be written again


@dataclass(eq=False)
class _Slab:
    number: int
    memory: mmap.mmap
    address: int = 0
    leased: bool = False  # in this process
    sent: bool = False
    last_used: int = 0


class Lender:
    """The worker's side. `announce(number, size, descriptor)` tells the trainer of a new slab."""

    def __init__(self, announce: Callable[[int, int, int], None]) -> None:
        self._announce = announce
        self._slabs: dict[int, _Slab] = {}
        self._numbers = itertools.count()
        self._recent: list[_Slab] = []  # leased for the batch that is being made
        self._gone: list[int] = []
        self._batches = 0

    def lease(self, size: int) -> Bytes | None:
        """Returns memory that `place` need not copy, unless it is too small or there is none."""
        if size < LEAST_SHARED_BYTES or (slab := self._free_slab(size)) is None:
            return None
        slab.leased, slab.last_used = True, self._batches
        self._recent.append(slab)
        return _lease(slab.memory, setattr, slab, "leased", False)[:size]

    def place(self, buffers: Sequence[memoryview]) -> list[Part]:
        """Says where the trainer finds each buffer of a batch. Those in no slab share one."""
        arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        found = [self._find(array) for array in arrays]
        sizes = [-(-len(array) // ALIGNMENT) * ALIGNMENT for array in arrays]
        rest = self.lease(sum(size for size, at in zip(sizes, found, strict=True) if at is None))
        parts: list[Part] = []
        start = 0
        for array, size, at in zip(arrays, sizes, found, strict=True):
            if at is None and rest is not None:
                rest[start : start + len(array)] = array
                at, start = Place(self._recent[-1].number, start, start + len(array)), start + size
            if at is not None:
                self._slabs[at.slab].sent = True
            parts.append(at or bytearray(array))
        self._recent = []
        self._batches += 1
        return parts

    def take_back(self, returned: Sequence[Returned]) -> None:
        for number, reusable in returned:
            self._slabs[number].sent = False
            if not reusable:
                self._drop(number)

    def dropped(self) -> list[int]:
        """Lets go of idle slabs, and returns those that the trainer can now forget."""
        for slab in list(self._slabs.values()):
            if not (slab.leased or slab.sent) and slab.last_used < self._batches - _IDLE_BATCHES:
                self._drop(slab.number)
        gone, self._gone = self._gone, []
        return gone

    def _drop(self, number: int) -> None:
        del self._slabs[number]
        self._gone.append(number)

    def _find(self, array: Bytes) -> Place | None:
        address = _address(array)
        for slab in self._recent:
            if 0 <= (start := address - slab.address) < len(slab.memory):
                return Place(slab.number, start, start + len(array))
        return None

    def _free_slab(self, least: int) -> _Slab | None:
        size = 1 << (least - 1).bit_length()  # pages that are never touched cost nothing
        for slab in self._slabs.values():
            if not (slab.leased or slab.sent) and len(slab.memory) == size:
                return slab
        if len(self._slabs) >= _MOST_SLABS:
            return None
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := _nameless_memory())
                os.ftruncate(descriptor, size)
                if sys.platform == "linux" and not _HAS_MEMFD:
                    os.posix_fallocate(descriptor, 0, size)  # or a full /dev/shm means SIGBUS
                slab = _Slab(next(self._numbers), _loops.map_shared(descriptor, size))
            except OSError:  # such as under a limit on the size of files
                return None
            slab.address = _address(np.frombuffer(slab.memory, np.uint8))
            self._announce(slab.number, size, descriptor)
        self._slabs[slab.number] = slab
        return slab


class Borrower:
    """The trainer's side, for one worker."""

    def __init__(self) -> None:
        self._slabs: dict[int, mmap.mmap] = {}
        self._returned: deque[Returned] = deque()

    def add(self, number: int, size: int, descriptor: int) -> None:
        try:
            self._slabs[number] = _loops.map_shared(descriptor, size)
        finally:
            os.close(descriptor)

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            del self._slabs[number]

    def buffers(self, parts: Sequence[Part]) -> list[Any]:
        """Returns a batch's buffers. Their slabs go back once nothing refers to them."""
        numbers = {part.slab for part in parts if isinstance(part, Place)}
        leases = {n: _lease(self._slabs[n], _give_back, self._returned, n, _forks) for n in numbers}
        return [leases[p.slab][p.start : p.stop] if isinstance(p, Place) else p for p in parts]

    def returned(self) -> list[Returned]:
        return [self._returned.popleft() for _ in range(len(self._returned))]


def _give_back(returned: deque[Returned], number: int, forks: int) -> None:
    returned.append((number, forks == _forks))  # a child that was forked meanwhile may hold it yet


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _lease(memory: mmap.mmap, at_end: Callable[..., None], *arguments: Any) -> Bytes:
    """Returns an array that every slice, view and tensor made from it keeps alive."""
    lease = np.frombuffer(memory, np.uint8)
    weakref.finalize(lease, at_end, *arguments).atexit = False
    return lease


def _nameless_memory() -> int:
    if sys.platform == "linux" and _HAS_MEMFD:
        return os.memfd_create("shardwire-batch")
    import _posixshmem  # shared_memory would start a process to watch over the name

    name = f"/shardwire-{secrets.token_hex(8)}"
    descriptor: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return descriptor


def _address(array: Bytes) -> int:
    return int(array.__array_interface__["data"][0])
