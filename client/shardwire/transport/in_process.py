"""Fetches from a dataset that is open in this process. It is the transport of `shardwire.open`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from shardwire.transport import Fetch
from shardwire.transport.cluster.retry import RetryTimer
from shardwire_core.arrays import Ints
from shardwire_core.backoff import Backoff
from shardwire_core.errors import (
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_core.stopwatch import Stopwatch, for_store
from shardwire_protos.description import Description
from shardwire_protos.fetch import (
    Packed,
    Records,
    Request,
    Selection,
    Units,
    read_selection,
    request_for,
)


class OpenDataset(Protocol):
    @property
    def description(self) -> Description: ...

    @property
    def folder(self) -> str: ...

    def select(self, request: Request) -> Selection: ...

    def hint(self, request: Request) -> None: ...


class InProcess:
    """Reads a dataset. A forked child shares its files, and any other process opens it again.

    `keep` lives as long as this transport, as a temporary copy of the data must.
    """

    def __init__(
        self, open_dataset: Callable[[], OpenDataset], timeout: float, keep: object = None
    ) -> None:
        self._open_dataset, self._timeout, self._keep = open_dataset, timeout, keep
        dataset = open_dataset()
        self._dataset: OpenDataset | None = dataset
        self.description, self.folder = dataset.description, dataset.folder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    def fetch(self, fetch: Fetch) -> Records:
        with (stopwatch := Stopwatch()):
            packed = self._read(fetch)
        return fetch.decode(replace(packed, timing=stopwatch.stop()))

    def _read(self, fetch: Fetch) -> Packed:
        request = fetch.request(self.description)
        timer, backoff = RetryTimer(self._timeout), Backoff()
        while True:
            try:
                return read_selection(self._opened().select(request))
            except UnavailableError as error:  # a store or a network disk may come back
                with for_store():
                    if timer.left <= 0 or fetch.cancelled.wait(backoff.next()):
                        raise
                fetch.counters.add(retries=1)
                timer.log_wait(self.description.name, partial(str.rstrip, str(error), "."))

    def hint(self, shards: Ints, firsts: Ints, units: Units) -> bool:
        if (dataset := self._dataset) is None:  # only a fetch opens it
            return False
        try:
            dataset.hint(request_for(self.description, shards, firsts, 0, units))
        except ShardwireError:
            return False
        return True

    def close(self) -> None:
        self._dataset = None

    def _opened(self) -> OpenDataset:
        dataset = self._dataset
        if dataset is None:
            try:
                dataset = self._dataset = self._open_dataset()
            except CorruptDataError as error:  # it once opened, and no one record is at fault
                raise DatasetChangedError(*error.args, shard=error.shard) from None
        return dataset
