"""Decodes each group of pages once: when a read needs it, or earlier, after a hint.

Hinted groups wait in a queue for threads of their own, so a read waits only for the group that it
needs. Processes that share pages claim a group in the disk cache, and leave its pages there.
"""

import atexit
import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from shardwire_core import counters
from shardwire_core.errors import CorruptDataError
from shardwire_core.per_process import PerProcess
from shardwire_core.stopwatch import Stopwatch, add_store_wait
from shardwire_server.formats.tables.page_cache import PageCache

# Decoding holds a page and its makings outside the cache, so only this many are at it at once:
# for the reads of a dataset, and for all the hints of a process.
_DECODERS, _HINTED_DECODERS = 4, 2
MOST_QUEUED = 1 << 13
_EXIT_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Pages of a shard that can only be decoded together."""

    shard: int
    pages: range


class Decoder:
    """Belongs to one process. Page p of shard s is cached under `keys[s] ^ p`."""

    def __init__(
        self,
        cache: PageCache,
        shared: bool,
        keys: list[int],
        decode: Callable[[Group], Iterable[pa.RecordBatch]],
    ) -> None:
        self._cache, self._shared, self._keys, self._decode = cache, shared, keys, decode
        self._faults: dict[Group, str] = {}  # so that damage is decoded only once
        self._busy: set[Group] = set()
        self._changed = threading.Condition()
        self._decoders = threading.Semaphore(_DECODERS)
        self._store_share = 0.0  # of the time that the latest group took

    def cached(self, shard: int, page: int) -> pa.RecordBatch | None:
        return self._cache.get(self._keys[shard] ^ page)

    def decoded(self, group: Group, page: int) -> pa.RecordBatch:
        """Returns a page that was not cached a moment ago."""
        _background.get(_Background).cancel(self, group)
        started = time.monotonic()
        with self._turn(group):
            found = self.cached(group.shard, page)  # if another was at it
            with self._decoders if found is None else contextlib.nullcontext():
                add_store_wait(self._store_share * (time.monotonic() - started))
                return self._fill(group, page) if found is None else found

    def lacks(self, group: Group) -> bool:
        """Tells whether a group is neither cached nor on its way. Counts as a use of its pages."""
        if group in self._busy or _background.get(_Background).holds(self, group):
            return False
        return not self._has(group)

    def queue(self, groups: Iterable[Group]) -> None:
        _background.get(_Background).add(self, groups)

    def prepare(self, group: Group) -> None:
        if group not in self._busy:
            with self._turn(group):
                if not self._has(group):
                    self._fill(group, group.pages.start)

    def _has(self, group: Group) -> bool:
        return all(self._cache.has(self._keys[group.shard] ^ page) for page in group.pages)

    def _fill(self, group: Group, page: int) -> pa.RecordBatch:
        if fault := self._faults.get(group):
            raise CorruptDataError(fault)
        found, stopwatch = None, Stopwatch()
        try:
            with stopwatch:
                for number, batch in zip(group.pages, self._decode(group), strict=True):
                    counters.add(("decoded_bytes",), batch.nbytes)
                    self._cache.put(self._keys[group.shard] ^ number, batch, self._shared)
                    found = batch if number == page else found
        except CorruptDataError as error:
            self._faults[group] = str(error)
            raise
        timing = stopwatch.stop()
        self._store_share = timing.store / (timing.server + timing.store or 1)
        # Decoding takes several times a page's size, which Arrow's allocator would keep for long.
        pa.default_memory_pool().release_unused()
        return found

    @contextlib.contextmanager
    def _turn(self, group: Group) -> Iterator[None]:
        """Waits for any other thread or process that is decoding the group."""
        with self._changed:
            self._changed.wait_for(lambda: group not in self._busy)
            self._busy.add(group)
        try:
            first = self._keys[group.shard] ^ group.pages.start
            with self._cache.claimed(first) if self._shared else contextlib.nullcontext():
                yield
        finally:
            with self._changed:
                self._busy.remove(group)
                self._changed.notify_all()


class _Background:
    """The hinted groups of all the tables of a process, and the threads that decode them."""

    def __init__(self) -> None:
        self._queued: OrderedDict[tuple[Decoder, Group], None] = OrderedDict()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        atexit.register(self._stop)

    def holds(self, decoder: Decoder, group: Group) -> bool:
        return (decoder, group) in self._queued

    def add(self, decoder: Decoder, groups: Iterable[Group]) -> None:
        with self._lock:
            for group in groups:
                if len(self._queued) < MOST_QUEUED:
                    self._queued[decoder, group] = None
            while len(self._threads) < min(_HINTED_DECODERS, len(self._queued)):
                thread = threading.Thread(None, self._work, "shardwire-decode", daemon=True)
                thread.start()
                self._threads.add(thread)

    def cancel(self, decoder: Decoder, group: Group) -> None:
        with self._lock:
            self._queued.pop((decoder, group), None)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queued:
                    self._threads.remove(threading.current_thread())
                    return
                (decoder, group), _ = self._queued.popitem(last=False)
            try:
                decoder.prepare(group)
            except Exception as error:  # the read that needs it will report it
                _log.debug("A hinted row group was not decoded: %r", error)

    def _stop(self) -> None:
        """Lets the threads finish, since one that is cut off inside pyarrow aborts the process."""
        if _background.peek() is self:
            with self._lock:
                self._queued.clear()
                threads = list(self._threads)
            deadline = time.monotonic() + _EXIT_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))


_background: PerProcess[_Background] = PerProcess()
