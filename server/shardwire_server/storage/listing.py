"""Finds and opens a dataset's files, on a disk or in a store. Formats see storage through this.

It asks about each path once and remembers the answer, so a dataset sees one listing from the
moment its shards are counted to its last read, also in another process.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError, list_some
from shardwire_server.config.paths import (
    expand_braces,
    is_address,
    is_pattern,
    locate,
    searched_folder,
    split,
)
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.storage import splits
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Entry, Files
from shardwire_server.storage.findings import Findings
from shardwire_server.storage.local.files import LocalFiles
from shardwire_server.storage.local.links import LinkGuard
from shardwire_server.storage.local.tree import DiskTree
from shardwire_server.storage.options import search_options, with_snapshots
from shardwire_server.storage.remote.store import kind_of, names_object, scheme_of
from shardwire_server.storage.remote.tree import StoreTree
from shardwire_server.storage.remote.trust import Trust, addresses_in
from shardwire_server.storage.search import Found, Hidden, Search, find, has_suffix, names_in
from shardwire_server.storage.shard_sets import check_sets
from shardwire_server.storage.snapshots import Snapshot
from shardwire_server.storage.table_logs import check_no_log

_T = TypeVar("_T")


class Listing:
    """The files of a dataset. `options` are the given ones and those that its snapshots hold."""

    def __init__(self, spec: DatasetSpec, findings: Findings | None = None) -> None:
        self.spec, self.paths, self.folder = spec, spec.paths, spec.folder
        self._findings = findings or Findings()
        self._known = self._findings.known
        self.options = with_snapshots(spec, partial(self._findings.snapshot, folder=spec.folder))
        self._rules = search_options(self.options)
        self._hidden = Hidden(self._rules.hidden)
        self._disk = DiskTree(self._rules.allow_partial)
        self._trust = Trust(spec, self.options)
        self._store = StoreTree(self._trust, self._known, self._hidden)
        self._links = LinkGuard(self._rules.follow_links, self._hidden is Hidden.ALL)
        self._searches: dict[str, Found] = {}
        self._pinned: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Listing, (self.spec, self._findings)

    def expand(
        self,
        paths: Sequence[str],
        suffixes: tuple[str, ...],
        nested: tuple[str, ...] = (),
        stars_only: bool = False,
        underscores: bool = False,
        *,
        more: Callable[[Found], list[str]] | None = None,
        every_split: bool = False,
    ) -> list[str]:
        """Lists the files that `paths` name, in order. See `Search` for the other arguments.

        `more` is given what the suffixes found in a folder, and returns its other shards.
        """
        search, items = Search(suffixes, nested, stars_only, underscores), split(paths, self.folder)
        self._look_up_tables(items, search)
        searches = [self._find(item, search) for item in items]
        for at, (item, found) in enumerate(zip(items, searches, strict=True)):
            if more and self._is_whole(item, found):
                others = self.once(("more", item, search), partial(more, found))
                self.found_in(found.root, others)
                searches[at] = replace(found, files=sorted([*found.files, *others]))
        self._searches.update(zip(items, searches, strict=True))
        files = [file for found in searches for file in found.files]
        roots = [found.root for found in searches if found.root]
        wanted = None if every_split else self._rules.split
        return list(itertools.compress(files, splits.chosen(files, roots, wanted)))

    def folders(self, suffixes: tuple[str, ...], nested: tuple[str, ...]) -> dict[str, str | None]:
        """Maps each of the paths to its full name with a slash, if it is a folder."""
        search, items = Search(suffixes, nested), split(self.paths, self.folder)
        self._look_up_tables(items, search)
        folders: dict[str, str | None] = dict.fromkeys(items)
        for item in (item for item in folders if not self.snapshot(item)):
            path = self.locate_item(item)
            if self._tree(path).kind(path, search) == "folder":
                folders[item] = os.path.join(path, "")
        return folders

    def is_folder(self, item: str, suffixes: tuple[str, ...], nested: tuple[str, ...] = ()) -> bool:
        """Whether one of the paths is a folder, though its name may end in a file's suffix."""

        def find() -> set[str]:
            return {each for each, root in self.folders(suffixes, nested).items() if root}

        return item in self.once(("folders", suffixes), find)

    def whole_folders(self) -> list[Found]:
        """Returns what `expand` has found in the paths that are folders."""
        return [found for item, found in self._searches.items() if self._is_whole(item, found)]

    def roots(self) -> list[str]:
        """Returns the folders that `expand` has searched, whole or with a glob."""
        return [found.root for found in self._searches.values() if found.root]

    def names_in(self, folder: str, deep: bool) -> list[str]:
        """Lists the names that a search would choose from. `folder` ends in a slash."""
        return names_in(folder, self._tree(folder), self._hidden, deep)

    def check_found(self, shards: Sequence[str], of_table: bool) -> None:
        """Refuses shards that a folder or a glob has found, if they are not one whole dataset."""
        if self._findings.checked:
            return
        rules, kept = self._rules, set(shards)
        searches = {
            item: replace(found, files=[file for file in found.files if file in kept])
            for item, found in self._searches.items()
        }
        searched = {item: found for item, found in searches.items() if found.root}
        if of_table and not rules.ignore_log:
            files = (file for found in searched.values() for file in found.files)
            check_no_log(files, self._some_names_of_each)
        if rules.split is None:
            for item, found in searched.items():
                splits.check_shards(item.strip(), found.files, found.root)
        if not rules.allow_partial:
            check_sets(list(searches.values()))
        self._findings.checked = True

    def objects(
        self,
        addresses: Sequence[str],
        listed: bool,
        suffixes: tuple[str, ...] = (),
        split: str = "",
    ) -> list[Entry]:
        """Lists the objects with any `suffixes` that addresses, folders and snapshots name.

        In a list an address names one object, unless it ends in a slash, or is alone and names
        none. Files without the `suffixes` will not be read, so they may be links. `split`
        replaces the option of that name.
        """
        numbered = [name for address in addresses for name in self._numbered(address)]
        addresses, listed = numbered, listed or numbered != list(addresses)
        exact = [each for each in addresses if listed and is_address(each) and names_object(each)]
        if len(addresses) == len(exact) == 1 and not self.exists(exact[0]):
            exact = []
        named = dict(zip(exact, self._store.entries(exact), strict=True))
        entries: list[Entry] = []
        roots = []
        for address in addresses:
            if address in named:
                entries.append(named[address])
            elif snapshot := self.snapshot(address):
                entries += snapshot.entries
            else:
                path = self.locate(address)
                roots.append(os.path.join(path, "") if _is_folder(path) else path)
                entries += self._objects_under(address, roots[-1], suffixes)
        entries = _ending(entries, suffixes)
        if not entries:
            raise ConfigError(f"No object under {addresses[0]} ends in {' or '.join(suffixes)}.")
        chosen = splits.chosen(
            [each.path for each in entries], roots, split or self._rules.split, objects=True
        )
        return list(itertools.compress(entries, chosen))

    def snapshot(self, item: str) -> Snapshot | None:
        """Returns the snapshot at this path, if it is one. Its files are pinned from now on."""
        snapshot = self._findings.snapshot(item, self.folder)
        if snapshot and item not in self._pinned:
            # Whoever can add a file to a folder could name it like the pattern that is served.
            if not self._rules.follow_links and ("*" in item or is_pattern(os.path.basename(item))):
                raise ConfigError(
                    f"{item} is a snapshot, but is named like a glob or a sharded name; rename it, "
                    "or set the option follow_links=true."
                )
            entries = [*snapshot.entries, *snapshot.beside]
            self._known |= dict.fromkeys(snapshot.absent) | {each.path: each for each in entries}
            local = (each for each in entries if not is_address(each.path))
            self._links.add_snapshot(snapshot.folders, local)
            self._pinned.add(item)
        return snapshot

    def options_to_open(self, paths: Sequence[str]) -> dict[str, object]:
        """Returns the options for opening some of the files anew, as if the user had named them."""
        self._trust.check([*paths, *addresses_in(self.options)])
        return {k: v for k, v in self.options.items() if k not in self._trust.withheld}

    @property
    def searched_folders(self) -> tuple[str, ...]:
        """The local folders in which files were found so far."""
        return tuple(self._links.searched)

    def beside(self, file: str, side_file: str) -> str:
        """Returns `side_file`, whose name was made from `file`, under the same rule for links."""
        self._links.add_beside(file, side_file)
        return side_file

    def found_in(self, folder: str, files: Sequence[str]) -> None:
        """Applies the rule for links to files that an index in `folder` names."""
        if not is_address(folder):
            self._links.add_found(folder, files)

    def names_below(self, folder: str) -> list[str]:
        """Lists all the files below a folder, which ends in a slash, by their names from there."""
        return sorted(self._tree(folder).names(folder, "", lambda _: True))

    def once(self, key: object, find: Callable[[], _T]) -> _T:
        """Returns what `find` gave the first time, also where a pickled source opens again."""
        if key not in self._findings.facts:
            self._findings.facts[key] = find()
        return cast(_T, self._findings.facts[key])

    def read(self, path: str, most_bytes: int) -> bytes:
        """Reads the start of a file, past the cache."""
        files = self.open([path], None, 0, mapped=False)
        size = min(most_bytes, int(files.sizes[0]))
        return files.read(0, [(0, size)])[0] if size else b""

    def locate(self, path: str) -> str:
        """Returns the full name of one file. Refuses a URL of a store that is not known."""
        return path if is_address(path) and kind_of(path) else locate(path, self.folder)

    def locate_item(self, item: str) -> str:
        """Returns the full name of a path as it was typed, perhaps with spaces around a URL."""
        return self.locate(item.strip() if is_address(item.strip()) else item)

    def exists(self, path: str) -> bool:
        """Whether there is a file with this full name."""
        if is_address(path):
            self._store.look_up([path])
        elif path not in self._known:
            if os.path.lexists(path):
                return True
            self._known[path] = None
        return self._known[path] is not None

    def look_up(self, addresses: Sequence[str]) -> None:
        """Asks a store about many objects at once, so that `exists` need not wait for each."""
        self._store.look_up(addresses)

    def holds(self, item: str, name: str) -> bool:
        """Whether `item`, as it was typed, is a folder with this file, or this folder `name/`."""
        path = os.path.join(self.locate_item(item), name)
        if path not in self._findings.markers:
            try:
                held = bool(self._some_names(path)) if name.endswith("/") else self.exists(path)
            except AuthError:  # S3 says that of a missing key to those who may not list
                held = False
            self._findings.markers[path] = held
        return self._findings.markers[path]

    def held_among(self, item: str, names: Sequence[str]) -> list[str]:
        """Returns the names that `item` holds. A store is asked about all of them at once."""
        folder, holds = self.locate_item(item), partial(self.holds, item)
        if is_address(folder):
            unknown = [n for n in names if os.path.join(folder, n) not in self._findings.markers]
            self._store.side_by_side(folder, holds, unknown)
        return list(filter(holds, names))

    def entries(self, paths: Sequence[str]) -> list[Entry]:
        """Returns the size and ETag of each file, all of which must exist."""
        if paths and is_address(paths[0]):
            return self._store.entries(paths)
        return list(map(Entry, paths, self._open_local(paths, mapped=False).sizes.tolist()))

    def open(
        self, paths: Sequence[str], cache_dir: str | None, cache_size: int, mapped: bool = True
    ) -> Files:
        """Opens files that are all on a disk, or all in one store."""
        examples = {scheme_of(path) if is_address(path) else "": path for path in reversed(paths)}
        if len(examples) > 1:
            raise ConfigError(
                f"These are not all on a disk or all in one store: {list_some(examples.values())}; "
                "make a dataset of each, and join them with shardwire.concat."
            )
        if not any(examples):
            return self._open_local(paths, mapped)
        from shardwire_server.storage.remote.files import RemoteFiles  # which imports asyncio

        cache = partial(disk_cache, cache_dir, cache_size)
        return RemoteFiles(self.entries(paths), partial(self._store.client, paths[0]), cache)

    def _look_up_tables(self, items: Sequence[str], search: Search) -> None:
        """Asks at once about all addresses that may be either a file or a folder."""
        addresses = [a for a in map(str.strip, items) if is_address(a) and not is_pattern(a)]
        self._store.look_up([a for a in addresses if has_suffix(a, search.of_folders)])

    def _is_whole(self, item: str, found: Found) -> bool:
        return bool(found.root) and found.root == os.path.join(self.locate_item(item), "")

    def _tree(self, path: str) -> StoreTree | DiskTree:
        return self._store if is_address(path) else self._disk

    def _numbered(self, address: str) -> list[str]:
        """Expands the brace ranges of an object's address, unless they are part of its key."""
        names = expand_braces(address, self.folder)
        if names != [address] and is_address(address) and kind_of(address).lists:
            with contextlib.suppress(AuthError):
                if self._store.under(address):
                    return [address]
        return names

    def _some_names(self, folder: str) -> list[str]:
        return self._tree(folder).some_names(folder)

    def _some_names_of_each(self, folders: Sequence[str]) -> Iterator[list[str]]:
        self._store.look_into(list(filter(is_address, folders)))
        return map(self._some_names, folders)

    def _find(self, item: str, search: Search) -> Found:
        if snapshot := self.snapshot(item):
            return Found([entry.path for entry in snapshot.entries])
        remote = is_address(item.strip())
        if not (found := self._findings.found.get((item, search))):
            path = self.locate_item(item)
            found = find(path, item, self._tree(path), search, self._hidden)
            if remote or found.root or "*" in item:  # the others follow from the text
                self._findings.found[item, search] = found
        if not remote and (root := searched_folder(item, self.folder, search.stars_only)):
            self._links.add_found(root, found.files)
        return found

    def _objects_under(self, address: str, path: str, suffixes: tuple[str, ...]) -> list[Entry]:
        folder = self._links.folder(path) if _is_folder(path) else None
        if (entries := self._findings.objects.get(address)) is None:
            if is_address(path):
                entries = self._store.objects(path)
            else:
                entries = self._disk.objects(path, self._hidden, folder, suffixes)
            if not entries:
                raise ConfigError(f"There is no object under {address}.")
            entries = _ending(entries, suffixes)
            if self._rules.split is None:
                splits.check_objects(address, [entry.path for entry in entries])
            self._findings.objects[address] = entries
            self._known |= {each.path: each for each in entries if each.path not in self._known}
        if folder:
            self._links.within |= {entry.path: folder for entry in entries}
        return entries

    def _open_local(self, paths: Sequence[str], mapped: bool) -> LocalFiles:
        files = LocalFiles(paths, mapped, self._links.within)
        for path, size in zip(paths, files.sizes.tolist(), strict=True):
            if (pinned := self._known.get(path)) and pinned.size != size:
                source = "snapshot" if self._pinned else "listing"
                raise DatasetChangedError(
                    f"{path} is {size:,} bytes, but its {source} says {pinned.size:,}."
                )
        return files


def _is_folder(path: str) -> bool:
    return not is_address(path) and os.path.isdir(path)


def _ending(entries: list[Entry], suffixes: tuple[str, ...]) -> list[Entry]:
    return [e for e in entries if e.path.lower().endswith(suffixes)] if suffixes else entries
