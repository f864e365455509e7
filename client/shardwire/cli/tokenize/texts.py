"""Reads the text of each record, whatever kind of record it is."""

import contextlib
import json
import os
from collections.abc import Callable, Generator, Mapping
from reprlib import repr as brief
from typing import Any

import webencodings

import shardwire
from shardwire.records.examples import parse_example
from shardwire.records.objects import Object
from shardwire.sources.scan import chunks
from shardwire_core.errors import ConfigError, CorruptDataError, list_some
from shardwire_core.lazy import lazy
from shardwire_server.config.options import names
from shardwire_server.config.paths import is_address
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.choice import choose_format
from shardwire_server.formats.snapshot import take_snapshot
from shardwire_server.storage.listing import Listing

_DEFAULT_COLUMN = "text"
_OF_OPEN = {"cache_dir", "cache_size", "memory_cache_size", "timeout"}  # no format knows these


class _NoTextError(Exception):
    """Its message ends a sentence that starts with the record."""


class Texts:
    def __init__(
        self, paths: list[str], options: dict[str, Any], column: str | None, allow_pickle: bool
    ) -> None:
        given = paths if paths[1:] else paths[0]
        own = {key: value for key, value in options.items() if key not in _OF_OPEN}
        listing = Listing(spec_from_value({**own, "paths": given}))
        self._column, self._column_given = column or _DEFAULT_COLUMN, bool(column)
        if "columns" in names(choose_format(listing).options):  # so that no other is decoded
            options = {"columns": [self._column], **options}
        snapshot = take_snapshot(listing)
        entries = [*snapshot.entries, *snapshot.beside]
        self.files = [entry.path for entry in entries]
        # Taken first, so that a file which changes meanwhile is not taken for unchanged later.
        versions = [(e.size, e.etag, e.key, _written_at(e.path)) for e in entries]
        self.source = shardwire.open(given, allow_pickle=allow_pickle, **options)
        # Differs whenever the texts may. A fingerprint alone misses an edit that keeps lengths.
        self.identity = [self.source.fingerprint, versions, snapshot.options, column]
        if not len(self.source):
            raise ConfigError(f"There are no records to tokenize in {list_some(paths)}.")

    def read(self, records: range) -> Generator[str, None, None]:
        with self.source._scan(chunks(self.source, records)) as batches:
            every = (record for batch in batches for record in batch)
            for index, record in zip(records, every, strict=True):
                try:
                    yield self._text_of(record)
                except _NoTextError as fault:
                    raise CorruptDataError(f"{self.name(index)} {fault}.", index=index) from None

    def name(self, index: int) -> str:
        [origin] = self.source.locate(index)
        return f"Record {index} (record {origin.record} of {origin.file}, counting from 0)"

    def _text_of(self, record: Any) -> str:
        if isinstance(record, (bytes, Object)):
            record = self._parse(_bytes_of(record))
        if isinstance(record, (dict, Mapping)):  # the first is far quicker to check
            if self._column not in record:
                found = list_some(map(repr, record), 10) or "nothing"
                raise _NoTextError(f"has no {self._column!r}, but {found}; see --column")
            record, what = record[self._column], f"has a {self._column!r} that is"
        elif self._column_given:
            raise _NoTextError(f"is {brief(record)}, which has no {self._column!r}")
        else:
            what = "is"
        if isinstance(record, bytes):
            return _decoded(record)
        if not isinstance(record, str):
            raise _NoTextError(f"{what} {'null' if record is None else brief(record)}, not text")
        try:
            record.isascii() or record.encode()
        except UnicodeEncodeError as error:
            raise _NoTextError(f"has half a surrogate pair at character {error.start:,}") from None
        return record

    @lazy
    def _parse(self) -> Callable[[bytes], Any]:
        """Chooses by the first record that is not blank, so that all are read in the same way."""
        with self.source._scan(chunks(self.source, range(len(self.source)))) as batches:
            every = (record for batch in batches for record in batch)
            stored = (record for record in every if isinstance(record, bytes | Object))
            first = next((record for record in stored if _bytes_of(record).strip()), b"")
        if isinstance(first, Object) and not self._column_given:
            return bytes
        for parse in _json_object, _example:
            with contextlib.suppress(_NoTextError):
                if parse(_bytes_of(first)):
                    return parse
        return _json_object if self._column_given else bytes


def _written_at(path: str) -> int:
    return 0 if is_address(path) else os.stat(path).st_mtime_ns


def _bytes_of(record: bytes | Object) -> bytes:
    return record.data if isinstance(record, Object) else record


def _decoded(data: bytes) -> str:
    try:
        return str(webencodings.decode(data, "utf-8", "strict")[0])
    except UnicodeDecodeError as error:
        raise _NoTextError(f"is not UTF-8 at byte {error.start:,}") from None


def _json_object(data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    raise _NoTextError(f"is {brief(data)}, not a JSON object")


def _example(data: bytes) -> dict[str, Any]:
    try:
        features = parse_example(data)
    except CorruptDataError:
        raise _NoTextError("is not a tf.train.Example") from None
    return {name: value[0] if len(value) == 1 else value for name, value in features.items()}
