"""Queues calls for memory. Connections are served in rotation, however many calls each has."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable

from shardwire_server.serving.connections import hang_up
from shardwire_server.serving.memory import Hold, MemoryBudget

_EVICTION_SECONDS = 0.25
# Connections whose last grant is remembered. One that is forgotten only comes first once more.
_REMEMBERED_PEERS = 4096

_log = logging.getLogger(__name__)


class Admission:
    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        # The cost of each waiting call, by connection.
        self._waiting: dict[str, dict[asyncio.Future[Hold], int]] = {}
        # Kept apart from those, so that a call that asks again after its wait keeps its place.
        self._last_grants: dict[str, int] = {}
        self._grants = itertools.count(1)
        self._next_eviction = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None  # known once a call has waited

    async def take(
        self, peer: str, cost: int, seconds: float, wanted: Callable[[], bool] | None = None
    ) -> Hold | None:
        """Waits for memory, or returns None after `seconds`. It waits longer while `wanted`."""
        if hold := self.budget.take(peer, cost):
            return hold
        self._loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Hold] = self._loop.create_future()
        self._waiting.setdefault(peer, {})[waiter] = cost
        self._evict_for(peer, cost)
        self._admit()
        try:
            await asyncio.wait([waiter], timeout=seconds)
            while not waiter.done() and wanted and wanted():
                self._evict_for(peer, cost)
                await asyncio.wait([waiter], timeout=seconds)
        except asyncio.CancelledError:
            if waiter.done():
                self.release(waiter.result())
            raise
        finally:
            if not waiter.done():
                self._dequeue(peer, waiter)
                self._admit()
        return waiter.result() if waiter.done() else None

    def send(self, hold: Hold, peer: str, size: int) -> None:
        self.budget.send(hold, peer, size, time.monotonic())
        self._admit()

    def release(self, hold: Hold) -> None:
        self.budget.release(hold)
        self._admit()

    def release_from_thread(self, hold: Hold) -> None:
        self.budget.release(hold)
        if self._waiting and self._loop:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._admit)

    def _admit(self) -> None:
        peers = sorted(
            self._waiting, key=lambda p: (self.budget.holds_any(p), self._last_grants.get(p, 0))
        )
        saving = False
        for peer in peers:
            waiter, cost = next(iter(self._waiting[peer].items()))
            if hold := self.budget.take(peer, cost, first_in_line=not saving):
                waiter.set_result(hold)
                self._dequeue(peer, waiter)
                self._note_grant(peer)
                if peer in self._waiting:
                    peers.append(peer)
            elif not self.budget.holds_any(peer) and not self.budget.oversized(cost):
                saving = self.budget.saving = True
        self.budget.saving = saving

    def _dequeue(self, peer: str, waiter: "asyncio.Future[Hold]") -> None:
        del self._waiting[peer][waiter]
        if not self._waiting[peer]:
            del self._waiting[peer]

    def _note_grant(self, peer: str) -> None:
        self._last_grants.pop(peer, None)
        self._last_grants[peer] = next(self._grants)
        if len(self._last_grants) > _REMEMBERED_PEERS:
            del self._last_grants[next(iter(self._last_grants))]

    def _evict_for(self, peer: str, cost: int) -> None:
        now = time.monotonic()
        # A connection's first call always looks, or greedy ones would use up every occasion.
        if now >= self._next_eviction or len(self._waiting[peer]) == 1:
            self._next_eviction = now + _EVICTION_SECONDS
            for dropped in hang_up(self.budget.in_the_way(peer, cost, now)):
                _log.warning("Dropped %s, which does not read its replies.", dropped)
