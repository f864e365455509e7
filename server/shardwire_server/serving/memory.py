"""Decides who may have memory. Numbers only: no waiting and no I/O.

Half the limit is reserved for connections with no reply in progress, so however greedy some
clients are, any other can always get one reply at a time.
"""

import threading
from collections import Counter
from dataclasses import dataclass

# A reply exists twice while gRPC sends it: as ours, and as its copy.
COPIES = 2
# While others wait, a client gets this long to read its replies, and more for large ones.
_SENDING_SECONDS = 3.0
_SLOWEST_BYTES_PER_SECOND = 4 << 20
# Holds up to this size pass a queue, which they can hardly delay.
_SMALL_BYTES = 256 << 10


@dataclass(eq=False)
class Hold:
    peer: str
    cost: int
    oversized: bool
    sending_since: float | None = None
    unread: int = 0


class MemoryBudget:
    """A connection's holds stop at its `share` of the limit. Safe to call from any thread."""

    def __init__(self, limit: int, share: float = 1 / 8) -> None:
        self._limit = limit
        self._share = int(limit * share)
        self._lock = threading.Lock()
        self._holds: set[Hold] = set()
        self._by_peer: Counter[str] = Counter()
        self._used = 0
        self._has_oversized = False
        # Set while memory is being saved up for someone, whom smaller holds would starve.
        self.saving = False

    def holds_any(self, peer: str) -> bool:
        return peer in self._by_peer

    def oversized(self, cost: int) -> bool:
        return cost > self._limit // 2

    def take(self, peer: str, cost: int, first_in_line: bool = False) -> Hold | None:
        """Takes that many bytes, or returns None if this connection cannot have them now."""
        cost = max(1, cost)
        with self._lock:
            oversized = self.oversized(cost)
            if oversized:  # it would never fit, so it gets in alone, on top of the limit
                fits = not self._has_oversized
            elif self.saving and not first_in_line and cost > _SMALL_BYTES:
                fits = False
            elif peer in self._by_peer:
                fits = (
                    self._used + cost <= self._limit // 2
                    and self._by_peer[peer] + cost <= self._share
                )
            else:
                fits = self._used + cost <= self._limit
            if not fits:
                return None
            hold = Hold(peer, cost, oversized)
            self._holds.add(hold)
            self._count(hold, 1)
            return hold

    def send(self, hold: Hold, peer: str, size: int, now: float, cost: int = 0) -> None:
        """Notes a reply's true size, and who is to read it: not always who asked for it first.

        `cost` is the memory that it takes meanwhile, if that is not what gRPC's replies take.
        """
        with self._lock:
            self._count(hold, -1)
            hold.peer, hold.cost, hold.sending_since = peer, cost or max(1, COPIES * size), now
            hold.unread = size
            self._count(hold, 1)

    def release(self, hold: Hold) -> None:
        with self._lock:
            self._holds.remove(hold)
            self._count(hold, -1)

    def in_the_way(self, peer: str, cost: int, now: float) -> set[str]:
        """Finds the connections that leave their replies unread, and so keep `peer` waiting."""
        with self._lock:
            oversized = self.oversized(cost)
            if not oversized and peer in self._by_peer and self._by_peer[peer] + cost > self._share:
                return set()  # it waits only for itself
            unread: Counter[str] = Counter()  # a connection's replies share its link
            for hold in self._holds:
                if hold.sending_since is not None:
                    unread[hold.peer] += hold.unread
            return {
                hold.peer
                for hold in self._holds
                if hold.peer != peer
                and hold.oversized == oversized
                and hold.sending_since is not None
                and now - hold.sending_since
                > _SENDING_SECONDS + unread[hold.peer] / _SLOWEST_BYTES_PER_SECOND
            }

    def _count(self, hold: Hold, sign: int) -> None:
        self._by_peer[hold.peer] += sign * hold.cost
        if not self._by_peer[hold.peer]:
            del self._by_peer[hold.peer]
        if hold.oversized:
            self._has_oversized = sign > 0
        else:
            self._used += sign * hold.cost
