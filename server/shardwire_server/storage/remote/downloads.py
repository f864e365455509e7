"""Brings pieces from a store into the cache, each only once however many want it at a time.

Within a process, readers queue behind one download. Between processes that share a cache, one
claims the piece and the others look for it in the cache.

Hinted pieces wait in a queue. They start with their queued neighbours, only while no read waits for
a connection, and never take all the connections.
One that a read needs leaves the queue and starts as that read's own.
The other workers of a server see the queue too, so that their reads fetch the same pieces.
"""

import asyncio
import contextlib
import copy
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwire_core.errors import AuthError, UnavailableError
from shardwire_server.storage.disk_cache import CLAIM_POLL_SECONDS
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.cached import CachedPieces
from shardwire_server.storage.remote.client import StoreClient
from shardwire_server.storage.remote.pieces import (
    BLOCK_BYTES,
    Piece,
    into_requests,
    with_neighbours,
)
from shardwire_server.storage.remote.store import CONNECTIONS
from shardwire_server.storage.remote.whole import RangeReader

# Another process that takes longer may be frozen.
_CLAIM_SECONDS = 5.0
# Downloads under way hold at most about this much, since large ones take several of the slots.
_MOST_BYTES = 64 << 20
# Small pieces give their slots back before they are written, up to this share of that.
_UNWRITTEN_SHARE = 1 / 4
_HINTED_SLOTS = CONNECTIONS * 3 // 4
# Beyond this many pieces, or this share of the cache, a hint would evict what it has just brought.
MOST_QUEUED, _QUEUED_SHARE = 1 << 16, 0.9
# The kernel searches a file's locks one by one.
_MOST_NOTICES = 1 << 13
# This many bytes of hints after such a calm are a stream's start. They would delay its first read,
# and so wait this long for that to go ahead.
_OPENING_BYTES, _CALM_SECONDS, _HELD_SECONDS = 8 << 20, 5.0, 0.15
# Small pieces wait up to this long for others, since a turn at the cache costs more than an entry.
_GATHERING_SECONDS = 0.008

Deliver = Callable[[memoryview], None]


@dataclass
class _Download:
    done: "asyncio.Future[Exception | None]"
    receivers: list[Deliver] = field(default_factory=list)


