"""Freezes a listing in a file, so that servers agree on it however its source grows.

The file is JSON lines: a header with the version, the format and the count, then a line of path,
size, ETag and key for each entry. Files below the snapshot's own folder are written relative to it.
"""

import json
import os
from dataclasses import dataclass

from shardwire_protos.errors import ConfigError, CorruptDataError
from shardwire_server.storage.s3.addresses import Entry, is_s3

VERSION = 1
_MARK = "shardwire_snapshot"


@dataclass(frozen=True)
class Snapshot:
    format: str
    entries: list[Entry]


def write(path: str, snapshot: Snapshot) -> None:
    """Replaces `path` in one step."""
    folder = os.path.dirname(os.path.abspath(path)) + "/"
    partial = f"{path}.{os.getpid()}.partial"
    header = {_MARK: VERSION, "format": snapshot.format, "count": len(snapshot.entries)}
    try:
        with open(partial, "w", encoding="ascii") as file:
            print(json.dumps(header), file=file)
            for entry in snapshot.entries:
                print(json.dumps([entry.path.removeprefix(folder), *entry[1:]]), file=file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.lexists(partial):
            os.unlink(partial)


def read(path: str) -> Snapshot | None:
    """None if the file is no snapshot, or cannot be read at all."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            if not file.peek(64).removeprefix(b"\xef\xbb\xbf").startswith(b'{"' + _MARK.encode()):
                return None
            lines = (json.loads(line) for line in file if line.strip())
            header = next(lines)
            if header[_MARK] != VERSION:
                raise ConfigError(
                    f"{path} is a snapshot of version {header[_MARK]}; upgrade shardwire."
                )
            entries = [_entry(os.path.dirname(path), *line) for line in lines]
            count, format = header["count"], str(header["format"])
    except OSError:
        return None
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CorruptDataError(f"The snapshot {path} is damaged ({error}).") from None
    if len(entries) != count or not entries:
        raise CorruptDataError(
            f"The snapshot {path} lists {len(entries):,} of {count} files. Was the copy cut short?"
        )
    return Snapshot(format, entries)


def _entry(folder: str, path: object, size: object, etag: object, key: object) -> Entry:
    if not (isinstance(path, str) and isinstance(etag, str) and isinstance(key, str)):
        raise TypeError("a name is not text")
    if not isinstance(size, int) or not 0 <= size < 1 << 62:
        raise TypeError("a size is not a number of bytes")
    return Entry(path if is_s3(path) else os.path.join(folder, path), size, etag, key)
