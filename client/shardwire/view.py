"""The seam between a Source and the datasets that it reads.

A view reads as many of the records asked for as fit a byte budget, in one blocking call. Prefetch,
merging and the asyncio forms are all built on that call.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shardwire.decoding import Decoder, decoder_for
from shardwire.per_process import PerProcess
from shardwire.stats import Counters
from shardwire.transport import Fetch, Transport
from shardwire_protos.arrays import Ints
from shardwire_protos.description import Description
from shardwire_protos.packing import Records


class View(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def length(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def datasets(self) -> Sequence["DatasetView"]:
        """The datasets that it reads, each once."""

    @property
    def transforms(self) -> bool:
        """Whether `finish` does anything."""

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        """The leading records that fit, at least one. The indices are in range."""

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        """Applies the user's functions to records that `read` gave."""


@dataclass(frozen=True)
class _Running:
    decode: Decoder
    counters: Counters


class DatasetView:
    """One dataset, whole and in its own order."""

    transforms = False

    def __init__(self, description: Description, transport: Transport, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self.description = description
        self.transport = transport
        self.name = description.name
        self.length = description.length
        self.fingerprint = description.fingerprint
        self._per_process: PerProcess[_Running] = PerProcess()
        self._running()  # so that a format which this client does not know is refused now

    @property
    def datasets(self) -> Sequence["DatasetView"]:
        return (self,)

    @property
    def counters(self) -> Counters:
        return self._running().counters

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        running = self._running()
        shards, local = self.description.shard_map.locate(indices)
        return self.transport.fetch(
            Fetch(shards, local, max_bytes, running.decode, running.counters, cancelled)
        )

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records

    def _running(self) -> _Running:
        return self._per_process.get(
            lambda: _Running(decoder_for(self.description, self._allow_pickle), Counters())
        )


def count_wait(view: View, seconds: float) -> None:
    """Notes that a caller waited for records."""
    datasets = view.datasets
    for dataset in datasets:
        dataset.counters.add(wait_seconds=seconds / len(datasets))


def read_all(view: View, indices: Ints, max_bytes: int, cancelled: threading.Event) -> list[Any]:
    """Reads in the caller's thread, `max_bytes` at a time."""
    records: list[Any] = []
    while len(records) < len(indices):
        records += view.read(indices[len(records) :], max_bytes, cancelled).values[:]
    return records
