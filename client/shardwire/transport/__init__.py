"""Carries fetches to a dataset and back. Sockets and retries live only in this package."""

import threading
import time
from dataclasses import dataclass, field, replace
from typing import Protocol

from shardwire.records import Decoder
from shardwire.transport.stats import Counters, Spent
from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records, Request, Units, request_for
from shardwire_protos.limits import MAX_FETCH_BYTES


@dataclass(frozen=True)
class Fetch:
    """Records to get. It carries its decoder, so that a reply that does not decode is retried."""

    shards: Ints
    indices: Ints
    max_bytes: int
    decoder: Decoder
    counters: Counters
    cancelled: threading.Event
    units: Units | None = None
    expansion: float = 1  # how many times their stored size the records are expected to take
    apart: bool = False  # whether the decoder can do without one buffer for all the records
    # Whether its caller carries on after damage. One record's must then be on every replica.
    forgives_damage: bool = False
    # When it began, and when each of its replies was decoded. Its parts share the list.
    moments: list[float] = field(default_factory=lambda: [time.perf_counter()])

    @property
    def reply_bytes(self) -> int:
        """The stored bytes to ask for. Whatever decodes to more than `max_bytes` is wasted."""
        return max(1, min(int(self.max_bytes / self.expansion), MAX_FETCH_BYTES))

    def part(self, positions: Ints, max_bytes: int) -> "Fetch":
        if len(positions) == len(self.shards) and max_bytes == self.max_bytes:
            return self
        shards, indices = self.shards[positions], self.indices[positions]
        units = self.units and self.units._replace(counts=self.units.counts[positions])
        return replace(self, shards=shards, indices=indices, max_bytes=max_bytes, units=units)

    def request(self, description: Description) -> Request:
        return request_for(description, self.shards, self.indices, self.reply_bytes, self.units)

    def decode(
        self, packed: Packed, endpoint: str | None = None, seconds: float | None = None
    ) -> Records:
        """Decodes a reply, and notes what its time went to. Its own call has taken `seconds`."""
        arrived, count, (server, store, stalled) = time.perf_counter(), packed.count, packed.timing
        whole = max(0.0, arrived - self.moments[-1])
        seconds = whole if seconds is None else seconds
        unseen = max(0.0, seconds - server - store) if endpoint else 0.0
        network = unseen * max(0.0, 1 - stalled)
        # What came before this call were calls that failed, or that a hedge overtook.
        server += unseen - network + max(0.0, whole - seconds)
        self.counters.add(endpoint, fetches=1, records=count, bytes=packed.size)
        units = self.units
        if units and units.bytes_each:
            asked = units.counts[:count] * units.bytes_each
            if (packed.sizes != asked).any():
                raise CorruptDataError(f"A reply's runs of {units.unit} are not as long as asked.")
        records = self.decoder(packed, self.shards[:count], self.indices[:count], self.max_bytes)
        self.moments.append(decoded := time.perf_counter())
        self.counters.note_reply(Spent(store, server, network, decoded - arrived))
        return records


class Transport(Protocol):
    """Fetches records. It pickles with nothing open, and opens what it needs on first use."""

    def fetch(self, fetch: Fetch) -> Records:
        """Returns the leading records that fit the budget, at least one."""

    def hint(self, shards: Ints, firsts: Ints, units: Units) -> bool:
        """Names runs that will soon be fetched. Returns False, and never raises, if that failed."""

    def close(self) -> None:
        """Closes what is open in this process."""
