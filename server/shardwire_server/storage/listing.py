"""Finds and opens a dataset's files, on a disk or in a store.

It asks about each place once and remembers the answer, so a dataset sees one listing from the
moment its shards are counted to its last read, also in another process.
"""

import contextlib
import itertools
import os
import pickle
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError, list_some
from shardwire_core.extras import require
from shardwire_core.per_process import PerProcess
from shardwire_server.config import paths as local_paths
from shardwire_server.config.options import parse
from shardwire_server.config.paths import is_address
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.storage import snapshots, splits
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files
from shardwire_server.storage.local import links
from shardwire_server.storage.local.files import LocalFiles
from shardwire_server.storage.local.links import ServedFolder
from shardwire_server.storage.options import SearchOptions, with_snapshots
from shardwire_server.storage.remote.addresses import Entry, StoreOptions, split
from shardwire_server.storage.remote.tree import StoreTree
from shardwire_server.storage.search import Disk, Found, Hidden, Search, find
from shardwire_server.storage.shard_sets import check_sets
from shardwire_server.storage.snapshots import Snapshot
from shardwire_server.storage.table_logs import check_no_log

if TYPE_CHECKING:
    from shardwire_server.storage.remote.store import Store

_stores: PerProcess[dict[tuple[object, ...], "Store"]] = PerProcess()


@dataclass
class Answers:
    """What a dataset has found out about its files. It travels with a pickled source."""

    found: dict[tuple[str, Search], Found] = field(default_factory=dict)
    objects: dict[str, list[Entry]] = field(default_factory=dict)
    snapshots: dict[str, Snapshot | None] = field(default_factory=dict)
    # Each file's size and ETag, where they are pinned. None is a file that was absent.
    known: dict[str, Entry | None] = field(default_factory=dict)
    checked: bool = False

    def snapshot(self, item: str, folder: str) -> Snapshot | None:
        if item not in self.snapshots:
            local = not is_address(item.strip())
            self.snapshots[item] = (
                snapshots.read(local_paths.locate(item, folder)) if local else None
            )
        return self.snapshots[item]


