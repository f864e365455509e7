"""Holds a server's datasets by name. The set may be swapped while calls are running."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardwire_core import counters
from shardwire_core.errors import (
    ConfigError,
    ShardwireError,
    UnavailableError,
    list_some,
    unknown_name,
)
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.formats.format import Host
from shardwire_server.storage.listing import Listing

# A request's text comes back in errors, and gRPC drops details over a few kilobytes.
_LONGEST_QUOTED_NAME = 200


def open_dataset(name: str, spec: DatasetSpec, host: Host) -> Dataset:
    """Opens a dataset to serve it, from a listing of its own."""
    guarded = replace(spec, options={"follow_links": False, **spec.options})
    try:
        return Dataset(name, Listing(guarded), host)
    except ShardwireError as error:
        raise error.replace(f"Dataset {name!r}: {error}") from None
    except ModuleNotFoundError as error:  # an extra; only our own errors reach the server's caller
        raise ConfigError(f"Dataset {name!r}: {error}") from None


class Catalog:
    def __init__(self) -> None:
        self._entries: Mapping[str, Dataset | ShardwireError] = {}
        # Called before a name is declared unknown: another worker may already have told of it.
        self.catch_up: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Dataset]:
        return (entry for entry in self._entries.values() if isinstance(entry, Dataset))

    def swap(self, entries: Mapping[str, Dataset | ShardwireError]) -> None:
        """Replaces all entries. An error stands for a dataset that did not open."""
        self._entries = entries
        for dataset in self:
            dataset.count_sent(0, 0)
        counters.set_level(("datasets",), len(list(self)))

    def find(self, name: str) -> Dataset:
        """Returns a dataset, or raises the reason why not. An empty name means the only one."""
        if name not in self._entries:
            self.catch_up()
        entry = self._entries.get(name)
        if isinstance(entry, Dataset):
            return entry
        if entry:
            raise entry.replace()
        live = {dataset.description.name: dataset for dataset in self}
        if name:
            raise unknown_name("dataset", name[:_LONGEST_QUOTED_NAME], live)
        if len(live) != 1:
            raise ConfigError(
                f"Name one of the datasets: {list_some(live, 20) or 'there are none'}."
            )
        return next(iter(live.values()))

    def find_again(self, name: str) -> Dataset:
        """Like `find`, for a client that has seen the dataset described, here or elsewhere.

        If it did not open, this server just lacks it, so that the client asks the others.
        """
        try:
            return self.find(name)
        except UnavailableError:
            raise
        except ShardwireError as error:
            raise ConfigError(*error.args, reason="no_dataset") from None
