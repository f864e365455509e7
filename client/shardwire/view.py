"""The seam between a Source and the datasets that it reads.

A view reads as many of the records asked for as fit a byte budget, in one blocking call. Prefetch,
merging and the asyncio forms are all built on that call.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from shardwire.decoding import Decoder, decoder_for
from shardwire.stats import Counters, add_wait
from shardwire.transport import Fetch, Transport
from shardwire_protos.arrays import Ints
from shardwire_protos.description import Description
from shardwire_protos.indices import Indices, checked_indices
from shardwire_protos.limits import MAX_REQUEST_INDICES
from shardwire_protos.packing import Packed, Records, Units
from shardwire_protos.per_process import PerProcess
from shardwire_protos.shard_map import ShardMap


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

    @property
    def decoder(self) -> Decoder:
        return self._running().decode

    def read(
        self,
        indices: Ints,
        max_bytes: int,
        cancelled: threading.Event,
        decoder: Decoder | None = None,
    ) -> Records:
        running = self._running()
        shards, local = self.description.shard_map.locate(indices)
        return self.transport.fetch(
            Fetch(shards, local, max_bytes, decoder or running.decode, running.counters, cancelled)
        )

    def read_units(
        self,
        shards: Ints,
        firsts: Ints,
        units: Units,
        max_bytes: int,
        cancelled: threading.Event,
        decoder: Decoder | None = None,
    ) -> Records:
        """Like `read`, for runs of units, such as tokens, that each lie within a shard."""
        running = self._running()
        decoder = decoder or running.decode
        fetch = Fetch(shards, firsts, max_bytes, decoder, running.counters, cancelled, units)
        if len(shards) > MAX_REQUEST_INDICES:
            fetch = fetch.part(np.arange(MAX_REQUEST_INDICES), max_bytes)
        return self.transport.fetch(fetch)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        return records

    def part(self, shards: Ints, details: Mapping[str, bytes]) -> "DatasetView":
        """A dataset of some of the shards, just as if only they had been opened."""
        whole = self.description.shard_map
        shard_map = ShardMap(
            tuple(whole.names[shard] for shard in shards),
            whole.lengths[shards],
            whole.sizes[shards],
            whole.fingerprints[shards],
            {key: values[shards] for key, values in whole.details.items()},
            whole.interleaved,
            whole.contents[shards],
        )
        description = replace(self.description, shard_map=shard_map, details=details)
        return DatasetView(description, _Renumbered(self.transport, shards), self._allow_pickle)

    def _running(self) -> _Running:
        return self._per_process.get(
            lambda: _Running(decoder_for(self.description, self._allow_pickle), Counters())
        )


@dataclass(frozen=True)
class _Renumbered:
    """A transport whose shard i is shard `shards[i]` of another."""

    whole: Transport
    shards: Ints  # rising

    def fetch(self, fetch: Fetch) -> Records:
        def decode(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
            return fetch.decoder(packed, np.searchsorted(self.shards, shards), indices, max_bytes)

        return self.whole.fetch(replace(fetch, shards=self.shards[fetch.shards], decoder=decode))

    def close(self) -> None:
        self.whole.close()


def reach_of(view: View) -> int:
    """Where the indices end that a view can read. Only a mix goes on past its length."""
    return getattr(view, "reach", view.length)


def checked_for(view: View, indices: Indices) -> Ints:
    return checked_indices(indices, view.length, view.name, reach_of(view))


def count_wait(view: View, seconds: float) -> None:
    """Notes that a caller waited for records."""
    add_wait([dataset.counters for dataset in view.datasets], seconds)


def read_all(view: View, indices: Ints, max_bytes: int, cancelled: threading.Event) -> list[Any]:
    """Reads in the caller's thread, `max_bytes` at a time."""
    records: list[Any] = []
    while len(records) < len(indices):
        records += view.read(indices[len(records) :], max_bytes, cancelled).values[:]
    return records
