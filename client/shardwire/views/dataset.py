"""Reads one dataset through its transport, and decodes what arrives."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from shardwire.order.division import Division
from shardwire.records import DatasetDecoder, Decoder, Uniform, as_stored
from shardwire.records.objects import keys_in
from shardwire.records.traits import Traits
from shardwire.transport import Fetch, Transport
from shardwire.transport.stats import Counters
from shardwire.views.damage import Damaged, OnDamage, read_past_damage, substitute
from shardwire.views.origins import Origin
from shardwire.views.pieces import Pieces, cut_at_shards, cut_by_turns
from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError, DatasetChangedError
from shardwire_core.lazy import lazy
from shardwire_core.per_process import PerProcess
from shardwire_protos.description import Description
from shardwire_protos.fetch import RECORDS, Packed, Records, Units
from shardwire_protos.limits import MAX_HINT_RUNS, MAX_REQUEST_INDICES, MAX_RUN_UNITS
from shardwire_protos.shard_map import ShardMap

# Until a reply has shown how much records grow. Too high a guess costs just one more round trip.
_FIRST_EXPANSION = 32
_ROW_NUMBER_BYTES = 8
_RUNS_BYTES = 8 << 20  # of one reply to `whole_runs`
_RUNS_AT_ONCE = 256  # asked for in one fetch, whose reply may have only the first few


@dataclass
class _Running:
    """What each process has of its own."""

    decode: DatasetDecoder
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

    mixed: tuple[range, ...] = ()
    parents: Sequence[Any] = ()

    def __init__(
        self,
        description: Description,
        transport: Transport,
        make_decoder: Callable[[Description], DatasetDecoder],
        find_traits: Callable[[Description], Traits],
        waits_for: object,  # equal for datasets that one failure would hold up together
        on_damage: OnDamage | None = None,
        folder: str = "",  # what precedes the names of its files, if this process has opened them
    ) -> None:
        self._make_decoder, self._find_traits = make_decoder, find_traits
        self._other_decoder: Decoder | None = None
        self._on_damage, self.transforms, self.folder = on_damage, on_damage is not None, folder
        self.description, self.transport, self.waits_for = description, transport, waits_for
        self.name, self.fingerprint = description.name, description.fingerprint
        self.length = self.reach = description.length
        self._per_process: PerProcess[_Running] = PerProcess()
        self._running()  # so that a description which cannot be decoded is refused now

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the division, which is as large as the description and is made from it."""
        return {key: value for key, value in vars(self).items() if key != "division"}

    @property
    def datasets(self) -> Sequence["DatasetView"]:
        return (self,)

    @property
    def counters(self) -> Counters:
        return self._running().counters

    @property
    def decoder(self) -> DatasetDecoder:
        return self._running().decode

    @property
    def traits(self) -> Traits:
        return self._find_traits(self.description)

    def blank(self) -> Any:
        """Makes an empty record with the fields and types that all have, or returns None."""
        return decoder.blank() if isinstance(decoder := self.decoder, Uniform) else None

    def decoded_by(self, decoder: Decoder) -> Self:
        """Returns the same dataset, with another decoder than its kind's and no substitutes."""
        other = copy.copy(self)
        other._other_decoder, other._on_damage, other.transforms = decoder, None, False
        return other

    def origins(self, indices: Ints) -> list[list[Origin]]:
        shard_map = self.description.shard_map
        shards, records = shard_map.locate(indices)
        files, ones = [shard_map.names[shard] for shard in shards.tolist()], np.ones_like(shards)
        if "keys" in shard_map.details:  # each record is a file, and a shard a run of them
            runs = self.whole_runs(shards, records, Units("keys", ones))
            files, records = [keys_in(run, 1, self.name)[0] for run in runs], np.zeros_like(ones)
        elif "rows" in shard_map.details:  # a table's `where` has left some out
            runs = self.whole_runs(shards, records, Units("rows", ones, _ROW_NUMBER_BYTES))
            records = np.frombuffer(b"".join(runs), "<i8")
        places = zip(files, records.tolist(), strict=True)
        return [[Origin(self.name, self.folder + file, record)] for file, record in places]

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        if self._on_damage is None:
            return self._read(indices, max_bytes, cancelled)
        return read_past_damage(partial(self._read, cancelled=cancelled), indices, max_bytes)

    def _read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        running = self._running()
        shards, local = self.description.shard_map.locate(indices)
        decoder, growth = self._other_decoder or running.decode, 1.0
        if running.expansion and not self._other_decoder:
            decoder, growth = running.decode_and_measure, running.expansion
        counters, apart = running.counters, running.decode.apart
        fetch = Fetch(shards, local, max_bytes, decoder, counters, cancelled, None, growth, apart)
        if self._on_damage is not None:
            fetch = replace(fetch, forgives_damage=True)
        try:
            return self.transport.fetch(fetch)
        except (CorruptDataError, DatasetChangedError) as error:
            if (shards == shards[0]).all():
                error.shard = self.description.shard_map.names[shards[0]]
            raise

    def read_units(
        self, shards: Ints, firsts: Ints, units: Units, max_bytes: int, cancelled: threading.Event
    ) -> Records:
        """Like `read`, for runs of units, such as tokens, that each lie within a shard."""
        running = self._running()
        decoder = self._other_decoder or running.decode
        fetch = Fetch(shards, firsts, max_bytes, decoder, running.counters, cancelled, units)
        if len(shards) > MAX_REQUEST_INDICES:
            fetch = fetch.part(np.arange(MAX_REQUEST_INDICES), max_bytes)
        return self.transport.fetch(fetch)

    def whole_runs(self, shards: Ints, firsts: Ints, units: Units) -> list[bytes]:
        """Fetches every one of some runs of units, as stored."""
        read, runs = self.decoded_by(as_stored).read_units, list[bytes]()
        while (done := len(runs)) < len(shards):
            left = units._replace(counts=units.counts[done:])
            arrived = read(shards[done:], firsts[done:], left, _RUNS_BYTES, threading.Event())
            runs += arrived.values[:]
        return runs

    def listing(
        self, unit: str, run_records: int, max_bytes: int, bytes_each: int = 0
    ) -> Iterator[tuple[int, int, bytes]]:
        """Fetches a unit that every record has, such as its key: each run's shard, count, bytes."""
        later = (
            (shard, first, min(run_records, length - first))
            for shard, length in enumerate(self.description.shard_map.lengths.tolist())
            for first in range(0, length, run_records)
        )
        read, runs = self.decoded_by(as_stored).read_units, list[tuple[int, int, int]]()
        while runs := runs or list(itertools.islice(later, _RUNS_AT_ONCE)):
            shards, firsts, counts = np.array(runs, np.int64).T
            units = Units(unit, counts, bytes_each)
            arrived = read(shards, firsts, units, max_bytes, threading.Event()).values[:]
            yield from zip(shards.tolist(), counts.tolist(), arrived, strict=False)
            del runs[: len(arrived)]

    @lazy
    def division(self) -> Division:
        return Division.of_dataset(self.description)

    def leaves(self, indices: Ints) -> Iterator[tuple[Self, Ints]]:
        yield self, indices

    def hint(self, starts: Ints, stops: Ints) -> bool:
        shard_map = self.description.shard_map
        if shard_map.interleaved:
            return self.hint_units(cut_by_turns(len(shard_map), starts, stops), RECORDS)
        return self.hint_units(cut_at_shards(shard_map.starts, starts, stops - starts), RECORDS)

    def hint_units(self, pieces: Pieces, unit: str) -> bool:
        counts = np.minimum(pieces.counts, MAX_RUN_UNITS)
        parts = (slice(at, at + MAX_HINT_RUNS) for at in range(0, len(counts), MAX_HINT_RUNS))
        return all(
            self.transport.hint(pieces.shards[part], pieces.firsts[part], Units(unit, counts[part]))
            for part in parts
        )

    def locate(self, indices: Ints) -> Ints:
        return indices

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        if (on_damage := self._on_damage) is None:
            return records
        results = list(records)
        for at, record in enumerate(records):
            if type(record) is Damaged:
                results[at] = substitute(record, on_damage, self.name)
                self.counters.add(substitutes=1)
        return results

    def earlier(self, least: int, most: int) -> Iterator["DatasetView"]:
        return self.leading(self.description.shard_map.starts, least, most)

    def leading(self, starts: Ints, least: int, most: int) -> Iterator["DatasetView"]:
        """Yields the datasets of its leading shards that end within these bounds, by `starts`."""
        shard_map = self.description.shard_map
        for count in np.flatnonzero((starts >= least) & (starts <= most)).tolist():
            if count == len(shard_map):
                yield self
            elif count and not shard_map.interleaved:
                yield self.part(np.arange(count), self.description.details)

    def part(self, shards: Ints, details: Mapping[str, bytes]) -> "DatasetView":
        """Returns a dataset of some of the shards, just as if only they had been opened."""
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
        numbers = np.full(len(whole), -1)
        numbers[shards] = np.arange(len(shards))
        blocks = self.description.blocks.renumbered(numbers)
        description = replace(self.description, shard_map=shard_map, details=details, blocks=blocks)
        transport = _Renumbered(self.transport, shards)
        return DatasetView(
            description,
            transport,
            self._make_decoder,
            self._find_traits,
            self.waits_for,
            self._on_damage,
            self.folder,
        )

    def _running(self) -> _Running:
        return self._per_process.get(self._start)

    def _start(self) -> _Running:
        decoder = self._make_decoder(self.description)
        return _Running(decoder, Counters(), _FIRST_EXPANSION if decoder.expands else None)


@dataclass(frozen=True)
class _Renumbered:
    """A transport whose shard i is shard `shards[i]` of another."""

    whole: Transport
    shards: Ints  # rising

    def fetch(self, fetch: Fetch) -> Records:
        def decode(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
            return fetch.decoder(packed, np.searchsorted(self.shards, shards), indices, max_bytes)

        return self.whole.fetch(replace(fetch, shards=self.shards[fetch.shards], decoder=decode))

    def hint(self, shards: Ints, firsts: Ints, units: Units) -> bool:
        return self.whole.hint(self.shards[shards], firsts, units)

    def close(self) -> None:
        self.whole.close()
