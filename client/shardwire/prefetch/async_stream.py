"""Hands out a stream's batches under asyncio."""

import asyncio
import weakref
from concurrent.futures import Future
from typing import Any, Self

from shardwire.prefetch.stream import Stream
from shardwire_core.threads import in_thread


class AsyncStream:
    """A Stream for asyncio. A wait that is cancelled loses no batch."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = asyncio.Lock()
        self._waiting: Future[list[Any] | None] | None = None
        weakref.finalize(self, stream._abandon)  # a thread that waits would keep it alive

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Any]:
        await asyncio.sleep(0)  # or a stream that is never late would starve the other tasks
        async with self._lock:
            batch = await self._next()
        if batch is None:
            raise StopAsyncIteration
        return batch

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._stream.close()

    async def _next(self) -> list[Any] | None:
        stream = self._stream
        if self._waiting is None:
            try:
                if (batch := stream._take(wait=False)) is not None:
                    return batch
            except StopIteration:
                return None
            self._waiting = in_thread(lambda: next(stream, None))
        arrival = asyncio.wrap_future(self._waiting)
        arrival.add_done_callback(lambda done: done.exception())  # or asyncio logs it as unseen
        await asyncio.wait([arrival])  # which, if it is cancelled, leaves the thread to go on
        self._waiting = None
        return arrival.result()
