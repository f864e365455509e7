"""Lets calls wait for a ledger's memory. Connections take turns, however many calls each has."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable

from shardwire_server.serving.connections import hang_up
from shardwire_server.serving.memory import Hold, Ledger

_EVICTION_SECONDS = 0.25
# Connections whose last turn is remembered. One that is forgotten only comes first once more.
_REMEMBERED_TURNS = 4096

_log = logging.getLogger(__name__)


class Room:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        # The cost of each waiting call, by connection.
        self._waiting: dict[str, dict[asyncio.Future[Hold], int]] = {}
        # Kept apart from those, so that a call that asks again after its wait keeps its place.
        self._last_turns: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._next_eviction = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None  # known once a call has waited

    async def take(
        self, peer: str, cost: int, seconds: float, wanted: Callable[[], bool] | None = None
    ) -> Hold | None:
        """None if there is no memory in that time. While `wanted`, it waits on in its place."""
        if hold := self.ledger.take(peer, cost):
            return hold
        self._loop = asyncio.get_running_loop()
        turn: asyncio.Future[Hold] = self._loop.create_future()
        self._waiting.setdefault(peer, {})[turn] = cost
        self._evict_for(peer, cost)
        self._admit()
        try:
            await asyncio.wait([turn], timeout=seconds)
            while not turn.done() and wanted and wanted():
                self._evict_for(peer, cost)
                await asyncio.wait([turn], timeout=seconds)
        except asyncio.CancelledError:
            if turn.done():
                self.release(turn.result())
            raise
        finally:
            if not turn.done():
                self._dequeue(peer, turn)
                self._admit()
        return turn.result() if turn.done() else None

    def send(self, hold: Hold, peer: str, size: int) -> None:
        self.ledger.send(hold, peer, size, time.monotonic())
        self._admit()

    def release(self, hold: Hold) -> None:
        self.ledger.release(hold)
        self._admit()

    def release_from_thread(self, hold: Hold) -> None:
        self.ledger.release(hold)
        if self._waiting and self._loop:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._admit)

    def _admit(self) -> None:
        peers = sorted(
            self._waiting, key=lambda p: (self.ledger.holds_any(p), self._last_turns.get(p, 0))
        )
        saving = False
        for peer in peers:
            turn, cost = next(iter(self._waiting[peer].items()))
            if hold := self.ledger.take(peer, cost, in_turn=not saving):
                turn.set_result(hold)
                self._dequeue(peer, turn)
                self._note_turn(peer)
                if peer in self._waiting:
                    peers.append(peer)
            elif not self.ledger.holds_any(peer) and not self.ledger.oversized(cost):
                saving = self.ledger.saving = True
        self.ledger.saving = saving

    def _dequeue(self, peer: str, turn: "asyncio.Future[Hold]") -> None:
        del self._waiting[peer][turn]
        if not self._waiting[peer]:
            del self._waiting[peer]

    def _note_turn(self, peer: str) -> None:
        self._last_turns.pop(peer, None)
        self._last_turns[peer] = next(self._turns)
        if len(self._last_turns) > _REMEMBERED_TURNS:
            del self._last_turns[next(iter(self._last_turns))]

    def _evict_for(self, peer: str, cost: int) -> None:
        now = time.monotonic()
        # A connection's first call always looks, or greedy ones would use up every occasion.
        if now >= self._next_eviction or len(self._waiting[peer]) == 1:
            self._next_eviction = now + _EVICTION_SECONDS
            for dropped in hang_up(self.ledger.in_the_way(peer, cost, now)):
                _log.warning("Dropped %s, which does not read its replies.", dropped)
