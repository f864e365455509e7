"""Runs the reads behind calls: in threads, within the memory limit, and never in silence for long.

A read first finds its records, which tells how large the reply will be, then takes that much from
the budget, and only then copies. The memory is given back when gRPC has sent the reply.
"""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from shardwire_core.errors import UnavailableError
from shardwire_server.serving.admission import Admission
from shardwire_server.serving.memory import COPIES, Hold, MemoryBudget

# A fetch that takes longer is answered "still loading", so clients can tell slow from dead.
LOADING_SECONDS = 1.0
# How long the records of such a fetch then wait for their client to ask again.
_UNCLAIMED_SECONDS = 5.0
# A read that waits for memory keeps its place this long while nobody asks for it.
_ABANDONED_SECONDS = 1.0
_POLL_SECONDS = 0.02
# From then on a read is no longer slow but stuck, and stops counting as progress.
STUCK_SECONDS = 600.0
# Reads that may wait for the disk at once. Threads start only when all the others are busy.
_THREADS = 64
# Requests have a limit of their own, this share of that for replies.
_REQUEST_SHARE = 1 / 4
# What a request takes while it is worked on: its arrays many times over, and a task.
_REQUEST_COPIES, _TASK_BYTES = 8, 8 << 10

_T = TypeVar("_T")
# Finds the records. Returns the most bytes that the reply can take, and a function that makes it.
Prepare: TypeAlias = Callable[[], tuple[int, Callable[[], bytes]]]
# A call's name and its serialized request.
Key: TypeAlias = tuple[str, bytes]


def request_cost(size: int) -> int:
    return _REQUEST_COPIES * size + _TASK_BYTES


@dataclass(frozen=True)
class Reply:
    message: bytes
    hold: Hold


@dataclass(eq=False)
class _Read:
    key: Key
    task: "asyncio.Task[Reply | None]" = field(init=False)
    started: float = field(default_factory=time.monotonic)
    parked_since: float | None = None  # None while a call waits for it

    @property
    def abandoned(self) -> bool:
        since = self.parked_since
        return since is not None and time.monotonic() - since > _ABANDONED_SECONDS


class Reads:
    def __init__(self, memory: int) -> None:
        self.replies = Admission(MemoryBudget(memory))
        self.requests = Admission(MemoryBudget(int(memory * _REQUEST_SHARE), share=1 / 2))
        self._threads = ThreadPoolExecutor(_THREADS, "shardwire-read")
        # The lane reads on its own threads. Finding records takes memory that no budget sees.
        self.lane_selects = threading.Semaphore(_THREADS)
        self._parked: dict[Key, list[_Read]] = {}  # many clients may ask for the very same
        self.running = 0  # in threads
        self.calls = 0  # of gRPC, until their replies are sent

    async def admit(self, key: Key, peer: str, seconds: float) -> Callable[[], None] | None:
        """Waits that long at most for a request's memory. Call the result when the call ends."""
        if self._parked and key in self._parked:
            return lambda: None  # its read has paid
        hold = await self.requests.take(peer, request_cost(len(key[1])), seconds)
        if not hold:
            return None

        def release() -> None:
            if self._parked and (parked := self._parked.get(key)):
                # Reads that a stuck disk leaves behind must go on counting.
                parked[-1].task.add_done_callback(lambda _: self.requests.release(hold))
            else:
                self.requests.release(hold)

        return release

    async def answer(self, key: Key, peer: str, prepare: Prepare) -> Reply | None:
        """Returns the reply, or None after about a second. Asking again waits on."""
        if self._parked and key in self._parked:
            self._unpark(read := self._parked[key][0])
        else:
            read = _Read(key)
            read.task = asyncio.create_task(self._read(peer, prepare, read))
        try:
            await asyncio.wait([read.task], timeout=LOADING_SECONDS)
        except asyncio.CancelledError:  # the client hung up, perhaps only to fork
            self._park(read)
            raise
        if read.task.done():
            return read.task.result()
        self._park(read)
        if time.monotonic() - read.started > STUCK_SECONDS:
            raise UnavailableError(f"A read has been stuck for over {STUCK_SECONDS:g} s.")
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _read(self, peer: str, prepare: Prepare, read: _Read) -> Reply | None:
        hold = None

        def at_once() -> bytes | tuple[int, Callable[[], bytes]]:
            """Does it all in one visit to a thread, unless it must wait for memory."""
            nonlocal hold
            size, produce = prepare()
            hold = self.replies.budget.take(peer, COPIES * size)
            return produce() if hold else (size, produce)

        try:
            outcome = await self._in_thread(at_once)
            if not isinstance(outcome, bytes):
                if not (hold := await self._hold_while_wanted(peer, outcome[0], read)):
                    return None
                outcome = await self._in_thread(outcome[1])
            assert hold is not None
            return Reply(outcome, hold)
        except Exception:
            if hold:
                self.replies.release(hold)
            raise

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        self.running += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self.running -= 1

    async def _hold_while_wanted(self, peer: str, size: int, read: _Read) -> Hold | None:
        """Waits for a reply's memory, but gives up once nobody asks for the reply any more."""
        hold = await self.replies.take(
            peer, COPIES * size, LOADING_SECONDS, wanted=lambda: not read.abandoned
        )
        while hold and read.parked_since is not None:
            if read.abandoned:
                self.replies.release(hold)
                return None
            await asyncio.sleep(_POLL_SECONDS)
        return hold

    def _park(self, read: _Read) -> None:
        reference = weakref.ref(read)  # or its timer would keep a reply that has been claimed

        def expire() -> None:
            if (read := reference()) and read.parked_since is not None:
                self._unpark(read)
                if not read.task.exception() and (reply := read.task.result()):
                    self.replies.release(reply.hold)

        def ended(task: "asyncio.Task[Reply | None]") -> None:
            if not task.cancelled():
                worth_keeping = task.exception() or task.result()
                task.get_loop().call_later(_UNCLAIMED_SECONDS if worth_keeping else 0, expire)

        read.parked_since = time.monotonic()
        self._parked.setdefault(read.key, []).append(read)
        read.task.add_done_callback(ended)

    def _unpark(self, read: _Read) -> None:
        read.parked_since = None
        self._parked[read.key].remove(read)
        if not self._parked[read.key]:
            del self._parked[read.key]
