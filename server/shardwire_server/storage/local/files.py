"""Files on a local or mounted disk.

Each is mapped once. Whatever the mapping cannot give, because the file was cut, the disk failed or
the system has run out of mappings, is read with plain calls, which say why.

A mapping shows later writes, so every read ends with a look at the file's status. That goes through
a handle, which follows the file when it is moved or deleted. A file with none must keep its path.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from shardwire_core.arrays import Bytes, Ints, distinct, groups, starts_of
from shardwire_core.errors import ConfigError, DatasetChangedError, UnavailableError, list_some
from shardwire_core.lazy import lazy
from shardwire_core.native import _loops
from shardwire_protos.fetch import InPlace
from shardwire_server.storage.files import sample_ranges
from shardwire_server.storage.local.handles import NO_HANDLE, Handles, lasting_name, path_of
from shardwire_server.storage.local.links import ServedFolder
from shardwire_server.storage.local.mapping import Mappings
from shardwire_server.storage.local.syscall_lock import SyscallLock

# Unmapped files get handles only up to this many, to leave some for those that are mapped.
_MOST_UNMAPPED_HANDLES = 16_384
_READING = os.O_RDONLY | os.O_NONBLOCK  # a pipe must not block


class _Identity(NamedTuple):
    name: int | str
    size: int
    modified: int
    changed: int  # which nobody can put back, but which a rename or a chmod moves too


class LocalFiles:
    """The `Files` of a disk. A path that is in `within` must not lead out of its folder there."""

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
        self._mappings, self._handles = Mappings(len(paths)), Handles(len(paths))
        # For each file, the last status at which it was found unchanged, and its sample's hash.
        self._sound = np.zeros((len(paths), 4), np.uint64)
        self._samples: dict[int, int] = {}
        self._stat_calls = SyscallLock()
        # For each file, a moment after which it was last found unchanged.
        self._moments, self._checked = itertools.count(1), np.zeros(len(paths), np.int64)
        self._identities = [
            self._map(file, within.get(path) if within else None) for file, path in enumerate(paths)
        ]

    def identity(self, file: int) -> str:
        return "/".join(map(str, (self.paths[file], *self._identities[file])))

    def read(self, file: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with self._reopened(file) as descriptor:
            pieces = [os.pread(descriptor, size, start) for start, size in ranges]
        if [len(piece) for piece in pieces] != [size for _, size in ranges]:
            raise self._changed(file, "was cut")
        if file not in self._samples and ranges == sample_ranges(self._identities[file].size):
            self._samples[file] = xxhash.xxh3_64_intdigest(b"".join(pieces))
        return pieces

    def gather(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        if not (self._mapped and self._mappings.gather(files, starts, sizes, out)):
            self._gather_by_reading(files, starts, sizes, out)

    def in_place(self, files: Ints, starts: Ints, sizes: Ints) -> InPlace | None:
        return self._mappings.in_place(files, starts, sizes, lambda: self.check_unchanged(files))

    def check_unchanged(self, files: Ints) -> None:
        if not self._mapped:  # plain reads check for themselves
            return
        files, came = distinct(files, len(self.paths)), next(self._moments)
        with self._stat_calls.held_for(len(files)):
            # What another thread has checked since this one came needs no second look.
            files, began = files[self._checked[files] < came], next(self._moments)
            self._check_each(files)
            self._checked[files] = began

    def _check_each(self, files: Ints) -> None:
        (paths, starts), sound = self._encoded_paths, self._sound.take(files, axis=0).ravel()
        same = _loops.same_status(self._handles.held[files], paths, starts[files], sound)
        if 0 in same:
            for file in files[~np.frombuffer(same, np.bool_)].tolist():
                with self._reopened(file):  # which takes a closer look
                    pass

    @lazy
    def _encoded_paths(self) -> tuple[bytes, Ints]:
        """The paths as the system takes them, back to back, and where each starts."""
        paths = [os.fsencode(path) + b"\0" for path in self.paths]
        return b"".join(paths), starts_of(np.array(list(map(len, paths)), np.int64))

    def _check_opened(self, file: int, descriptor: int, by_handle: bool) -> None:
        status, opened = os.fstat(descriptor), self._identities[file]
        now, before = _summary(status), self._sound[file].tolist()
        if now == before:
            return
        if not by_handle and now[0] != before[0]:
            same_name = lasting_name(descriptor, status) == opened.name
            if not same_name or status.st_ctime_ns != opened.changed:
                raise self._changed(file, "was replaced")
        if (status.st_size, status.st_mtime_ns) != (opened.size, opened.modified):
            how = "was cut" if status.st_size < opened.size else "was written to"
            raise self._changed(file, how)
        if file in self._samples:  # it was moved, linked or given a mode, or its time was put back
            pieces = (os.pread(descriptor, size, at) for at, size in sample_ranges(opened.size))
            if xxhash.xxh3_64_intdigest(b"".join(pieces)) != self._samples[file]:
                raise self._changed(file, "was written to")
        self._sound[file] = now

    def _map(self, file: int, folder: ServedFolder | None) -> _Identity:
        path = self.paths[file]
        try:
            descriptor = os.open(path, _READING)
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
            mapped = self._mapped and self._mappings.add(file, descriptor, status.st_size)
            self._hold(file, descriptor, mapped)
            self._sound[file] = _summary(status)
            name = lasting_name(descriptor, status)
            return _Identity(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        finally:
            os.close(descriptor)

    def _hold(self, file: int, descriptor: int, mapped: bool) -> None:
        if self._mapped or len(self.paths) <= _MOST_UNMAPPED_HANDLES:
            self._handles.add(file, descriptor)

    def _gather_by_reading(self, files: Ints, starts: Ints, sizes: Ints, out: Bytes) -> None:
        ranges = np.stack([starts, sizes, starts_of(sizes)[:-1]], axis=1)
        view = out.data
        for file, group in groups(files):
            with self._reopened(file) as descriptor:
                for start, size, at in ranges[group].tolist():
                    if os.preadv(descriptor, [view[at : at + size]], start) != size:
                        raise self._changed(file, "was cut")

    @contextlib.contextmanager
    def _reopened(self, file: int) -> Iterator[int]:
        try:
            descriptor, by_handle = self._open_again(file)
            try:
                yield descriptor
                self._check_opened(file, descriptor, by_handle)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise self._changed(file, "was deleted or moved") from None
            raise UnavailableError(
                f"Cannot read {self.paths[file]}: {error.strerror}.", shard=self.paths[file]
            ) from None

    def _open_again(self, file: int) -> tuple[int, bool]:
        """Returns a new descriptor, and whether it came from the file's handle."""
        if (handle := int(self._handles.held[file])) != NO_HANDLE:
            with contextlib.suppress(OSError):  # a network or FUSE mount may have dropped the inode
                return os.open(path_of(handle), _READING), True
        return os.open(self.paths[file], _READING), False

    def _changed(self, file: int, how: str) -> DatasetChangedError:
        return DatasetChangedError(
            f"{self.paths[file]} {how} after it was opened; restore it and start again.",
            shard=self.paths[file],
        )

    def _missing(self, first: str) -> ConfigError:
        missing = [path for path in self.paths if not os.path.exists(path)]
        if len(missing) <= 1:
            return ConfigError(f"The file {first} does not exist.")
        return ConfigError(
            f"{len(missing):,} of {len(self.paths):,} files do not exist: {list_some(missing, 3)}."
        )


def _summary(status: os.stat_result) -> list[int]:
    """Returns the numbers that `same_status` compares."""
    return [status.st_ino, status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64]
