"""Spaces out the attempts of a call that keeps failing."""

import random

_FIRST_PAUSE_SECONDS = 0.02
# With gRPC's own backoff of 1 s, a server that returns is used again within 2 s.
_LONGEST_PAUSE_SECONDS = 0.4
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone, and differs after forks


class Backoff:
    """Gives pauses that double, with jitter, so that a thousand workers do not return in step."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pause = _FIRST_PAUSE_SECONDS

    def next(self) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return _jitter.uniform(pause / 2, pause)
