"""Takes, stores and compares the digests of a dataset's files.

A file is known by its role and its shard's name without the folders that all shards share, so one
list of digests fits every copy of the dataset.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from shardwire.cli import signals
from shardwire.cli.terminal import progress
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.replacement import replace_with_lines
from shardwire_core.text import read_text
from shardwire_server.config.paths import is_address, short_names
from shardwire_server.formats.format import FileSet
from shardwire_server.storage.local.permissions import no_wider_than

VERSION = 2
_ROLES_OF_VERSION_1 = ("shard", "limits", "dictionary")
_VERSION_KEY = "shardwire_digests"
_CHUNK_BYTES = 1 << 20


class Key(NamedTuple):
    role: str  # "shard", or the role of one of the format's side files
    shard: str  # empty for a file that belongs to all shards

    def __str__(self) -> str:
        if self.role == "shard":
            return self.shard
        return f"the {self.role} file" + (f" of {self.shard}" if self.shard else "")


class Digest(NamedTuple):
    size: int
    sha256: str


class _Entry(msgspec.Struct):
    role: str
    shard: str
    size: int
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Expected(NamedTuple):
    digests: dict[Key, Digest]
    # Whether some come from version 1, which has none for masks, sidecars and _common_metadata.
    incomplete: bool

    def covers(self, key: Key) -> bool:
        return key in self.digests or key.role in _ROLES_OF_VERSION_1 or not self.incomplete


def files_of(found: FileSet) -> dict[Key, str]:
    """Returns the path of every file that the dataset's records depend on."""
    if not found.shards_are_files or any(map(is_address, found.shards)):
        raise ConfigError(
            "Digests are for shards on a disk; pin objects with `shardwire snapshot`."
        )
    names, files = short_names(found.shards), dict[Key, str]()
    for name, path in zip(names, found.shards, strict=True):
        if files.setdefault(Key("shard", name), path) != path:
            raise ConfigError(f"Two shards are both called {name} in UTF-8; rename one.")
    for role, side in found.side_files.items():
        paths: dict[str, set[str]] = {}  # a shard that is listed twice may have two
        for name, path in zip([""] if side.shared else names, side.paths, strict=True):
            if not side.optional or os.path.exists(path):
                paths.setdefault(name, set()).add(path)
        for name, distinct in paths.items():
            for number, path in enumerate(sorted(distinct), 1):
                files[Key(role if number == 1 else f"{role} {number}", name)] = path
    return files


def take(files: Mapping[Key, str], report: Callable[[object], None]) -> dict[Key, Digest]:
    """Hashes the files, and reports those that cannot be read."""
    found = {}
    with progress("Hashing", sum(map(os.path.getsize, files.values()))) as advance:
        for key, path in files.items():
            hashed, size = hashlib.sha256(), 0
            try:
                with open(path, "rb", buffering=0) as file:
                    before = os.fstat(file.fileno())
                    while chunk := file.read(_CHUNK_BYTES):
                        hashed.update(chunk)
                        size += len(chunk)
                        advance(len(chunk))
                    after = os.fstat(file.fileno())
                if (before.st_size, before.st_mtime_ns) == (size, after.st_mtime_ns):
                    found[key] = Digest(size, hashed.hexdigest())
                else:
                    report(f"{path} was written to while it was read.")
            except OSError as error:
                report(f"Cannot read {path}: {error.strerror}.")
    return found


def differences(
    expected: Mapping[Key, Digest], found: Mapping[Key, Digest], excused: Collection[Key]
) -> Iterator[str]:
    """Yields a sentence for each file that is changed, missing or extra."""
    lost = {key: digest for key, digest in expected.items() if key not in found}
    former_names = {digest: key for key, digest in lost.items()}
    for key, digest in found.items():
        if key not in expected:
            former = former_names.get(digest)
            hint = f", but holds the bytes of {former}" if former else ""
            yield f"extra: {key} has no digest{hint}."
        elif digest.size != expected[key].size:
            yield f"changed: {key} is {digest.size:,} bytes, but was {expected[key].size:,}."
        elif digest != expected[key]:
            yield f"changed: {key} has the same size, but other bytes."
    for key in lost:
        if key not in excused:
            yield f"missing: {key} has a digest, but was not found."


def load(paths: Sequence[Path]) -> Expected:
    """Reads the digests of several files together, such as one from each host."""
    digests: dict[Key, Digest] = {}
    incomplete = False
    for path in paths:
        try:
            document = json.loads(read_text(path))
            if (version := document[_VERSION_KEY]) not in (1, VERSION):
                raise ConfigError(
                    f"{path} has version {version!r}, but this release reads only up to {VERSION}."
                )
            entries = msgspec.convert(document["files"], list[_Entry])
        except (json.JSONDecodeError, msgspec.ValidationError, KeyError, TypeError, RecursionError):
            raise ConfigError(f"{path} is not a file of digests from --write-digests.") from None
        incomplete |= version == 1
        for key, digest in ((Key(e.role, e.shard), Digest(e.size, e.sha256)) for e in entries):
            if digests.setdefault(key, digest) != digest:
                raise ConfigError(f"{path} contradicts an earlier digest of {key}.")
    return Expected(digests, incomplete)


def check_writable(path: Path) -> None:
    """Refuses an output that has no folder, or is another kind of file."""
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists():
        head = b""
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(64)
        if _VERSION_KEY.encode() not in head:
            raise ConfigError(f"{path} exists and is no file of digests; choose another name.")


def save(path: Path, digests: Mapping[Key, Digest], sources: Collection[str]) -> None:
    """Replaces the file in one step. Each digest has a line of its own, for `diff`."""
    lines = ",\n".join(json.dumps(key._asdict() | each._asdict()) for key, each in digests.items())
    document = f'{{"{_VERSION_KEY}": {VERSION}, "files": [', lines, "]}"
    try:
        with signals.deferred():
            replace_with_lines(path, document, no_wider_than(sources, path.parent))
    except OSError as error:
        raise ShardwireError(f"Cannot write {path}: {error.strerror}.") from None
