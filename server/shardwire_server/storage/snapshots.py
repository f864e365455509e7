"""Freezes a listing in a file, so that servers agree on it however its source grows.

The file is JSON lines: a header with the version, the format and the count; from version 2 a line
of settings; then a line of path, size, ETag and key for each entry. Files below the snapshot's own
folder are written relative to it.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_server.config.paths import is_address
from shardwire_server.storage.local.permissions import no_wider_than
from shardwire_server.storage.remote.addresses import Entry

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
_KINDS: dict[str, type] = {
    **dict.fromkeys(("options", "path_options"), dict),
    **dict.fromkeys(("folders", "beside", "absent", "labels"), list),
}

_Paths: TypeAlias = str | list[str]


@dataclass(frozen=True)
class Snapshot:
    format: str
    entries: list[Entry]
    # Those that were searched, which links among the entries must not leave.
    folders: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    # The options that name files.
    path_options: Mapping[str, _Paths] = field(default_factory=dict)
    # The files that the records depend on besides the entries, and those that must stay unread.
    beside: tuple[Entry, ...] = ()
    absent: tuple[str, ...] = ()
    # Of each entry, if they come from a mix of token files.
    labels: tuple[str, ...] = ()


def write(path: str, snapshot: Snapshot) -> None:
    """Replaces `path` in one step. Only those who may read every listed file may read it."""
    folder = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    partial = f"{path}.{os.getpid()}.partial"
    mode = no_wider_than((each.path for each in (*snapshot.entries, *snapshot.beside)), folder)
    header = {_MARK: VERSION, "format": snapshot.format, "count": len(snapshot.entries)}
    snapshot = _with_paths(snapshot, lambda each: _relative(each, folder))
    settings = {key: getattr(snapshot, key) for key in _KINDS if getattr(snapshot, key)}
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="ascii") as file:
            for line in header, settings, *snapshot.entries:
                print(json.dumps(line), file=file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.lexists(partial):
            os.unlink(partial)


def _with_paths(snapshot: Snapshot, change: Callable[[str], str]) -> Snapshot:
    def entries(old: Iterable[Entry]) -> list[Entry]:
        return [Entry(change(each.path), *each[1:]) for each in old]

    return replace(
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
    """None if the file is no snapshot, or cannot be opened at all."""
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
    expected, header, snapshot = _HEADER, dict[str, Any](), None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
            if snapshot:
                snapshot.entries.append(_entry(value))
            elif header:
                snapshot = _settings(header, value)
            else:
                header = _header(path, value)
                if header[_MARK] == 1:
                    snapshot = _settings(header, {"folders": header.get("folders", [])})
        except ConfigError:
            raise
        except (ValueError, RecursionError):
            raise CorruptDataError(
                f"The snapshot {path} is damaged: line {number:,} should hold {expected} as JSON."
            ) from None
        expected = _ENTRY if snapshot else _SETTINGS
    if not snapshot or len(snapshot.entries) != header["count"]:
        raise CorruptDataError(
            f"The snapshot {path} lists {len(snapshot.entries) if snapshot else 0:,} files, but "
            f"its first line says {header.get('count', 0):,}. Was it edited, or the copy cut short?"
        )
    folder = os.path.dirname(path)
    return _with_paths(
        snapshot, lambda each: each if is_address(each) else os.path.join(folder, each)
    )


def _header(path: str, value: Any) -> dict[str, Any]:
    _require(isinstance(value, dict) and type(value.get(_MARK)) is int and value[_MARK] > 0)
    if value[_MARK] > VERSION:
        raise ConfigError(
            f"{path} is a snapshot of version {value[_MARK]}, but this shardwire reads up to "
            f"version {VERSION}; upgrade it."
        )
    _require(isinstance(value.get("format"), str))
    _require(type(value.get("count")) is int and value["count"] > 0)
    return dict(value)


def _settings(header: Mapping[str, Any], value: Any) -> Snapshot:
    """A snapshot that still lacks its entries."""
    _require(isinstance(value, dict) and all(type(value[key]) is _KINDS.get(key) for key in value))
    value = {key: value.get(key, kind()) for key, kind in _KINDS.items()}
    named = [each if isinstance(each, list) else [each] for each in value["path_options"].values()]
    _require(
        all(_is_path(p) for paths in (value["folders"], value["absent"], *named) for p in paths)
    )
    _require(list(map(type, value["labels"])) == [str] * len(value["labels"]))
    _require(len(value["labels"]) in (0, header["count"]))
    return Snapshot(
        header["format"],
        [],
        tuple(value["folders"]),
        value["options"],
        value["path_options"],
        tuple(map(_entry, value["beside"])),
        tuple(value["absent"]),
        tuple(value["labels"]),
    )


def _entry(value: Any) -> Entry:
    _require(isinstance(value, list) and list(map(type, value)) == [str, int, str, str])
    _require(value[0] and _is_path(value[0]) and 0 <= value[1] < 1 << 62)
    return Entry(*value)


def _is_path(value: object) -> bool:
    """Raises a ValueError for text that cannot be encoded."""
    if isinstance(value, str) and is_address(value):
        return bool(value.encode())
    return isinstance(value, str) and b"\0" not in os.fsencode(value)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
