"""Keeps decoded pages, so that a shuffle decodes each of them once and not for every row.

A page goes to the disk cache as plain Arrow and is mapped from there, so picking a row from it
costs only that row. A shared page goes at once, and any other when memory is full.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable

import pyarrow as pa

from shardwire_core.tables.streams import serialized
from shardwire_server.storage.disk_cache import DiskCache, key_for

# Each takes one of the process's mappings, of which it has about 65,000.
MOST_MAPPED_PAGES = 8192
# Another process that takes longer to decode a row group may be frozen.
_CLAIM_SECONDS = 20.0


class PageCache:
    """Holds pages under keys of the disk cache. It is safe to call from any thread."""

    def __init__(self, memory: int, disk: Callable[[], DiskCache]) -> None:
        self._memory, self.disk = memory, disk
        self._lock = threading.Lock()
        self._held: OrderedDict[int, tuple[pa.RecordBatch, int]] = OrderedDict()
        self._mapped: OrderedDict[int, tuple[pa.RecordBatch, Callable[[], bool]]] = OrderedDict()
        self._spilling: dict[int, pa.RecordBatch] = {}  # or a reader would find them nowhere
        self.held_bytes = 0

    def get(self, key: int) -> pa.RecordBatch | None:
        with self._lock:
            if held := self._held.get(key):
                self._held.move_to_end(key)
                return held[0]
            if key in self._spilling:
                return self._spilling[key]
            mapped = self._mapped.get(key)
        if not (mapped and mapped[1]()):
            with self._lock:
                self._mapped.pop(key, None)
            if not (entry := self.disk().locate(key)):
                return None
            path, size, intact = entry
            try:
                with pa.memory_map(path) as file:  # the buffer outlives it, with no descriptor
                    data = file.read_buffer().slice(0, size)
            except OSError:  # just evicted
                return None
            mapped = pa.ipc.open_stream(data).read_next_batch(), intact
        with self._lock:
            self._mapped[key] = mapped
            self._mapped.move_to_end(key)
            if len(self._mapped) > MOST_MAPPED_PAGES:
                self._mapped.popitem(last=False)
        return mapped[0]

    def has(self, key: int) -> bool:
        """Tells whether a page seems to be cached, and counts that as a use."""
        with self._lock:
            if key in self._held:
                self._held.move_to_end(key)
            if key in self._held or key in self._spilling:
                return True
        return self.disk().has(key)

    def claimed(self, key: int) -> contextlib.AbstractContextManager[None]:
        """Holds off other processes while a shared page is decoded."""
        # A claim goes by a key's high bits, which all the pages of a file have in common.
        return self.disk().claimed(key_for(key), _CLAIM_SECONDS)

    def put(self, key: int, page: pa.RecordBatch, shared: bool = False) -> None:
        if shared and (disk := self.disk()).writable:
            disk.write(key, memoryview(serialized(page)))
            if disk.has(key):
                return
        size, spilled = page.get_total_buffer_size(), {}
        with self._lock:
            if key not in self._held:
                self._held[key] = page, size
                self.held_bytes += size
            while self.held_bytes > self._memory:
                old_key, (old_page, old_size) = self._held.popitem(last=size > self._memory)
                spilled[old_key] = self._spilling[old_key] = old_page
                self.held_bytes -= old_size
        for old_key, old_page in spilled.items():
            if self.disk().writable:
                self.disk().write(old_key, memoryview(serialized(old_page)))
            with self._lock:
                self._spilling.pop(old_key, None)
