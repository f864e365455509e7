"""Freezes a listing in a file, so that servers agree on it however its source grows.

The file is JSON lines: a header with the version, the format and the count; from version 2 a line
of settings; then a line of path, size, ETag and key for each entry. Files below the snapshot's own
folder are written relative to it.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import msgspec

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.replacement import replace_with_lines
from shardwire_server.config.options import Name, Natural, Positive
from shardwire_server.config.paths import is_address
from shardwire_server.storage.files import Entry
from shardwire_server.storage.local.permissions import no_wider_than

VERSION = 2
_MARK = "shardwire_snapshot"
# Lenient, because a snapshot that went unnoticed would be served as a dataset of one object.
_START = re.compile(rf'(\s*(#|//|```).*\n)*[\s\[]*\{{[^{{}}]*"{_MARK}')
_START_BYTES = 512
_HEADER, _SETTINGS, _ENTRY = (
    "its version, format and count",
    "its settings",
    "[path, size, ETag, key]",
)

_Paths: TypeAlias = str | list[str]
_Line: TypeAlias = tuple[Name, Natural, str, str]


class _Version(msgspec.Struct):
    shardwire_snapshot: Positive


class _Header(_Version):
    format: str
    count: Positive
    folders: tuple[str, ...] = ()  # of version 1, which has no settings


class Snapshot(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: str
    entries: list[Entry]
    # Those that were searched, which links among the entries must not leave.
    folders: tuple[str, ...] = ()
    options: Mapping[str, object] = {}
    # The options that name files.
    path_options: Mapping[str, _Paths] = {}
    # The files that the records depend on besides the entries, and those that must stay unread.
    beside: tuple[Entry, ...] = ()
    absent: tuple[str, ...] = ()
    # Of each entry, if they come from a mix of token files.
    labels: tuple[str, ...] = ()


def write(path: str, snapshot: Snapshot) -> None:
    """Replaces `path` in one step. Only those who may read every listed file may read it."""
    folder = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    mode = no_wider_than((each.path for each in (*snapshot.entries, *snapshot.beside)), folder)
    header = {_MARK: VERSION, "format": snapshot.format, "count": len(snapshot.entries)}
    snapshot = _with_paths(snapshot, lambda each: _relative(each, folder))
    settings = {k: v for k, v in msgspec.structs.asdict(snapshot).items() if v}
    del settings["format"], settings["entries"]
    try:
        replace_with_lines(path, map(json.dumps, (header, settings, *snapshot.entries)), mode)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _with_paths(snapshot: Snapshot, change: Callable[[str], str]) -> Snapshot:
    def entries(old: Iterable[Entry]) -> list[Entry]:
        return [Entry(change(each.path), *each[1:]) for each in old]

    return msgspec.structs.replace(
        snapshot,
        entries=entries(snapshot.entries),
        folders=tuple(map(change, snapshot.folders)),
        path_options={
            key: change(value) if isinstance(value, str) else list(map(change, value))
            for key, value in snapshot.path_options.items()
        },
        beside=tuple(entries(snapshot.beside)),
        absent=tuple(map(change, snapshot.absent)),
    )


def _relative(path: str, folder: str) -> str:
    rest = path.removeprefix(folder).lstrip("/")
    return rest if path.startswith(folder) and ".." not in rest.split("/") else path


def read(path: str) -> Snapshot | None:
    """Reads a snapshot. Returns None if the file is none, or cannot be opened at all."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            start = file.read(_START_BYTES)
    except OSError:
        return None
    encoding = json.detect_encoding(start)
    if not _START.match(start.decode(encoding, "replace")):
        return None
    try:
        with open(path, encoding=encoding) as lines:
            return _parse(path, lines)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise CorruptDataError(f"The snapshot {path} is damaged: it is not {encoding}.") from None


def _parse(path: str, lines: Iterable[str]) -> Snapshot:
    header, snapshot = None, None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        expected = _ENTRY if snapshot else _SETTINGS if header else _HEADER
        try:
            value = json.loads(line)
            if snapshot:
                snapshot.entries.append(entry := Entry(*msgspec.convert(value, _Line)))
                _checked(entry.path)
            elif header:
                snapshot = _without_entries(header, msgspec.convert(value, dict))
            elif (version := msgspec.convert(value, _Version).shardwire_snapshot) <= VERSION:
                header = msgspec.convert(value, _Header)
                if version == 1:
                    snapshot = _without_entries(header, {"folders": header.folders})
        except (ValueError, RecursionError):
            raise CorruptDataError(
                f"The snapshot {path} is damaged: line {number:,} should hold {expected} as JSON."
            ) from None
        if not header:
            raise ConfigError(
                f"{path} is a snapshot of version {version}, but this shardwire reads up to "
                f"version {VERSION}; upgrade it."
            )
    count = header.count if header else 0
    if not snapshot or len(snapshot.entries) != count:
        raise CorruptDataError(
            f"The snapshot {path} lists {len(snapshot.entries) if snapshot else 0:,} files, but "
            f"its first line says {count:,}. Was it edited, or the copy cut short?"
        )
    folder = os.path.dirname(path)
    return _with_paths(snapshot, lambda p: p if is_address(p) else os.path.join(folder, p))


def _without_entries(header: _Header, settings: dict[str, object]) -> Snapshot:
    msgspec.convert(settings.get("beside", ()), tuple[_Line, ...])
    snapshot = msgspec.convert({**settings, "format": header.format, "entries": []}, Snapshot)
    if len(snapshot.labels) not in (0, header.count):
        raise ValueError("Each file has a label, or none has.")
    return _with_paths(snapshot, _checked)


def _checked(path: str) -> str:
    """Returns the path, or raises ValueError if no file or object can have it."""
    if is_address(path):
        path.encode()
    elif b"\0" in os.fsencode(path):
        raise ValueError("A path holds a zero byte.")
    return path