class Downloads:
    """Downloads pieces of one set of objects, on this process's loop for stores."""

    def __init__(self, store: StoreClient, cached: CachedPieces, entries: Sequence[Entry]) -> None:
        self._cached, self._cache = cached, cached.cache
        self._ranges = RangeReader(store, cached, entries)
        self._running: dict[Piece, _Download] = {}
        self._queued: OrderedDict[Piece, None] = OrderedDict()
        self._queued_bytes = 0
        # The pieces that are queued or running, but for exact ones, by their file and block.
        self._coming: dict[tuple[int, int], tuple[Piece, ...]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots, self._taking = asyncio.Semaphore(CONNECTIONS), asyncio.Lock()
        self._waiting = self._hinted_slots = 0
        self._held: asyncio.TimerHandle | None = None
        self._last_hint = -math.inf
        self._unwritten: dict[Piece, memoryview] = {}
        self._unwritten_bytes = 0
        self._next_write: asyncio.Task[None] | None = None
        self._writing, self._all_arrived = asyncio.Lock(), asyncio.Event()

    def coming(self, block: Piece) -> tuple[Piece, ...]:
        """Returns the block's pieces that are queued or running. Safe to call from any thread."""
        return self._coming.get(_block_of(block), ())

    def coming_elsewhere(self, block: Piece, start: int, size: int) -> Piece | None:
        """Returns the piece around a range that another worker has queued. Safe from any thread."""
        notices = self._cache.notices
        if notices and (found := notices.around(self._notice(block)[0], start - block.start)):
            piece = Piece(block.file, block.start + found[0], found[1])
            if piece.holds(start, size) and block.holds(piece.start, piece.size):
                return piece
        return None

    def has_started(self, piece: Piece) -> bool:
        """Safe to call from any thread."""
        return piece in self._running

    async def queue(self, pieces: Iterable[Piece]) -> None:
        """Takes hinted pieces, as far as there is room. Nobody hears of their failures."""
        room = _QUEUED_SHARE * self._cache.capacity
        for piece in pieces:
            if len(self._queued) >= MOST_QUEUED or self._queued_bytes + piece.size > room:
                break
            if not any(other.holds(piece.start, piece.size) for other in self.coming(piece)):
                self._queued[piece] = None
                self._queued_bytes += piece.size
                self._announce(piece)
        if self._queued_bytes >= _OPENING_BYTES:
            calm, self._last_hint = time.monotonic() - self._last_hint, time.monotonic()
            if calm > _CALM_SECONDS and not self._running:
                self._held = asyncio.get_running_loop().call_later(_HELD_SECONDS, self._let_go)
        self._start_hinted()

    async def wait(self, pieces: Iterable[Piece]) -> None:
        """Waits for those of the pieces that are still queued or running."""
        left = (piece for piece in pieces if piece in self._running or piece in self._queued)
        await self.fetch(dict.fromkeys(left, lambda _: None))

    async def fetch(self, wanted: Mapping[Piece, Deliver]) -> None:
        """Passes each piece's bytes to its function, which must not keep them."""
        outage: list[Exception] = []
        for pieces in into_requests([piece for piece in wanted if piece not in self._running]):
            self._start(pieces, outage, hinted=False)
        self._let_go()
        joined = [(self._running[piece], deliver) for piece, deliver in wanted.items()]
        for download, deliver in joined:
            download.receivers.append(deliver)
        try:
            for download, _ in joined:
                done = download.done
                if error := done.result() if done.done() else await asyncio.shield(done):
                    raise copy.copy(error)  # each reader's traceback is its own
        finally:  # downloads outlive a reader that fails, and must not write to its buffer then
            for download, deliver in joined:
                download.receivers.remove(deliver)

    def _let_go(self) -> None:
        if self._held:
            self._held.cancel()
            self._held = None
            self._start_hinted()

    def _start_hinted(self) -> None:
        if not self._cache.writable:
            self.forget_hints()
        while self._queued and self._hinted_slots < _HINTED_SLOTS:
            if self._waiting or self._held:
                return
            self._start(with_neighbours(next(iter(self._queued)), self._queued_at), [], hinted=True)

    def _queued_at(self, file: int, at: int) -> Piece | None:
        for piece in self._coming.get((file, at // BLOCK_BYTES), ()):
            if piece.holds(at, 1) and piece in self._queued:
                return piece
        return None

    def forget_hints(self) -> None:
        for piece in self._queued:
            self._withdraw(piece)
        self._queued.clear()
        self._queued_bytes = 0

    def _start(self, pieces: list[Piece], outage: list[Exception], hinted: bool) -> None:
        loop = asyncio.get_running_loop()
        for piece in pieces:
            self._running[piece] = _Download(loop.create_future())
            if piece in self._queued:
                del self._queued[piece]
                self._queued_bytes -= piece.size
            elif not piece.exact:
                self._announce(piece)
        size = sum(piece.size for piece in pieces)
        slots = min(math.ceil(size * CONNECTIONS / _MOST_BYTES), CONNECTIONS)
        self._waiting += not hinted
        self._hinted_slots += hinted * slots
        task = loop.create_task(self._download(pieces, slots, outage, hinted))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _announce(self, piece: Piece) -> None:
        self._coming[_block_of(piece)] = (*self.coming(piece), piece)
        if (notices := self._cache.notices) and len(self._coming) <= _MOST_NOTICES:
            notices.post(*self._notice(piece))

    def _notice(self, piece: Piece) -> tuple[int, int, int]:
        block = Piece(piece.file, piece.start & -BLOCK_BYTES, BLOCK_BYTES)
        return self._cached.key(block), piece.start - block.start, piece.size

    def _withdraw(self, piece: Piece) -> None:
        if notices := self._cache.notices:
            notices.withdraw(*self._notice(piece))
        if others := tuple(other for other in self.coming(piece) if other != piece):
            self._coming[_block_of(piece)] = others
        else:
            self._coming.pop(_block_of(piece), None)

    def _finish(self, piece: Piece, error: Exception | None = None) -> None:
        self._running.pop(piece).done.set_result(error)
        if not piece.exact:
            self._withdraw(piece)

    async def _download(
        self, pieces: list[Piece], slots: int, outage: list[Exception], hinted: bool
    ) -> None:
        """Fetches pieces. The requests of one read share `outage`, to give up together."""
        left = {piece: self._cached.key(piece) for piece in pieces}
        async with self._taking:
            for _ in range(slots):
                await self._slots.acquire()
        hurried = not all(piece.kept for piece in pieces)  # then hints wait until it has arrived
        self._waiting -= not (hinted or hurried)

        def make_way() -> None:
            nonlocal slots, hurried
            for _ in range(slots):
                self._slots.release()
            self._hinted_slots -= hinted * slots
            self._waiting -= hurried
            slots, hurried = 0, False
            self._start_hinted()

        try:
            if outage:
                raise outage[0]
            waited_out = time.monotonic() + _CLAIM_SECONDS
            while left:
                late = time.monotonic() > waited_out
                ours = {
                    piece: key
                    for piece, key in left.items()
                    if not piece.kept or self._cache.claim(key) or late
                }
                try:
                    await self._bring(list(ours), left, make_way)
                finally:
                    for key in (key for piece, key in ours.items() if piece.kept):
                        self._cache.unclaim(key)
                if left:
                    await asyncio.sleep(CLAIM_POLL_SECONDS)
        except Exception as error:
            if isinstance(error, UnavailableError | AuthError):
                outage.append(error)
                self.forget_hints()
            for piece in left:
                self._finish(piece, error)
        finally:
            make_way()

    async def _bring(
        self, ours: list[Piece], left: dict[Piece, int], make_way: Callable[[], None]
    ) -> None:
        def deliver(piece: Piece, data: memoryview) -> None:
            for receiver in self._running[piece].receivers:
                receiver(data)
            del left[piece]
            self._finish(piece)

        for piece in ours:  # it may have arrived since its reader looked
            data = np.empty(piece.size, np.uint8).data
            if piece.kept and self._cached.read_piece(piece, data):
                deliver(piece, data)
        for pieces in into_requests([piece for piece in ours if piece in left]):
            start, end = pieces[0].start, max(piece.start + piece.size for piece in pieces)
            body = await self._ranges.read(pieces[0].file, start, end - start)
            cut = {piece: body[piece.start - start :][: piece.size] for piece in pieces}
            if self._cache.writable and (kept := {each: cut[each] for each in cut if each.kept}):
                self._unwritten_bytes += len(body)
                room = self._unwritten_bytes <= _UNWRITTEN_SHARE * _MOST_BYTES
                if room and len(pieces) == len(left) and _are_small(kept):
                    make_way()  # or the store idles meanwhile
                await self._keep(kept)
            for piece in pieces:
                deliver(piece, cut[piece])

    async def _keep(self, pieces: dict[Piece, memoryview]) -> None:
        """Writes pieces to the cache, together with those that arrive at about the same time."""
        self._unwritten |= pieces
        if len(self._unwritten) >= len(self._running):
            self._all_arrived.set()
        self._next_write = self._next_write or asyncio.create_task(self._write())
        await self._next_write

    async def _write(self) -> None:
        async with self._writing:
            if _are_small(self._unwritten) and len(self._unwritten) < len(self._running):
                self._all_arrived.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_GATHERING_SECONDS):
                        await self._all_arrived.wait()
            pieces, self._unwritten, self._next_write = self._unwritten, {}, None
            self._unwritten_bytes = 0
            if _are_small(pieces):  # a thread would wait for the GIL after each of its calls
                self._cached.keep(pieces)
            else:
                await asyncio.to_thread(self._cached.keep, pieces)


def _are_small(pieces: Collection[Piece]) -> bool:
    return 2 * sum(piece.size for piece in pieces) < len(pieces) * BLOCK_BYTES


def _block_of(piece: Piece) -> tuple[int, int]:
    return piece.file, piece.start // BLOCK_BYTES
