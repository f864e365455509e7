"""The datasets that a server holds, by name."""

from collections.abc import Iterator, Mapping

from shardwire_protos.errors import ConfigError, ShardwireError, list_some, unknown_name
from shardwire_server.config import DatasetSpec
from shardwire_server.dataset import Dataset
from shardwire_server.formats.reader import Host

# A request's text comes back in errors, and gRPC drops details over a few kilobytes.
_LONGEST_QUOTED_NAME = 200


class Catalog:
    def __init__(self, specs: Mapping[str, DatasetSpec], host: Host) -> None:
        self._datasets: dict[str, Dataset] = {}
        for name, spec in specs.items():
            try:
                self._datasets[name] = Dataset(name, spec, host)
            except ShardwireError as error:
                raise type(error)(f"Dataset {name!r}: {error}") from None

    def __iter__(self) -> Iterator[Dataset]:
        return iter(self._datasets.values())

    def find(self, name: str) -> Dataset:
        """An empty name means the only dataset."""
        if name in self._datasets:
            return self._datasets[name]
        if name:
            raise unknown_name("dataset", name[:_LONGEST_QUOTED_NAME], self._datasets)
        if len(self._datasets) != 1:
            raise ConfigError(f"Name one of the datasets: {list_some(self._datasets, 20)}.")
        return next(iter(self))
