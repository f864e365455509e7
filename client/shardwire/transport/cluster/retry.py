"""Decides how long a fetch keeps trying, and what it does when no replica can be asked. No I/O."""

import enum
import logging
import numbers
import time
from collections.abc import Callable

from shardwire_core.errors import ConfigError

# Long enough for a server to be restarted or moved.
DEFAULT_TIMEOUT_SECONDS = 600
# A server answers within about a second, so this is mostly time for a large reply to travel.
_FIRST_DEADLINE_SECONDS = 30.0
_SHORTEST_DEADLINE_SECONDS = 2.0
# However short the timeout, it may be overrun by this much so that every replica gets a try.
_OVERTIME_SECONDS = 2.0
# A wait is logged once it has outlasted a server's restart, and then now and again.
_QUIET_SECONDS, _LOG_EVERY_SECONDS = 5.0, 30.0

_log = logging.getLogger("shardwire")
_next_logs: dict[str, float] = {}  # by dataset, since many fetches wait for the same thing


def checked_seconds(name: str, seconds: object) -> float:
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ConfigError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}.")
    return float(seconds)


class RetryTimer:
    """Times the retries of one call, which end after `timeout` seconds without progress."""

    def __init__(self, timeout: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout, self._clock = timeout, clock
        self.since = self._started = clock()
        self._first_failed_load: float | None = None

    def progressed(self) -> None:
        self.since = self._clock()

    def load_failed(self) -> None:
        """Takes back the progress made since the first time that a server failed to load.

        A server whose store is down says "still loading" and then fails, again and again.
        """
        self.since = self._first_failed_load = self._first_failed_load or self.since

    @property
    def left(self) -> float:
        return self._timeout - (self._clock() - self.since)

    def expired(self, all_tried: bool = False) -> bool:
        return self.left <= (0 if all_tried else -_OVERTIME_SECONDS)

    @property
    def deadline(self) -> float:
        """Seconds for the next attempt. It grows, so that a huge record on a slow link arrives."""
        spent = self._clock() - self.since
        longest = min(_FIRST_DEADLINE_SECONDS + spent, self._timeout - spent)
        return max(_SHORTEST_DEADLINE_SECONDS, longest)

    def log_wait(self, dataset: str, cause: Callable[[], str]) -> None:
        """Logs why the call is waiting, if it has waited long and that was not logged lately."""
        now = self._clock()
        waited = now - self._started
        if waited >= _QUIET_SECONDS and now >= _next_logs.get(dataset, now):
            _next_logs[dataset] = now + _LOG_EVERY_SECONDS
            _log.warning("Waiting for records of %r for %.0f s: %s.", dataset, waited, cause())


class Step(enum.Enum):
    HALVE = enum.auto()
    WAIT = enum.auto()
    RAISE_REFUSAL = enum.auto()
    TIME_OUT = enum.auto()


def next_step(records: int, refused: bool, expired: bool, may_return: bool) -> Step:
    """Chooses what a fetch does when no replica is left to ask for some of its records.

    `refused` means that a replica answered with an error, and `may_return` that another one with
    the records is expected back.
    """
    if not refused:
        return Step.TIME_OUT if expired else Step.WAIT
    if records > 1:  # one record may be bad here and another there; the leading half is an answer
        return Step.HALVE
    return Step.WAIT if may_return and not expired else Step.RAISE_REFUSAL
