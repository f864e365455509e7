"""Finds and opens a dataset's files, on a disk or in a store.

It asks about each place once and remembers the answer, so a dataset sees one listing from the
moment its shards are counted to its last read.
"""

import contextlib
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from shardwire_protos.errors import AuthError, ConfigError, DatasetChangedError, list_some
from shardwire_protos.extras import require
from shardwire_protos.per_process import PerProcess
from shardwire_server import paths as local_paths
from shardwire_server.storage import snapshots
from shardwire_server.storage.disk_cache import disk_cache
from shardwire_server.storage.files import Files
from shardwire_server.storage.links import ServedFolder
from shardwire_server.storage.local import LocalFiles, files_below
from shardwire_server.storage.s3 import patterns
from shardwire_server.storage.s3.addresses import Entry, StoreOptions, is_s3, split

if TYPE_CHECKING:
    from shardwire_server.storage.s3.store import Store

_stores: PerProcess[dict[tuple[object, ...], "Store"]] = PerProcess()


class Places:
    """Relative paths start at `folder`. Without `follow_links`, a file that was found in a folder
    must really be there."""

    def __init__(self, folder: str, options: StoreOptions, follow_links: bool = True) -> None:
        self._folder, self._options, self._follow_links = folder, options, follow_links
        self._searched: dict[str, ServedFolder] = {}
        self._within: dict[str, ServedFolder] = {}
        self._known: dict[str, Entry | None] = {}
        self._listings: dict[str, list[Entry]] = {}
        self._snapshots: dict[str, snapshots.Snapshot | None] = {}

    def expand(
        self,
        paths: Sequence[str],
        suffixes: tuple[str, ...],
        nested: tuple[str, ...] = (),
        stars_only: bool = False,
    ) -> list[str]:
        """The files that `paths` name, in order. A folder stands for its files with `suffixes`."""
        files: list[str] = []
        for item in local_paths.split(paths, self._folder):
            if is_s3(item.strip()):
                files += patterns.expand(item.strip(), suffixes, nested, self._under, stars_only)
            elif snapshot := self.snapshot(item):
                files += (entry.path for entry in snapshot.entries)
            else:
                found = [
                    file
                    for path in local_paths.expand([item], self._folder, stars_only)
                    for file in local_paths.files_in(path, suffixes, nested)
                ]
                searched = local_paths.searched_folder(item, self._folder, stars_only)
                if searched and (folder := self._confining(searched)):
                    for file in found:
                        folder.check(file)
                        self._within[file] = folder
                files += found
        return files

    def objects(
        self, addresses: Sequence[str], listed: bool, suffixes: tuple[str, ...] = ()
    ) -> list[Entry]:
        """Every object that literal addresses, prefixes, folders and snapshots stand for.

        In a list an address names one object, unless it ends in a slash, or is alone and names
        none. Files without any of the `suffixes` will not be read, so they may be links.
        """
        exact = [a for a in addresses if listed and is_s3(a) and split(a)[1][-1:] not in ("", "/")]
        if len(addresses) == len(exact) == 1 and not self.exists(exact[0]):
            exact = []
        named = dict(zip(exact, self.entries(exact), strict=True))
        entries: list[Entry] = []
        for address in addresses:
            if is_s3(address):
                found = [named[address]] if address in named else self._under(address)
            elif snapshot := self.snapshot(address):
                found = snapshot.entries
            else:
                path = local_paths.locate(address, self._folder)
                if path not in self._listings:
                    folder = self._confining(path) if os.path.isdir(path) else None
                    self._listings[path] = files_below(path, folder, suffixes)
                    if folder:
                        self._within |= {entry.path: folder for entry in self._listings[path]}
                found = self._listings[path]
            if not found:
                raise ConfigError(f"There is no object under {address}.")
            entries += found
        return entries

    def snapshot(self, item: str) -> snapshots.Snapshot | None:
        """The snapshot at this path, if that is what it is. Its files are pinned from now on."""
        if item not in self._snapshots:
            path = None if is_s3(item) else local_paths.locate(item, self._folder)
            snapshot = self._snapshots[item] = snapshots.read(path) if path else None
            if snapshot:
                self._known |= {entry.path: entry for entry in snapshot.entries}
                self._confine_below(snapshot.folders, (entry.path for entry in snapshot.entries))
        return self._snapshots[item]

    @property
    def confined_folders(self) -> tuple[str, ...]:
        """The folders searched so far whose links must not leave them."""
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
        return path if is_s3(path) else local_paths.locate(path, self._folder)

    def exists(self, path: str) -> bool:
        if not is_s3(path):
            return os.path.lexists(path)
        self._look_up([path])
        return self._known[path] is not None

    def entries(self, paths: Sequence[str]) -> list[Entry]:
        """The size and ETag of each file, all of which must exist."""
        if not paths or not is_s3(paths[0]):
            sizes = LocalFiles(paths, mapped=False, within=self._within).sizes.tolist()
            return [Entry(path, size) for path, size in zip(paths, sizes, strict=True)]
        self._look_up(paths)
        entries = [entry for path in paths if (entry := self._known[path])]
        if len(entries) < len(paths):
            missing = [path for path in paths if not self._known[path]]
            with contextlib.suppress(AuthError):
                self._under(missing[0])  # only a listing says that it is the bucket that is missing
            raise ConfigError(f"There is no object {list_some(missing, 3)}.")
        return entries

    def open(
        self, paths: Sequence[str], cache_dir: str | None, cache_size: int, mapped: bool = True
    ) -> Files:
        remote = [path for path in paths if is_s3(path)]
        if not remote:
            return self._checked(LocalFiles(paths, mapped, self._within))
        if len(remote) < len(paths):
            local = next(path for path in paths if not is_s3(path))
            raise ConfigError(
                f"{local} is on a disk and {remote[0]} in a store; make a dataset of each, and "
                "join them with shardwire.concat."
            )
        entries = self.entries(paths)
        place = self._store().place
        from shardwire_server.storage.s3.files import S3Files

        return S3Files(entries, place, self._store, partial(disk_cache, cache_dir, cache_size))

    def _confining(self, path: str) -> ServedFolder | None:
        """None if the folder's links may lead anywhere."""
        if self._follow_links:
            return None
        path = os.path.join(path, "")
        if path not in self._searched:
            self._searched[path] = ServedFolder(path)
        return self._searched[path]

    def _confine_below(self, folders: Iterable[str], files: Iterable[str]) -> None:
        """Holds each file to the nearest of the folders above it."""
        served = {each.path: each for each in map(self._confining, folders) if each}
        for file in files if served else ():
            end = len(file)
            while (end := file.rfind("/", 0, end)) >= 0:
                if folder := served.get(file[: end + 1]):
                    self._within[file] = folder
                    break

    def _checked(self, files: LocalFiles) -> LocalFiles:
        for path, size in zip(files.paths, files.sizes.tolist(), strict=True):
            if (pinned := self._known.get(path)) and pinned.size != size:
                raise DatasetChangedError(
                    f"{path} is {size:,} bytes, but its snapshot says {pinned.size:,}."
                )
        return files

    def _under(self, prefix: str) -> list[Entry]:
        if prefix not in self._listings:
            store = self._store()
            self._listings[prefix] = store.run(store.list(prefix))
            for entry in self._listings[prefix]:
                if not self._known.get(entry.path):
                    self._known[entry.path] = entry
        return self._listings[prefix]

    def _look_up(self, addresses: Sequence[str]) -> None:
        unknown = [address for address in dict.fromkeys(addresses) if address not in self._known]
        if unknown:
            store = self._store()
            self._known |= zip(unknown, store.run(store.look_up(unknown)), strict=True)

    def _store(self) -> "Store":
        """Datasets with the same settings share their connections."""
        require("aiobotocore", "s3")
        from shardwire_server.storage.s3.store import Store

        variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        stores, key = _stores.get(dict), (self._options, *variables)
        return stores.get(key) or stores.setdefault(key, Store(self._options))
