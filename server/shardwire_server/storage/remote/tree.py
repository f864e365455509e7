"""Shows the keys of a store as files in folders, and asks for each listing once."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from shardwire_core.errors import AuthError, ConfigError, list_some
from shardwire_core.threads import map_in_threads
from shardwire_server.config.paths import WILDCARD, is_sharded
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.store import (
    has_whole_bucket,
    kind_of,
    names_object,
    no_listing,
    scheme_of,
    split,
)
from shardwire_server.storage.remote.trust import Trust
from shardwire_server.storage.search import Hidden, Kind, Search, Wanted, has_suffix

if TYPE_CHECKING:
    from shardwire_server.storage.remote.client import StoreClient

_ASKING_THREADS = 32  # enough for the logs that a table six folders deep may have


class StoreTree:
    """The `Tree` of a store. `known` holds each object as first seen, or None if it was absent."""

    def __init__(self, trust: Trust, known: dict[str, Entry | None], hidden: Hidden) -> None:
        self._trust, self._known, self._hidden = trust, known, hidden
        self._listings: dict[str, list[Entry]] = {}
        self._first_pages: dict[str, list[Entry]] = {}
        self._refusals: dict[str, ConfigError] = {}
        self._commits: dict[str, str] = {}

    def client(self, address: str) -> "StoreClient":
        return self._trust.client(address).pinned(self._commits)

    def kind(self, path: str, search: Search) -> Kind:
        """Takes an address with a suffix for a file without asking, unless it may be a table."""
        if self._known.get(path, False) and not has_suffix(path, search.of_folders):
            return "file"
        if not kind_of(path).lists:
            if "*" in path or not names_object(path):
                raise no_listing(path)
            return None if is_sharded(path) else "file"
        if is_sharded(path):
            with contextlib.suppress(AuthError, ConfigError):  # a store may read but not list
                return self._listed_kind(path)
            return None
        if search.is_glob(path):
            start = WILDCARD.split(path)[0]
            if not has_whole_bucket(start):
                raise ConfigError(f"{path} has a wildcard in its bucket; only a key may have one.")
            self.under(start)  # which answers all that follows
            return self._listed_kind(path)
        if path.endswith("/") or not split(path)[1]:
            return "folder"
        if has_suffix(path, search.suffixes):
            if not has_suffix(path, search.of_folders):
                return "file"
            if (entry := self.look_up([path])[0]) and entry.size:
                return "file"
        return "folder" if self.under(path + "/") else None

    def is_folder(self, path: str) -> bool:
        return not WILDCARD.search(path) or bool(self.under(path + "/"))

    def names(self, root: str, start: str, enter: Wanted) -> list[str]:
        return [entry.path[len(root) :] for entry in self._files(root + start)]

    def objects(self, prefix: str) -> list[Entry]:
        """Lists the objects whose address starts with this text. A dot in it hides nothing."""
        if not kind_of(prefix).lists and names_object(prefix):
            return self.entries([prefix])
        prefix = prefix if has_whole_bucket(prefix) else prefix + "/"
        keeps, last = self._hidden.keeps, "/" if prefix.endswith("/") else "-"
        return [
            entry
            for entry in self._files(prefix)
            if entry.path == prefix or keeps(last + entry.path[len(prefix) :])
        ]

    def some_names(self, folder: str) -> list[str]:
        """Lists the first page of what is below a folder, or nothing if that is not allowed."""
        if (entries := self._remembered(folder)) is None:
            entries = self._first_page(folder)
        return [entry.path[len(folder) :] for entry in entries]

    def look_into(self, folders: Sequence[str]) -> None:
        """Asks about many folders at once, so that `some_names` need not wait for each."""
        if unknown := [folder for folder in folders if self._remembered(folder) is None]:
            self.side_by_side(unknown[0], self._first_page, unknown)

    def side_by_side(self, address: str, ask: Callable[[str], object], about: list[str]) -> None:
        """Makes calls at once, each of which waits for the store of `address`."""
        if about:
            self.client(address)  # first, or each thread would make one
            map_in_threads(ask, about, _ASKING_THREADS, wait=False)

    def entries(self, addresses: Sequence[str]) -> list[Entry]:
        """Returns the size and version of each object, all of which must exist."""
        entries = [entry for entry in self.look_up(addresses) if entry]
        if len(entries) < len(addresses):
            missing = [address for address in addresses if not self._known[address]]
            if kind_of(missing[0]).lists:
                with contextlib.suppress(AuthError):
                    self.under(missing[0])  # only a listing says that the bucket is missing
            raise ConfigError(f"There is no object {list_some(missing, 3)}.")
        return entries

    def look_up(self, addresses: Sequence[str]) -> list[Entry | None]:
        self._trust.check(addresses)  # all of them, since they will share the first one's client
        unknown = []
        for address in dict.fromkeys(addresses):
            if address not in self._known:
                if (listed := self._remembered(address)) is None:
                    unknown.append(address)
                else:
                    exact = listed and listed[0].path == address
                    self._known[address] = listed[0] if exact else None
        for _, group in itertools.groupby(unknown, scheme_of):
            some = list(group)
            self._known.update(zip(some, self.client(some[0]).look_up(some), strict=True))
        return [self._known[address] for address in addresses]

    def under(self, prefix: str) -> list[Entry]:
        if (entries := self._remembered(prefix)) is None:
            if prefix in self._refusals:  # each format that tries to recognize the files asks
                raise self._refusals[prefix].replace()
            try:
                entries = self._listings[prefix] = self.client(prefix).under(prefix)
            except ConfigError as error:
                self._refusals[prefix] = error
                raise
        return entries

    def _first_page(self, folder: str) -> list[Entry]:
        if folder not in self._first_pages and kind_of(folder).lists:
            try:
                self._first_pages[folder] = self.client(folder).under(folder, most_pages=1)
            except AuthError:
                self._first_pages[folder] = []
        return self._first_pages.get(folder, [])

    def _files(self, prefix: str) -> list[Entry]:
        """Lists a prefix, without the empty objects that some tools write to mark a folder."""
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
        for end in range(len(prefix), 0, -1):
            if (entries := self._listings.get(prefix[:end])) is not None:
                return _starting(entries, prefix)
        return None


def _starting(entries: list[Entry], prefix: str) -> list[Entry]:
    first = bisect.bisect_left(entries, prefix, key=attrgetter("path"))
    end = bisect.bisect_right(entries, prefix, first, key=lambda entry: entry.path[: len(prefix)])
    return entries[first:end]
