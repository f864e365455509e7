"""Hands out batches in the planned order, fetched ahead."""

import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from shardwire.prefetch.hints import hinter_for
from shardwire.prefetch.prefetcher import OnRead, Prefetcher
from shardwire.prefetch.waits import Adviser
from shardwire.transport.stats import this_thread
from shardwire.views.view import View, checked_for, finished
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.indices import Indices

DEFAULT_MAX_BYTES = 64 << 20

# Grows in a forked child. Looking at it takes far less time than asking for the process's id.
_forks: list[None] = []
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Stream:
    """An iterator of batches. It stops fetching when it is closed, exhausted or dropped.

    An error is raised in the place of its batch, and again by every later `next`, so that no
    record is ever skipped. To go on, start a new stream on the rest of the plan. Ctrl-C during
    `next` closes it. Threads may share a stream, but it stays in the process that started it.
    """

    def __init__(
        self,
        view: View,
        max_bytes: float,
        adviser: Adviser | None = None,
        on_read: OnRead | None = None,
    ) -> None:
        self._process: int = os.getpid()
        self._forks = len(_forks)
        self._view, self._adviser, self._returned = view, adviser, 0.0
        self._plain, self._steps = not view.transforms, 1  # since the adviser last heard
        self._prefetcher: Prefetcher = Prefetcher(view, checked_max_bytes(max_bytes), on_read)
        self._abandon: weakref.finalize[Any, Any] = weakref.finalize(
            self, _call_if_safe, self._prefetcher.abandon, self._process
        )

    def _start(self, plan: Iterable[Indices]) -> Self:
        try:
            self._prefetcher.start(iter(plan), hinter_for(self._view, plan))
            return self
        except BaseException:  # also Ctrl-C, after which nobody has this stream to close
            self._prefetcher.cancel()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        if self._prefetcher.ready and self._plain and self._forks == len(_forks):
            try:
                self._steps += 1
                return self._prefetcher.take()[1]  # type: ignore[index]  # it waits, so never None
            except BaseException as outcome:
                self._end(outcome)
                raise
        batch = self._take(wait=True)
        assert batch is not None
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._abandon.alive:  # it has run at exit, after which this module may be gone
            _call_if_safe(self._prefetcher.cancel, self._process)
            self._abandon.detach()

    def _take(self, wait: bool) -> list[Any] | None:
        if os.getpid() != self._process:
            raise ShardwireError(
                "A stream stays in the process that started it; call stream() again in this one.",
                reason="closed",
            )
        view, prefetcher, started = self._view, self._prefetcher, time.perf_counter()
        try:
            if view.transforms and not wait:  # a user's function may take any time
                return None
            if (taken := prefetcher.take(wait)) is None:
                return None
            indices, records = taken
            if view.transforms:
                records = finished(view, checked_for(view, indices), records)
            if self._adviser and not this_thread.waits:
                before, self._returned = self._returned, time.perf_counter()
                if before:
                    self._adviser.note(
                        max(0.0, started - before), self._returned - started, self._steps
                    )
                self._steps = 1
            return records
        except BaseException as outcome:
            self._end(outcome)
            raise

    def _end(self, outcome: BaseException) -> None:
        if isinstance(outcome, Exception):
            self._prefetcher.cancel(outcome)
        else:  # Ctrl-C can strike while a batch is in hand, so there is no going on
            self._prefetcher.abandon()
        self._abandon.detach()  # or it would keep this stream alive, through an error's traceback


def checked_max_bytes(max_bytes: float) -> int:
    if not isinstance(max_bytes, int | float | np.number) or not 1 <= float(max_bytes) < math.inf:
        raise ConfigError(f"max_bytes must be a number of bytes, 1 or more, not {max_bytes!r}.")
    return int(max_bytes)


def _call_if_safe(cancel: Callable[[], None], process: int) -> None:
    # After a fork, or late in the exit, its lock may belong to a thread that is gone.
    if os.getpid() == process and not sys.is_finalizing():
        cancel()
