"""Brings pieces from a store into the cache, each only once however many want it at a time.

Within a process, readers queue behind one download. Between processes that share a cache, one
claims the piece and the others look for it in the cache.
"""

import asyncio
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwire_core.errors import AuthError, UnavailableError
from shardwire_server.storage.disk_cache import DiskCache
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.client import StoreClient
from shardwire_server.storage.remote.pieces import Piece, into_requests
from shardwire_server.storage.remote.store import CONNECTIONS

_CLAIM_POLL_SECONDS = 0.01
# Another process that takes longer may be frozen.
_CLAIM_SECONDS = 5.0
# Downloads under way hold at most about this much, since large ones take several of the slots.
_MOST_BYTES = 128 << 20

Deliver = Callable[[memoryview], None]


@dataclass
class _Download:
    done: "asyncio.Future[Exception | None]"
    receivers: list[Deliver] = field(default_factory=list)


class Downloads:
    """Downloads pieces of one set of objects, on this process's loop for stores."""

    def __init__(
        self,
        store: StoreClient,
        cache: DiskCache,
        entries: Sequence[Entry],
        key: Callable[[Piece], int],
    ) -> None:
        self._store, self._cache, self._entries, self._key = store, cache, entries, key
        self._running: dict[Piece, _Download] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._taking = asyncio.Lock()

    def has(self, piece: Piece) -> bool:
        """Whether it is on its way. Safe to call from any thread."""
        return piece in self._running

    async def fetch(self, wanted: Mapping[Piece, Deliver]) -> None:
        """Passes each piece's bytes to its function, which must not keep them."""
        new = [piece for piece in wanted if piece not in self._running]
        for piece in new:
            self._running[piece] = _Download(asyncio.get_running_loop().create_future())
        joined = [(self._running[piece], deliver) for piece, deliver in wanted.items()]
        for download, deliver in joined:
            download.receivers.append(deliver)
        outage: list[Exception] = []
        for pieces in into_requests(new):
            task = asyncio.create_task(self._download(pieces, outage))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        try:
            for download, _ in joined:
                done = download.done
                if error := done.result() if done.done() else await asyncio.shield(done):
                    raise copy.copy(error)  # each reader's traceback is its own
        finally:  # downloads outlive a reader that fails, and must not write to its buffer then
            for download, deliver in joined:
                download.receivers.remove(deliver)

    async def _download(self, pieces: list[Piece], outage: list[Exception]) -> None:
        """Fetches pieces. The requests of one read share `outage`, to give up together."""
        left = {piece: self._key(piece) for piece in pieces}
        slots = 1 + sum(piece.size for piece in pieces) * CONNECTIONS // _MOST_BYTES
        async with self._taking:
            for _ in range(slots):
                await self._slots.acquire()
        try:
            if outage:
                raise outage[0]
            waited_out = time.monotonic() + _CLAIM_SECONDS
            while left:
                late = time.monotonic() > waited_out
                ours = {piece: key for piece, key in left.items() if self._cache.claim(key) or late}
                try:
                    await self._bring(ours, left)
                finally:
                    for key in ours.values():
                        self._cache.unclaim(key)
                if left:
                    await asyncio.sleep(_CLAIM_POLL_SECONDS)
        except Exception as error:
            if isinstance(error, UnavailableError | AuthError):
                outage.append(error)
            for piece in left:
                self._running.pop(piece).done.set_result(error)
        finally:
            for _ in range(slots):
                self._slots.release()

    async def _bring(self, ours: dict[Piece, int], left: dict[Piece, int]) -> None:
        def finish(piece: Piece, data: memoryview) -> None:
            download = self._running[piece]
            for deliver in download.receivers:
                deliver(data)
            del self._running[piece], left[piece]
            download.done.set_result(None)

        for piece, key in ours.items():  # it may have arrived since its reader looked
            data = np.empty(piece.size, np.uint8).data
            if self._cache.read(key, piece.size, [(0, data)]):
                finish(piece, data)
        for pieces in into_requests([piece for piece in ours if piece in left]):
            start, end = pieces[0].start, max(piece.start + piece.size for piece in pieces)
            body = await self._store.read(self._entries[pieces[0].file], start, end - start)
            cut = {piece: memoryview(body)[piece.start - start :][: piece.size] for piece in pieces}
            if self._cache.writable:
                await asyncio.to_thread(self._keep, {ours[piece]: cut[piece] for piece in pieces})
            for piece in pieces:
                finish(piece, cut[piece])

    def _keep(self, entries: Mapping[int, memoryview]) -> None:
        for key, data in entries.items():
            self._cache.write(key, data)
