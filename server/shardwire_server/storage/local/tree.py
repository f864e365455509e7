"""Lists the files below a folder on a disk."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from shardwire_core.errors import ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.local.links import ServedFolder
from shardwire_server.storage.search import Hidden, Kind, Search, Wanted


@dataclass(frozen=True)
class DiskTree:
    """The `Tree` of a disk, which follows links. If `lenient`, it passes over folders that it may
    not read, and goes round a loop of links for as long as the system lets it."""

    lenient: bool = False

    def kind(self, path: str, search: Search) -> Kind:
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, root: str, start: str, enter: Wanted) -> Iterator[str]:
        if os.path.isdir(root):
            yield from (name for name, _ in self._walk(root, enter) if name.startswith(start))

    def some_names(self, folder: str) -> list[str]:
        """Lists what is in a folder. Empty text stands for the folder itself, if it exists."""
        with contextlib.suppress(OSError):
            return ["", *os.listdir(folder)]
        return [""] if os.path.isdir(folder) else []

    def objects(
        self, path: str, hidden: Hidden, within: ServedFolder | None, suffixes: tuple[str, ...]
    ) -> list[Entry]:
        """Lists one file, or all at any depth below a folder in the byte order of their keys.

        Links to folders, and to files with any `suffixes`, must stay `within`.
        """

        def enter(name: str) -> bool:
            if hidden.keeps(name) and within and os.path.islink(folder := os.path.join(path, name)):
                within.check(folder)
            return hidden.keeps(name)

        found = []
        try:
            if not os.path.isdir(path):
                return [Entry(path, os.stat(path).st_size, key=os.path.basename(path))]
            for key, entry in self._walk(path, enter):
                if hidden.keeps(key):
                    if within and entry.is_symlink() and key.lower().endswith(suffixes or ""):
                        within.check(entry.path)
                    if stat.S_ISREG((status := entry.stat()).st_mode):
                        found.append(Entry(entry.path, status.st_size, key=key))
        except OSError as error:
            raise ConfigError(f"Cannot list {error.filename}: {error.strerror}.") from None
        return sorted(found, key=lambda entry: os.fsencode(entry.key))

    def _walk(self, root: str, enter: Wanted) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yields all but folders. A broken link stays in, to be named when it is opened."""
        folders: list[tuple[str, str, frozenset[tuple[int, int]]]] = [(root, "", frozenset())]
        for folder, prefix, parents in folders:
            try:
                status = os.stat(folder)
                with os.scandir(folder) as listed:
                    entries = list(listed)
            except OSError as error:
                if prefix and (self.lenient or prefix.endswith("lost+found/")):
                    continue
                advice = " To go without its files, set allow_partial=true." if prefix else ""
                raise ConfigError(f"Cannot list {folder}: {error.strerror}.{advice}") from None
            if (inode := (status.st_dev, status.st_ino)) in parents and not self.lenient:
                raise ConfigError(f"{folder} leads back to a folder above it; remove the link.")
            for entry in entries:
                name = prefix + entry.name
                if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    yield name, entry
                elif enter(name):
                    folders.append((entry.path, name + "/", parents | {inode}))
