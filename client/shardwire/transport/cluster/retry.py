"""Decides how long to wait between attempts, and when to give up."""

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
# A wait is logged once it has outlasted a server's restart, and then now and again.
_QUIET_SECONDS, _LOG_EVERY_SECONDS = 5.0, 30.0

_log = logging.getLogger("shardwire")
_next_logs: dict[str, float] = {}  # by dataset, since many fetches wait for the same thing


def checked_seconds(name: str, seconds: object) -> float:
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ConfigError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}.")
    return float(seconds)


class RetryTimer:
    """The retries of one call, which end after `timeout` seconds without progress."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.since = self._started = time.monotonic()
        self._first_letdown: float | None = None

    def progressed(self) -> None:
        self.since = time.monotonic()

    def let_down(self) -> None:
        """A server that said "still loading" has given up. If it keeps doing so, as when its store
        is down, its loading was no progress."""
        self.since = self._first_letdown = self._first_letdown or self.since

    def log_wait(self, dataset: str, cause: Callable[[], str]) -> None:
        """Says why the call is waiting, if it has waited long and that was not said lately."""
        now = time.monotonic()
        waited = now - self._started
        if waited >= _QUIET_SECONDS and now >= _next_logs.get(dataset, now):
            _next_logs[dataset] = now + _LOG_EVERY_SECONDS
            _log.warning("Waiting for records of %r for %.0f s: %s.", dataset, waited, cause())

    @property
    def left(self) -> float:
        return self.timeout - (time.monotonic() - self.since)

    @property
    def deadline(self) -> float:
        """Seconds for the next attempt. It grows, so that a huge record on a slow link arrives."""
        spent = time.monotonic() - self.since
        return max(_SHORTEST_DEADLINE_SECONDS, min(_FIRST_DEADLINE_SECONDS + spent, self.left))