class Listing:
    """The files of a dataset. `options` are the given ones and those that its snapshots hold."""

    def __init__(self, spec: DatasetSpec, answers: Answers | None = None) -> None:
        self.spec, self.paths, self.folder = spec, spec.paths, spec.folder
        self._answers = answers = answers or Answers()
        self.options = with_snapshots(spec, lambda item: answers.snapshot(item, spec.folder))
        self._options = parse(self.options, StoreOptions)
        self._rules = rules = parse(self.options, SearchOptions)
        self._hidden = {False: Hidden.NONE, "markers": Hidden.MARKERS, True: Hidden.ALL}[
            rules.hidden
        ]
        self._known = answers.known
        self._disk = Disk(rules.allow_partial)
        self._tree = StoreTree(partial(_store, self._options), self._known, self._hidden)
        self._searched: dict[str, ServedFolder | None] = {}
        self._within: dict[str, ServedFolder] = {}
        self._searches: dict[str, Found] = {}
        self._pinned: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (self.spec, zlib.compress(pickle.dumps(self._answers), 1))

    def expand(
        self,
        paths: Sequence[str],
        suffixes: tuple[str, ...],
        nested: tuple[str, ...] = (),
        stars_only: bool = False,
    ) -> list[str]:
        """The files that `paths` name, in order. A folder stands for its files with `suffixes`."""
        search = Search(suffixes, nested, stars_only)
        items = local_paths.split(paths, self.folder)
        tables = [a for a in map(str.strip, items) if is_address(a) and a.lower().endswith(nested)]
        self._tree.look_up([a for a in tables if not local_paths.is_pattern(a)])  # all at once
        files = []
        for item in items:
            self._searches[item] = self._find(item, search)
            files += self._searches[item].files
        if self._rules.split in (None, splits.ALL) or not files:
            return files
        chosen = splits.chosen(files, splits.of_shards(files), self._rules.split)
        return list(itertools.compress(files, chosen))

    def check_found(self, shards: Sequence[str], of_table: bool) -> None:
        """Refuses shards that a folder or a glob has found, if they are not one whole dataset."""
        if self._answers.checked:
            return
        rules, kept = self._rules, set(shards)
        searches = {
            item: replace(found, files=[file for file in found.files if file in kept])
            for item, found in self._searches.items()
        }
        searched = {item: found.files for item, found in searches.items() if found.root}
        if of_table and not rules.ignore_log:
            check_no_log(itertools.chain(*searched.values()), self._names_in)
        if rules.split is None:
            for item, files in searched.items():
                splits.check_one(item.strip(), splits.of_shards(files))
        if not rules.allow_partial:
            check_sets(list(searches.values()))
        self._answers.checked = True

    def objects(
        self, addresses: Sequence[str], listed: bool, suffixes: tuple[str, ...] = ()
    ) -> list[Entry]:
        """Every object with any `suffixes` that addresses, prefixes, folders and snapshots name.

        In a list an address names one object, unless it ends in a slash, or is alone and names
        none. Files without the `suffixes` will not be read, so they may be links.
        """
        exact = [
            a for a in addresses if listed and is_address(a) and split(a)[1][-1:] not in ("", "/")
        ]
        if len(addresses) == len(exact) == 1 and not self.exists(exact[0]):
            exact = []
        named = dict(zip(exact, self.entries(exact), strict=True))
        entries: list[Entry] = []
        for address in addresses:
            if address in named:
                entries.append(named[address])
            elif snapshot := self.snapshot(address):
                entries += snapshot.entries
            else:
                entries += self._objects_under(address, suffixes)
        entries = _ending(entries, suffixes)
        if not entries:
            raise ConfigError(f"No object under {addresses[0]} ends in {' or '.join(suffixes)}.")
        if self._rules.split in (None, splits.ALL):
            return entries
        files = [entry.path for entry in entries]
        chosen = splits.chosen(files, splits.of_objects(files), self._rules.split)
        return list(itertools.compress(entries, chosen))

    def snapshot(self, item: str) -> Snapshot | None:
        """The snapshot at this path, if that is what it is. Its files are pinned from now on."""
        snapshot = self._answers.snapshot(item, self.folder)
        if snapshot and item not in self._pinned:
            # Whoever can add a file to a folder could name it like the pattern that is served.
            named_like_one = "*" in item or local_paths.is_pattern(os.path.basename(item))
            if named_like_one and not self._rules.follow_links:
                raise ConfigError(
                    f"{item} is a snapshot, but is named like a glob or a sharded name; rename it, "
                    f"or set the option {links.OPTION}=true."
                )
            entries = [*snapshot.entries, *snapshot.beside]
            self._known |= dict.fromkeys(snapshot.absent) | {each.path: each for each in entries}
            self._confine_below(snapshot.folders, entries)
            self._pinned.add(item)
        return snapshot

    @property
    def searched_folders(self) -> tuple[str, ...]:
        """The folders in which files were found so far."""
        return tuple(self._searched)

    def beside(self, file: str, side_file: str) -> str:
        """Returns `side_file`, whose name was made from `file`, and holds it to the same rule."""
        if folder := self._within.get(file):
            if not side_file.startswith(folder.path):  # above a partition that is served alone
                folder = ServedFolder(os.path.dirname(side_file))
            self._within[side_file] = folder
        return side_file

    def locate(self, path: str) -> str:
        """The full name of one file."""
        return path if is_address(path) else local_paths.locate(path, self.folder)

    def exists(self, path: str) -> bool:
        if is_address(path):
            self._tree.look_up([path])
        elif path not in self._known:
            if os.path.lexists(path):
                return True
            self._known[path] = None
        return self._known[path] is not None

    def entries(self, paths: Sequence[str]) -> list[Entry]:
        """The size and ETag of each file, all of which must exist."""
        if not paths or not is_address(paths[0]):
            sizes = self._checked(LocalFiles(paths, mapped=False, within=self._within)).sizes
            return [Entry(path, size) for path, size in zip(paths, sizes.tolist(), strict=True)]
        entries = [entry for entry in self._tree.look_up(paths) if entry]
        if len(entries) < len(paths):
            missing = [path for path in paths if not self._known[path]]
            with contextlib.suppress(AuthError):
                self._tree.under(missing[0])  # only a listing says that the bucket is missing
            raise ConfigError(f"There is no object {list_some(missing, 3)}.")
        return entries

    def open(
        self, paths: Sequence[str], cache_dir: str | None, cache_size: int, mapped: bool = True
    ) -> Files:
        remote = [path for path in paths if is_address(path)]
        if not remote:
            return self._checked(LocalFiles(paths, mapped, self._within))
        if len(remote) < len(paths):
            local = next(path for path in paths if not is_address(path))
            raise ConfigError(
                f"{local} is on a disk and {remote[0]} in a store; make a dataset of each, and "
                "join them with shardwire.concat."
            )
        entries, store = self.entries(paths), partial(_store, self._options)
        place = store().place
        from shardwire_server.storage.remote.files import S3Files

        return S3Files(entries, place, store, partial(disk_cache, cache_dir, cache_size))

    def _find(self, item: str, search: Search) -> Found:
        if snapshot := self.snapshot(item):
            return Found([entry.path for entry in snapshot.entries])
        remote = is_address(item.strip())
        if not (found := self._answers.found.get((item, search))):
            path = item.strip() if remote else self.locate(item)
            if remote and not path.startswith("s3://"):
                raise ConfigError(
                    f"{item.strip()} is a URL, but only paths and s3:// addresses can be read."
                )
            found = find(path, item, self._tree if remote else self._disk, search, self._hidden)
            if remote or found.root or "*" in item:  # the others follow from the text
                self._answers.found[item, search] = found
        if not remote:
            searched = local_paths.searched_folder(item, self.folder, search.stars_only)
            if searched and (folder := self._confining(searched)):
                for file in found.files:
                    folder.check(file)
                    self._within[file] = folder
        return found

    def _objects_under(self, address: str, suffixes: tuple[str, ...]) -> list[Entry]:
        path = self.locate(address)
        folder = self._confining(path) if not is_address(path) and os.path.isdir(path) else None
        if (entries := self._answers.objects.get(path)) is None:
            if is_address(path):
                entries = self._tree.objects(path)
            else:
                entries = self._disk.objects(path, self._hidden, folder, suffixes)
            if not entries:
                raise ConfigError(f"There is no object under {address}.")
            entries = _ending(entries, suffixes)
            if self._rules.split is None:
                splits.check_one(address, splits.of_objects([entry.path for entry in entries]))
            self._answers.objects[path] = entries
            self._known |= {each.path: each for each in entries if each.path not in self._known}
        if folder:
            self._within |= {entry.path: folder for entry in entries}
        return entries

    def _names_in(self, folder: str) -> list[str]:
        if is_address(folder):
            return self._tree.some_names(folder)
        if not os.path.isdir(folder):
            return []
        with contextlib.suppress(OSError):
            return ["", *os.listdir(folder)]
        return [""]  # which stands for the folder itself

    def _confining(self, path: str) -> ServedFolder | None:
        """None if the folder's links may lead anywhere."""
        path = os.path.join(path, "")
        if path not in self._searched:
            self._searched[path] = None if self._rules.follow_links else ServedFolder(path)
        return self._searched[path]

    def _confine_below(self, folders: Iterable[str], entries: Iterable[Entry]) -> None:
        """Holds each file to the nearest of the folders above it, or else to its own."""
        served = {os.path.join(each, ""): self._confining(each) for each in folders}
        for file, _, _, key in () if self._rules.follow_links else entries:
            if is_address(file):
                continue
            end, folder = len(file), None
            while served and not folder and (end := file.rfind("/", 0, end)) >= 0:
                folder = served.get(file[: end + 1])
            own = file.removesuffix(key) if file.endswith(f"/{key}") else os.path.dirname(file)
            if folder := folder or self._confining(own):
                self._within[file] = folder

    def _checked(self, files: LocalFiles) -> LocalFiles:
        for path, size in zip(files.paths, files.sizes.tolist(), strict=True):
            if (pinned := self._known.get(path)) and pinned.size != size:
                source = "snapshot" if self._pinned else "listing"
                raise DatasetChangedError(
                    f"{path} is {size:,} bytes, but its {source} says {pinned.size:,}."
                )
        return files


def _restored(spec: DatasetSpec, answers: bytes) -> Listing:
    return Listing(spec, pickle.loads(zlib.decompress(answers)))


def _ending(entries: list[Entry], suffixes: tuple[str, ...]) -> list[Entry]:
    return [e for e in entries if e.path.lower().endswith(suffixes)] if suffixes else entries


def _store(options: StoreOptions) -> "Store":
    """Datasets with the same settings share their connections."""
    require("aiobotocore", "s3")
    from shardwire_server.storage.remote.store import Store

    variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    stores, key = _stores.get(dict), (options, *variables)
    return stores.get(key) or stores.setdefault(key, Store(options))
