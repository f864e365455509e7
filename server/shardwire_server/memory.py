"""Decides who may have memory for a reply. Numbers only: no waiting and no I/O.

Half the limit is kept for connections that hold nothing, so however greedy some clients are, any
other can always get one reply at a time.
"""

import threading
from collections import Counter
from dataclasses import dataclass

# A reply exists twice while it is sent: as ours, and as gRPC's copy.
COPIES = 2
_SHARE_OF_ONE_CONNECTION = 1 / 8
# While others wait, a client gets this long to read a reply, and more for a large one.
_SENDING_SECONDS = 3.0
_SLOWEST_BYTES_PER_SECOND = 4 << 20


@dataclass(eq=False)
class Hold:
    peer: str
    cost: int
    oversized: bool
    sending_since: float | None = None


class Ledger:
    """Safe to call from any thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._holds: set[Hold] = set()
        self._by_peer: Counter[str] = Counter()
        self._used = 0
        self._oversized = False

    def holds_any(self, peer: str) -> bool:
        return peer in self._by_peer

    def take(self, peer: str, size: int) -> Hold | None:
        """Room for a reply of `size` bytes, if there is any for this connection now."""
        cost = COPIES * size + 1
        with self._lock:
            oversized = cost > self._limit // 2
            if oversized:  # it would never find room, so it gets in alone, on top of the limit
                fits = not self._oversized
            elif peer in self._by_peer:
                fits = (
                    self._used + cost <= self._limit // 2
                    and self._by_peer[peer] + cost <= self._limit * _SHARE_OF_ONE_CONNECTION
                )
            else:
                fits = self._used + cost <= self._limit
            if not fits:
                return None
            hold = Hold(peer, cost, oversized)
            self._holds.add(hold)
            self._count(hold, 1)
            return hold

    def release(self, hold: Hold) -> None:
        with self._lock:
            self._holds.remove(hold)
            self._count(hold, -1)

    def stalled(self, now: float) -> set[str]:
        """The connections that have left a reply unread for too long."""
        with self._lock:
            return {
                hold.peer
                for hold in self._holds
                if hold.sending_since is not None
                and now - hold.sending_since
                > _SENDING_SECONDS + hold.cost / COPIES / _SLOWEST_BYTES_PER_SECOND
            }

    def _count(self, hold: Hold, sign: int) -> None:
        self._by_peer[hold.peer] += sign * hold.cost
        if not self._by_peer[hold.peer]:
            del self._by_peer[hold.peer]
        if hold.oversized:
            self._oversized = sign > 0
        else:
            self._used += sign * hold.cost
