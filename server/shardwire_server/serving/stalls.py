"""Measures the share of the time in which this process cannot run, as under a CPU limit.

A request that lies unread in a socket, or a reply that is half sent, is beyond any stopwatch. So
a thread takes short naps while there are fetches, and notes by how much it oversleeps.
"""

import math
import threading
import time

_NAP_SECONDS = 0.01
# Any machine may wake a thread this late.
_PUNCTUAL_SECONDS = 0.002
# A stall's weight falls by a factor of e in this time.
_MEMORY_SECONDS = 0.5
# The thread ends this long after the last fetch, so that an idle server sleeps.
_IDLE_SECONDS = 10.0


class _Stalls:
    def __init__(self) -> None:
        self._watching = threading.Lock()
        self._asked = 0.0
        self._latest = math.inf, 0.0  # when the nap should end, and the share before it

    def share(self) -> float:
        self._asked = now = time.monotonic()
        if self._watching.acquire(blocking=False):
            try:
                threading.Thread(target=self._watch, name="shardwire-stalls", daemon=True).start()
            except RuntimeError:  # no thread is to be had, and a fetch matters more than its timing
                self._watching.release()
        return self._share_at(now)

    def _share_at(self, now: float) -> float:
        due, share = self._latest
        late = now - due
        if late <= _PUNCTUAL_SECONDS:
            return share
        return 1 - (1 - share) * math.exp(-late / _MEMORY_SECONDS)

    def _watch(self) -> None:
        while (now := time.monotonic()) < self._asked + _IDLE_SECONDS:
            share = self._share_at(now) * math.exp(-_NAP_SECONDS / _MEMORY_SECONDS)
            self._latest = now + _NAP_SECONDS, share
            time.sleep(_NAP_SECONDS)
        self._latest = math.inf, 0.0
        self._watching.release()


stalled_share = _Stalls().share
