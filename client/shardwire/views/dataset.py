"""Reads one dataset through its transport, and decodes what arrives."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwire.records import Decoder, decoder_for, expands
from shardwire.transport import Fetch, Transport
from shardwire.transport.stats import Counters
from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError, DatasetChangedError
from shardwire_core.per_process import PerProcess
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records, Units
from shardwire_protos.limits import MAX_REQUEST_INDICES
from shardwire_protos.shard_map import ShardMap

# Until a reply has shown how much records grow. Too high a guess costs just one more round trip.
_FIRST_EXPANSION = 32


@dataclass
class _Running:
    decode: Decoder
    counters: Counters
    expansion: float | None  # of the latest reply, or None if records never grow

    def decode_and_measure(
        self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int
    ) -> Records:
        records = self.decode(packed, shards, indices, max_bytes)
        stored = packed.size * len(records.values) / packed.count
        self.expansion = max(1, records.size / max(1, stored))
        return records


class DatasetView:
    """One dataset, whole and in its own order."""

    transforms = False
    mixed: tuple[range, ...] = ()
    parents: Sequence[Any] = ()

    def __init__(self, description: Description, transport: Transport, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self.description = description
        self.transport = transport
        self.name = description.name
        self.length = self.reach = description.length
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
        expansion = 1.0
        if running.expansion and not decoder:
            decoder, expansion = running.decode_and_measure, running.expansion
        decoder, counters = decoder or running.decode, running.counters
        fetch = Fetch(shards, local, max_bytes, decoder, counters, cancelled, None, expansion)
        try:
            return self.transport.fetch(fetch)
        except (CorruptDataError, DatasetChangedError) as error:
            if (shards == shards[0]).all():
                error.shard = self.description.shard_map.names[shards[0]]
            raise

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

    def locate(self, indices: Ints) -> Ints:
        return indices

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
        return self._per_process.get(self._start)

    def _start(self) -> _Running:
        expansion = _FIRST_EXPANSION if expands(self.description) else None
        return _Running(decoder_for(self.description, self._allow_pickle), Counters(), expansion)


@dataclass(frozen=True)
class _Renumbered:
    """A transport whose shard i is shard `shards[i]` of another."""

    whole: Transport
    shards: Ints  # rising

    @property
    def endpoints(self) -> object:
        return getattr(self.whole, "endpoints", self.whole)

    def fetch(self, fetch: Fetch) -> Records:
        def decode(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
            return fetch.decoder(packed, np.searchsorted(self.shards, shards), indices, max_bytes)

        return self.whole.fetch(replace(fetch, shards=self.shards[fetch.shards], decoder=decode))

    def close(self) -> None:
        self.whole.close()
