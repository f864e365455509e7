"""Shows the keys of a store as files in folders, and asks for each listing once."""

import bisect
import contextlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.config.paths import WILDCARD, is_sharded
from shardwire_server.storage.remote.addresses import SCHEME, Entry, split
from shardwire_server.storage.search import Hidden, Kind, Search, Wanted

if TYPE_CHECKING:
    from shardwire_server.storage.remote.store import Store


class StoreTree:
    """`known` holds each object as it was first seen, or None if it was absent."""

    def __init__(
        self, store: Callable[[], "Store"], known: dict[str, Entry | None], hidden: Hidden
    ) -> None:
        self._store, self._known, self._hidden = store, known, hidden
        self._listings: dict[str, list[Entry]] = {}

    def kind(self, path: str, search: Search) -> Kind:
        """An address with one of the suffixes is taken for a file unasked, but for a table's."""
        if self._known.get(path, False) and not path.lower().endswith(search.nested):
            return "file"
        if is_sharded(path):
            with contextlib.suppress(AuthError, ConfigError):  # a store may read but not list
                return self._listed_kind(path)
            return None
        if search.is_glob(path):
            start = WILDCARD.split(path)[0]
            if "/" not in start.removeprefix(SCHEME):
                raise ConfigError(f"{path} has a wildcard in its bucket; only a key may have one.")
            self.under(start)  # which answers all that follows
            return self._listed_kind(path)
        if path.endswith("/") or not split(path)[1]:
            return "folder"
        if path.lower().endswith(search.suffixes):
            if not path.lower().endswith(search.nested):
                return "file"
            if (entry := self.look_up([path])[0]) and entry.size:
                return "file"
        return "folder" if self.under(path + "/") else None

    def is_folder(self, path: str) -> bool:
        return not WILDCARD.search(path) or bool(self.under(path + "/"))

    def names(self, root: str, start: str, enter: Wanted) -> list[str]:
        return [entry.path[len(root) :] for entry in self._files(root + start)]

    def objects(self, prefix: str) -> list[Entry]:
        """Those whose address starts with this text. A dot within the text hides nothing."""
        prefix = prefix if "/" in prefix.removeprefix(SCHEME) else prefix + "/"
        keeps, last = self._hidden.keeps, "/" if prefix.endswith("/") else "-"
        return [
            entry
            for entry in self._files(prefix)
            if entry.path == prefix or keeps(last + entry.path[len(prefix) :])
        ]

    def some_names(self, folder: str) -> list[str]:
        """The first page of what is below a folder, or nothing if it may not be listed."""
        entries, store = self._remembered(folder), self._store()
        if entries is None:
            with contextlib.suppress(AuthError):
                entries = store.run(store.list(folder, most_pages=1))
        return [entry.path[len(folder) :] for entry in entries or ()]

    def look_up(self, addresses: Sequence[str]) -> list[Entry | None]:
        unknown = []
        for address in dict.fromkeys(addresses):
            if address not in self._known:
                if (listed := self._remembered(address)) is None:
                    unknown.append(address)
                else:
                    exact = listed and listed[0].path == address
                    self._known[address] = listed[0] if exact else None
        if unknown:
            store = self._store()
            self._known.update(zip(unknown, store.run(store.look_up(unknown)), strict=True))
        return [self._known[address] for address in addresses]

    def under(self, prefix: str) -> list[Entry]:
        if (entries := self._remembered(prefix)) is None:
            store = self._store()
            entries = self._listings[prefix] = store.run(store.list(prefix))
        return entries

    def _files(self, prefix: str) -> list[Entry]:
        """Leaves out the empty objects that some tools name like a folder, to stand for it."""
        entries = self.under(prefix)
        if self._hidden is not Hidden.NONE:
            return entries
        return [each for each in entries if each.size or not _starting(entries, each.path + "/")]

    def _listed_kind(self, path: str) -> Kind:
        entries = self.under(path)
        if _starting(entries, path.removesuffix("/") + "/"):
            return "folder"
        return "file" if entries and entries[0].path == path else None

    def _remembered(self, prefix: str) -> list[Entry] | None:
        for end in range(len(prefix), len(SCHEME), -1):
            if (entries := self._listings.get(prefix[:end])) is not None:
                return _starting(entries, prefix)
        return None


def _starting(entries: list[Entry], prefix: str) -> list[Entry]:
    first = bisect.bisect_left(entries, prefix, key=attrgetter("path"))
    end = bisect.bisect_right(entries, prefix, first, key=lambda entry: entry.path[: len(prefix)])
    return entries[first:end]
