"""Freezes a listing in a file, so that servers agree on it however its source grows.

The file is JSON lines: a header with the version, the format and the count, then a line of path,
size, ETag and key for each entry. Files below the snapshot's own folder are written relative to it.
If it was taken with `follow_links` off, the header also names the folders that were searched.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardwire_protos.errors import ConfigError, CorruptDataError
from shardwire_server.storage.s3.addresses import Entry, is_s3

VERSION = 1
_MARK = "shardwire_snapshot"
# Lenient, because a snapshot that went unnoticed would be served as a dataset of one object.
_START = re.compile(rf'(\s*(#|//|```).*\n)*[\s\[]*\{{[^{{}}]*"{_MARK}')
_START_BYTES = 512


@dataclass(frozen=True)
class Snapshot:
    format: str
    entries: list[Entry]
    folders: tuple[str, ...] = ()


def write(path: str, snapshot: Snapshot) -> None:
    """Replaces `path` in one step."""
    folder = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    partial = f"{path}.{os.getpid()}.partial"
    header = {_MARK: VERSION, "format": snapshot.format, "count": len(snapshot.entries)}
    if snapshot.folders:
        header["folders"] = [_relative(each, folder) for each in snapshot.folders]
    try:
        with open(partial, "w", encoding="ascii") as file:
            print(json.dumps(header), file=file)
            for entry in snapshot.entries:
                print(json.dumps([_relative(entry.path, folder), *entry[1:]]), file=file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.lexists(partial):
            os.unlink(partial)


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
    folder = os.path.dirname(path)
    format, count, entries = "", 0, []
    folders: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            value = None
        if count and (entry := _entry(folder, value)):
            entries.append(entry)
        elif not count and (header := _header(path, value)):
            format, count, folders = header
        else:
            expected = "[path, size, ETag, key]" if count else "its version, format and count"
            raise CorruptDataError(
                f"The snapshot {path} is damaged: line {number:,} should hold {expected} as JSON."
            )
    if len(entries) != count:
        raise CorruptDataError(
            f"The snapshot {path} lists {len(entries):,} files, but its first line says {count:,}. "
            "Was it edited, or the copy cut short?"
        )
    return Snapshot(format, entries, tuple(os.path.join(folder, each) for each in folders))


def _header(path: str, value: object) -> tuple[str, int, list[str]] | None:
    if not isinstance(value, dict) or type(version := value.get(_MARK)) is not int:
        return None
    if version > VERSION:
        raise ConfigError(
            f"{path} is a snapshot of version {version}, but this shardwire reads version "
            f"{VERSION}; upgrade it."
        )
    format, count = value.get("format"), value.get("count")
    folders = value.get("folders", [])
    if not isinstance(folders, list) or not all(map(_is_path, folders)):
        return None
    if version == VERSION and isinstance(format, str) and type(count) is int and count > 0:
        return format, count, folders
    return None


def _entry(folder: str, value: object) -> Entry | None:
    if not isinstance(value, list) or list(map(type, value)) != [str, int, str, str]:
        return None
    path, size, etag, key = value
    if not 0 <= size < 1 << 62:
        return None
    if not is_s3(path):
        usable = path and _is_path(path)
        return Entry(os.path.join(folder, path), size, etag, key) if usable else None
    try:
        path.encode()
    except UnicodeEncodeError:
        return None
    return Entry(path, size, etag, key)


def _is_path(value: object) -> bool:
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False
