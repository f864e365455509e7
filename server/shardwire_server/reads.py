"""Runs the reads behind calls: in threads, within the memory limit, and never in silence for long.

A read first finds its records, which tells how large the reply will be, then takes that much from
the ledger, and only then copies. The memory is given back when gRPC has sent the reply.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias

from shardwire_protos.errors import UnavailableError
from shardwire_server.memory import Hold, Ledger
from shardwire_server.ports import hang_up

# A fetch that takes longer is answered "still loading", so clients can tell slow from dead.
PATIENCE_SECONDS = 1.0
# How long the records of such a fetch then wait for their client to ask again.
_UNCLAIMED_SECONDS = 5.0
# From then on a read is no longer slow but stuck, and stops counting as progress.
_STUCK_SECONDS = 600.0
# Reads that may wait for the disk at once. Threads start only when all the others are busy.
_THREADS = 64
_EVICTION_SECONDS = 0.5

_log = logging.getLogger(__name__)

# Finds the records. Returns the most bytes that the reply can take, and a function that makes it.
Prepare: TypeAlias = Callable[[], tuple[int, Callable[[], bytes]]]


@dataclass(frozen=True)
class Reply:
    message: bytes
    hold: Hold


@dataclass(eq=False)
class _Read:
    task: "asyncio.Task[Reply | None]"
    started: float = field(default_factory=time.monotonic)


class Reads:
    def __init__(self, memory: int) -> None:
        self._ledger = Ledger(memory)
        self._threads = ThreadPoolExecutor(_THREADS, "shardwire-read")
        self._parked: dict[bytes, _Read] = {}
        self._unclaimed: set[_Read] = set()  # those, and any that a twin has displaced
        self._waiting: dict[asyncio.Future[Hold], tuple[str, int]] = {}
        self._next_eviction = 0.0
        self.running = 0

    async def answer(self, key: bytes, peer: str, prepare: Prepare) -> Reply | None:
        """The reply, or None after about a second. Asking again with the same key waits on."""
        read = (self._parked.pop(key, None) if self._parked else None) or _Read(
            asyncio.create_task(self._read(peer, prepare))
        )
        self._unclaimed.discard(read)
        try:
            await asyncio.wait([read.task], timeout=PATIENCE_SECONDS)
        except asyncio.CancelledError:  # the client hung up, perhaps only to fork
            self._park(key, read)
            raise
        if read.task.done():
            return read.task.result()
        self._park(key, read)
        if time.monotonic() - read.started > _STUCK_SECONDS:
            raise UnavailableError(f"A read has been stuck for over {_STUCK_SECONDS:g} s.")
        return None

    async def room(self, peer: str, size: int) -> Hold | None:
        """Waits about a second at most for memory."""
        if hold := self._ledger.take(peer, size):
            return hold
        turn: asyncio.Future[Hold] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = peer, size
        self._evict_for(peer)
        try:
            await asyncio.wait([turn], timeout=PATIENCE_SECONDS)
        except asyncio.CancelledError:
            if turn.done():
                self.release(turn.result())
            raise
        finally:
            self._waiting.pop(turn, None)
        return turn.result() if turn.done() else None

    def release(self, hold: Hold) -> None:
        self._ledger.release(hold)
        # Those who hold nothing go first, and otherwise those who have waited longest.
        for turn in sorted(
            self._waiting, key=lambda t: self._ledger.holds_any(self._waiting[t][0])
        ):
            if granted := self._ledger.take(*self._waiting[turn]):
                del self._waiting[turn]
                turn.set_result(granted)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _read(self, peer: str, prepare: Prepare) -> Reply | None:
        loop = asyncio.get_running_loop()
        hold = None

        def at_once() -> bytes | tuple[int, Callable[[], bytes]]:
            """Where there is room, as nearly always, one visit to a thread does it all."""
            nonlocal hold
            size, produce = prepare()
            hold = self._ledger.take(peer, size)
            return produce() if hold else (size, produce)

        self.running += 1
        try:
            outcome = await loop.run_in_executor(self._threads, at_once)
            if not isinstance(outcome, bytes):
                if not (hold := await self.room(peer, outcome[0])):
                    return None
                outcome = await loop.run_in_executor(self._threads, outcome[1])
            assert hold is not None
            return Reply(outcome, hold)
        except Exception:
            if hold:
                self.release(hold)
            raise
        finally:
            self.running -= 1

    def _park(self, key: bytes, read: _Read) -> None:
        reference = weakref.ref(read)  # or its timer would keep a reply that has been claimed

        def expire() -> None:
            if (read := reference()) and read in self._unclaimed:
                self._unclaimed.remove(read)
                if self._parked.get(key) is read:
                    del self._parked[key]
                if not read.task.exception() and (reply := read.task.result()):
                    self.release(reply.hold)

        self._unclaimed.add(read)
        self._parked[key] = read
        loop = asyncio.get_running_loop()
        read.task.add_done_callback(lambda _: loop.call_later(_UNCLAIMED_SECONDS, expire))

    def _evict_for(self, peer: str) -> None:
        now = time.monotonic()
        if now >= self._next_eviction and not self._ledger.holds_any(peer):
            self._next_eviction = now + _EVICTION_SECONDS
            for stalled in self._ledger.stalled(now):
                _log.warning("Dropping %s, which does not read its replies.", stalled)
                hang_up(stalled)
