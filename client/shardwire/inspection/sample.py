"""Reads random records of a view until a budget is spent, and runs nobody's code to do so.

They are read one by one and in random order. So damage concerns one record, at most one is in
memory, and whenever the reading stops, those read so far are a fair sample.
"""

import random
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwire.records import Decoder
from shardwire.records.traits import Traits
from shardwire.views.dataset import DatasetView
from shardwire.views.view import Routing, View
from shardwire_core.arrays import Ints
from shardwire_core.errors import AuthError, ShardwireError, UnavailableError
from shardwire_protos.fetch import Packed, Records

# The sample ends at the first of these.
MOST_RECORDS, MOST_SECONDS, MOST_BYTES = 1000, 3.0, 256 << 20
# A larger record is not decoded, nor even fetched from a shard whose mean record is larger.
LARGEST_RECORD_BYTES = 32 << 20


class Read(NamedTuple):
    record: Any
    length: int
    unit: str
    memory: int


class TooLarge:
    """Stands for a record that was passed over."""


Outcome = Read | TooLarge | ShardwireError


def sample(
    view: View, allow_pickle: bool, cancelled: threading.Event
) -> Iterator[tuple[int, Outcome]]:
    """Yields indices with what they hold. Every call begins with the same ones."""
    measured = {dataset: _measured(dataset, allow_pickle) for dataset in view.datasets}
    deadline, left = 0.0, MOST_BYTES
    for index in random.Random(0).sample(range(view.length), min(view.length, MOST_RECORDS)):
        outcome: Outcome
        try:
            outcome = _read(view, index, measured, cancelled)
        except ShardwireError as error:
            gave_up = error.reason == "cancelled"
            outcome = UnavailableError("No server gave the record in time.") if gave_up else error
        yield index, outcome
        # From the first record on, which also paid for connections and imports.
        deadline = deadline or time.monotonic() + MOST_SECONDS
        left -= outcome.memory if isinstance(outcome, Read) else 0
        hopeless = isinstance(outcome, UnavailableError | AuthError)
        if hopeless or left <= 0 or time.monotonic() > deadline:
            return


def _read(
    view: View, index: int, measured: dict[DatasetView, DatasetView], cancelled: threading.Event
) -> Read | TooLarge:
    indices = np.array([index])
    while isinstance(view, Routing):
        parents, indices = view.route(indices)
        view = view.parents[parents[0]]
    if view.transforms and view.parents:  # its records need a map, so show one that goes into them
        [parent] = view.parents
        return _read(parent, int(indices[0]) * parent.length // view.length, measured, cancelled)
    if not isinstance(view, DatasetView):  # it makes records of its own, such as windows
        size = sum(dataset.description.size for dataset in view.datasets)
        if size > LARGEST_RECORD_BYTES * view.length:
            return TooLarge()
        traits, records = view.datasets[0].traits, view.read(indices, MOST_BYTES, cancelled)
        return _with_length(records, traits, records.size)
    shards = view.description.shard_map
    [shard], _ = shards.locate(indices)
    if shards.sizes[shard] // shards.lengths[shard] > LARGEST_RECORD_BYTES:
        return TooLarge()
    outcome: Read | TooLarge = measured[view].read(indices, MOST_BYTES, cancelled).values[:][0]
    return outcome


def _measured(dataset: DatasetView, allow_pickle: bool) -> DatasetView:
    """Wraps a dataset to give a `Read` or a `TooLarge` for a record that is asked for alone."""
    traits = dataset.traits
    lenient = traits.lenient and traits.lenient(dataset.description, allow_pickle)
    return dataset.decoded_by(partial(_measure, lenient or dataset.decoder, traits))


def _measure(
    decode: Decoder, traits: Traits, packed: Packed, shards: Ints, indices: Ints, max_bytes: int
) -> Records:
    if packed.size > LARGEST_RECORD_BYTES:
        return Records([TooLarge()], 0)
    records = decode(packed, shards, indices, max_bytes)
    return Records([_with_length(records, traits, traits.data_bytes(packed))], records.size)


def _with_length(records: Records, traits: Traits, size: int) -> Read:
    [record] = records.values[:]
    if traits.length:
        return Read(record, traits.length(record), traits.unit, records.size)
    return Read(record, size, "bytes", records.size)
