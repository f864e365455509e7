"""Decides which replica to ask, and when to ask a second one. Numbers only: no I/O and no clock."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardwire_core.arrays import Ints, Mask

# A message costs about as much as this many bytes in it.
_MESSAGE_COST_BYTES = 1 << 20
_NEW_SAMPLE_SHARE = 0.3
# An answer is slow if it takes this many times as long as the fastest replica's.
_SLOW_FACTOR = 3
# A slow replica that is no longer asked is forgiven, to be tried again. A cold start or a hiccup
# fades with the shorter half-life, which grows by this many seconds for each that it stays slow.
_HALF_LIFE_SECONDS, _HALF_LIFE_GROWTH = (1.0, 20.0), 4

# A fetch is late after this many times its usual time, within these bounds.
_LATE_FACTOR = 4
_LATE_SECONDS = (0.3, 1.5)
# Second attempts add at most this share to the fetches, and this many a second, after a burst.
_HEDGES_PER_FETCH, _HEDGES_PER_SECOND, _HEDGE_BURST = 0.05, 1.0, 16.0


@dataclass
class Pace:
    """How fast a replica has answered lately."""

    seconds_per_byte: float | None = None
    measured_at: float = 0.0
    slow_since: float | None = None  # when the first of an unbroken run of slow answers came
    running: int = 0
    overdue: int = 0

    def record(self, seconds: float, size: int, now: float, others: Iterable["Pace"] = ()) -> None:
        # Calls share a replica, and one that is fast must not look slow for being asked the most.
        sample = max(seconds, 1e-6) / (size + _MESSAGE_COST_BYTES) / max(1, self.running)
        # A geometric mean, so that one hiccup does not outweigh a hundred good answers.
        earlier = self.seconds_per_byte or sample
        share = 1 - (1 - _NEW_SAMPLE_SHARE) * self.weight(now)
        self.seconds_per_byte = earlier * (sample / earlier) ** share
        self.measured_at = now
        if sample <= _SLOW_FACTOR * _fastest(others):
            self.slow_since = None
        elif self.slow_since is None:
            self.slow_since = now

    def weight(self, now: float) -> float:
        """Returns how much the measurement still counts, from 1 down to 0."""
        slow_for = 0.0 if self.slow_since is None else self.measured_at - self.slow_since
        shortest, longest = _HALF_LIFE_SECONDS
        half_life = min(shortest + _HALF_LIFE_GROWTH * slow_for, longest)
        return math.pow(0.5, (now - self.measured_at) / half_life)


def _fastest(paces: Iterable[Pace]) -> float:
    return min((pace.seconds_per_byte for pace in paces if pace.seconds_per_byte), default=1.0)


def preference(paces: Sequence[Pace], now: float, rng: random.Random) -> list[int]:
    """Ranks replicas at random, so that one that is k times slower comes first 1/k³ as often.

    That is far less than it could carry, because a stream waits for its slowest fetch.
    """
    fastest = _fastest(paces)

    def rank(pace: Pace) -> tuple[bool, float]:
        slowness = ((pace.seconds_per_byte or fastest) / fastest) ** pace.weight(now)
        return pace.overdue > 0, rng.expovariate(1.0) * (slowness * (1 + pace.running)) ** 3

    return sorted(range(len(paces)), key=lambda at: rank(paces[at]))


def assign(shards: Ints, holdings: Sequence[Mask]) -> Ints:
    """Gives each shard to the first of `holdings` that has it, for few messages, or else to -1."""
    owners = np.full(len(shards), -1)
    left = np.arange(len(shards))
    for number, held in enumerate(holdings):
        has = held[shards[left]]
        owners[left[has]] = number
        if not len(left := left[~has]):
            break
    return owners


def late_after(paces: Sequence[Pace], size: int) -> float:
    """Returns the seconds after which a fetch of about `size` bytes is worth hedging."""
    running = max(pace.running for pace in paces)
    expected = _fastest(paces) * (size + _MESSAGE_COST_BYTES) * (1 + running)
    return min(max(_LATE_FACTOR * expected, _LATE_SECONDS[0]), _LATE_SECONDS[1])


class HedgeBudget:
    """Keeps second attempts from doubling the load on a cluster that is slow because it is busy."""

    def __init__(self, now: float) -> None:
        self._tokens, self._at = _HEDGE_BURST, now

    def earn(self) -> None:
        self._tokens = min(self._tokens + _HEDGES_PER_FETCH, _HEDGE_BURST)

    def spend(self, now: float) -> bool:
        self._tokens = min(self._tokens + (now - self._at) * _HEDGES_PER_SECOND, _HEDGE_BURST)
        self._at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
