"""Files on a local or mounted disk.

Each is mapped once and keeps no descriptor. Whatever the mapping cannot give, because the file was
cut, the disk failed or the system has run out of mappings, is read with plain calls, which say why.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from shardwire_protos.arrays import Bytes, Ints, any_of, distinct, starts_of
from shardwire_protos.checksum import record_hash
from shardwire_protos.errors import ConfigError, DatasetChangedError, UnavailableError, list_some
from shardwire_protos.packing import InPlace
from shardwire_server.storage.gather import gather, views
from shardwire_server.storage.known_hashes import KnownHashes
from shardwire_server.storage.links import ServedFolder
from shardwire_server.storage.mapping import Mappings, guarded
from shardwire_server.storage.quick_calls import QuickCalls
from shardwire_server.storage.readahead import Readahead, bring_in
from shardwire_server.storage.s3.addresses import Entry


class LocalFiles:
    """A path that is in `within` must not lead out of its folder there."""

    remote = False

    def __init__(
        self,
        paths: Sequence[str],
        mapped: bool = True,
        within: Mapping[str, ServedFolder] | None = None,
    ) -> None:
        self._mapped = mapped
        self.paths = paths
        self.sizes = np.zeros(len(paths), np.int64)
        self._mappings = Mappings(len(paths))
        self._readahead, self._hashes = Readahead(), KnownHashes()
        self._stat_calls = QuickCalls()
        # For each file, a moment after which it was last found unchanged.
        self._moments, self._checked = itertools.count(1), np.zeros(len(paths), np.int64)
        self._identities = [
            self._map(file, within.get(path) if within else None) for file, path in enumerate(paths)
        ]

    def identity(self, file: int) -> str:
        return "/".join(map(str, self._identities[file]))

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with self._reopened(file) as descriptor:
            pieces = [os.pread(descriptor, size, start) for start, size in ranges]
        if [len(piece) for piece in pieces] != [size for _, size in ranges]:
            raise self._changed(file, "was cut")
        return pieces

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        if self._usable(files):
            addresses = self._mappings.addresses[files] + starts
            mark = self._readahead.before(addresses, sizes)
            copied = gather(addresses, sizes, out)
            self._readahead.after(mark, len(out))
            if copied and self._usable(files):  # a mapping may have broken meanwhile
                return
        self._gather_by_reading(files, starts, sizes, out)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> InPlace | None:
        if self._readahead.cold or not (guarded() and self._usable(files)):
            return None
        addresses = self._mappings.addresses[files] + starts
        mark, records = self._readahead.before(addresses, sizes), views(addresses, sizes)
        bring_in(addresses, sizes)  # or a slow disk would stall a send, which locks its socket

        def hashes() -> list[int]:
            keys = self._hashes.keys(addresses, sizes)
            found, unknown = self._hashes.find(keys)
            for at in unknown.tolist():
                found[at] = record_hash(records[at])
            self._readahead.after(mark, int(sizes.sum()))
            if not self._usable(files):
                raise UnavailableError("A file could not be read through its mapping.")
            self.check_unchanged(files)
            if len(unknown):
                self._hashes.keep(keys[unknown], found[unknown])
            return cast(list[int], found.tolist())

        return InPlace(records, hashes)

    def check_unchanged(self, files: Ints) -> None:
        if not self._mapped:  # plain reads check for themselves
            return
        files, came = distinct(files, len(self.paths)), next(self._moments)
        with self._stat_calls.run(len(files)):
            # What another thread has checked since this one came needs no second look.
            files, began = files[self._checked[files] < came], next(self._moments)
            self._check_each(files)
            self._checked[files] = began

    def _check_each(self, files: Ints) -> None:
        paths, identities = self.paths, self._identities
        for file in files.tolist():
            try:
                status = os.stat(paths[file])
            except OSError:
                continue  # deleted: its mapping still holds the data that was opened
            inode, size, modified = identities[file]
            # Another inode is a new file under the old name, which leaves the mapping as it was.
            if (status.st_mtime_ns, status.st_size) != (modified, size) and status.st_ino == inode:
                raise self._changed(file, "was cut" if status.st_size < size else "was written to")

    def _usable(self, files: Ints) -> bool:
        unusable = ~self._mappings.usable
        return not (any_of(unusable) and any_of(unusable[files]))

    def _map(self, file: int, folder: ServedFolder | None) -> tuple[int, int, int]:
        path = self.paths[file]
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not block
        except FileNotFoundError:
            raise self._missing(path) from None
        except OSError as error:
            raise ConfigError(f"Cannot open {path}: {error.strerror}.") from None
        try:
            if folder:
                folder.check_opened(path, descriptor)
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
                raise ConfigError(f"{path} is {kind}, where a file was expected.")
            self.sizes[file] = status.st_size
            if self._mapped:
                self._mappings.add(file, descriptor, status.st_size)
            return _identity(status)
        finally:
            os.close(descriptor)

    def _gather_by_reading(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        order = np.argsort(files, kind="stable")
        ranges = np.stack([starts, sizes, starts_of(sizes)[:-1]], axis=1)
        view = out.data
        for group in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
            if not len(group):
                continue
            file = int(files[group[0]])
            with self._reopened(file) as descriptor:
                for start, size, at in ranges[group].tolist():
                    if os.preadv(descriptor, [view[at : at + size]], start) != size:
                        raise self._changed(file, "was cut")

    @contextlib.contextmanager
    def _reopened(self, file: int) -> Iterator[int]:
        try:
            descriptor = os.open(self.paths[file], os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
                if _identity(os.fstat(descriptor)) != self._identities[file]:
                    raise self._changed(file, "was replaced or written to")
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise self._changed(file, "was deleted") from None
            raise UnavailableError(f"Cannot read {self.paths[file]}: {error.strerror}.") from None

    def _changed(self, file: int, how: str) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.paths[file]} {how} after it was opened; restore it and start again."
        )

    def _missing(self, first: str) -> ConfigError:
        missing = [path for path in self.paths if not os.path.exists(path)]
        if len(missing) <= 1:
            return ConfigError(f"The file {first} does not exist.")
        return ConfigError(
            f"{len(missing):,} of {len(self.paths):,} files do not exist: {list_some(missing, 3)}."
        )


def files_below(
    path: str, within: ServedFolder | None = None, suffixes: tuple[str, ...] = ()
) -> list[Entry]:
    """Every file at any depth below a folder, in the byte order of their keys, or just one file.

    Names that start with a dot are left out. Links are followed, but those to folders, and to files
    with any `suffixes`, must stay `within`.
    """
    found = []
    folders: list[tuple[str, str, frozenset[tuple[int, int]]]] = [(path, "", frozenset())]
    try:
        if not os.path.isdir(path):
            return [Entry(path, os.stat(path).st_size, key=os.path.basename(path))]
        for folder, prefix, parents in folders:
            status = os.stat(folder)
            if (inode := (status.st_dev, status.st_ino)) in parents:
                raise ConfigError(f"{folder} leads back to a folder above it; remove the link.")
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if within and entry.is_symlink():
                        wanted = not suffixes or entry.name.lower().endswith(suffixes)
                        if wanted or entry.is_dir():
                            within.check(entry.path)
                    if entry.is_dir():
                        folders.append((entry.path, f"{prefix}{entry.name}/", parents | {inode}))
                    elif stat.S_ISREG((status := entry.stat()).st_mode):
                        found.append(Entry(entry.path, status.st_size, key=prefix + entry.name))
    except OSError as error:
        raise ConfigError(f"Cannot list {error.filename}: {error.strerror}.") from None
    return sorted(found, key=lambda entry: os.fsencode(entry.key))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
