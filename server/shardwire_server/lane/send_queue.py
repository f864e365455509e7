"""Queues the lane's large replies, in the order of their requests.

Hundreds at once would starve gRPC's few threads, and with them health checks. But a reply may be
waiting for its client or a store and use no CPU, so the number is not fixed: the more are under
way, the longer the next one waits for any of them to end before it starts regardless.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator

# Enough for two streams, which keep a worker busy.
_AT_ONCE = 6
# Replies up to this size skip the queue, and so never wait behind large ones.
_SMALL_BYTES = 256 << 10
# Replies start at this rate divided by the number under way. A worker sends about a sixth of it.
_BYTES_PER_SECOND = 12e9
# A reply that has taken this long is not using the CPU, and no longer counts.
_STALLED_SECONDS = 1.0


def pause(size: int, starts: Collection[float], now: float) -> float:
    """Returns how much longer a reply waits, given the starts of those that are under way."""
    counted = [start for start in starts if now - start < _STALLED_SECONDS]
    if len(counted) < _AT_ONCE:
        return 0.0
    return max(0.0, max(counted) + len(counted) * size / _BYTES_PER_SECOND - now)


class SendQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[threading.Condition] = deque()
        self._starts: dict[threading.Condition, float] = {}

    @contextlib.contextmanager
    def slot(self, size: int) -> Iterator[None]:
        """Waits until a reply of about that size may start, and counts it until the block ends."""
        if size <= _SMALL_BYTES:
            yield
            return
        with (place := threading.Condition(self._lock)):
            self._queue.append(place)
            while self._queue[0] is not place:
                place.wait()
            while seconds := pause(size, self._starts.values(), time.monotonic()):
                place.wait(seconds)
            self._starts[self._queue.popleft()] = time.monotonic()
            self._wake_next()
        try:
            yield
        finally:
            with place:
                del self._starts[place]
                self._wake_next()

    def _wake_next(self) -> None:
        if self._queue:
            self._queue[0].notify()
