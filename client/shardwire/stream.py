"""Batches in the planned order, fetched ahead. The plain and the asyncio form share one engine."""

import asyncio
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from shardwire.prefetch import Prefetcher
from shardwire.threads import in_thread
from shardwire.view import View
from shardwire_protos.arrays import Ints
from shardwire_protos.errors import ConfigError, ShardwireError
from shardwire_protos.indices import Indices, checked_indices

DEFAULT_MAX_BYTES = 64 << 20


class Stream:
    """An iterator of batches. It stops fetching when it is closed, exhausted or dropped.

    An error is raised in the place of its batch, and again by every later `next`, so that no
    record is ever skipped.
    """

    def __init__(self, view: View, plan: Iterable[Indices], max_bytes: float) -> None:
        if (
            not isinstance(max_bytes, int | float | np.number)
            or not 1 <= float(max_bytes) < math.inf
        ):
            raise ConfigError(f"max_bytes must be a number of bytes, 1 or more, not {max_bytes!r}.")
        self._process: int = os.getpid()
        self._view = view
        self._taken: tuple[Ints, list[Any]] | None = None  # until its maps have run
        self._outcome: BaseException | None = None
        self._prefetcher: Prefetcher = Prefetcher(view, iter(plan), int(max_bytes))
        self._cancel: Callable[[], None] = weakref.finalize(
            self, _cancel, self._prefetcher, self._process
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        batch = self._take(wait=True)
        assert batch is not None
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cancel()

    def _take(self, wait: bool) -> list[Any] | None:
        if os.getpid() != self._process:
            raise ShardwireError(
                "A stream stays in the process that started it; call stream() again in this one."
            )
        if self._outcome is not None:
            raise self._outcome
        view = self._view
        try:
            if not view.transforms:
                taken = self._prefetcher.take(wait)
                return None if taken is None else taken[1]
            if not wait:  # a user's function may take any time
                return None
            taken = self._taken = self._taken or self._prefetcher.take()
            assert taken is not None
            batch = view.finish(checked_indices(taken[0], view.length, view.name), taken[1])
            self._taken = None
            return batch
        except Exception as outcome:  # not KeyboardInterrupt, after which the stream can go on
            self._outcome = outcome
            self.close()
            raise


class AsyncStream:
    """A Stream for asyncio. A wait that is cancelled loses no batch."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._waiting: Future[list[Any] | None] | None = None
        weakref.finalize(self, stream.close)  # a thread that waits would keep it alive

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:
        stream = self._stream
        await asyncio.sleep(0)  # or a stream that is never late would starve the other tasks
        if self._waiting is None:
            try:
                batch = stream._take(wait=False)
            except StopIteration:
                raise StopAsyncIteration from None
            if batch is not None:
                return batch
            self._waiting = in_thread(lambda: next(stream, None))
        waiting = self._waiting
        await asyncio.shield(asyncio.wrap_future(waiting))
        self._waiting = None
        if (batch := waiting.result()) is None:
            raise StopAsyncIteration
        return batch

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._stream.close()


def _cancel(prefetcher: Prefetcher, process: int) -> None:
    # After a fork, or late in the exit, its lock may belong to a thread that is gone.
    if os.getpid() == process and not sys.is_finalizing():
        prefetcher.cancel()
