"""Opens Arrow files as a table: indexes their batches once, and reads Hugging Face's features."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwire_core.errors import ConfigError
from shardwire_core.progress import Advance
from shardwire_core.tables.types import fields_in
from shardwire_server.formats.arrow.file import END, ArrowFile
from shardwire_server.formats.arrow.in_place import InPlaceReader
from shardwire_server.formats.format import Opened, Part, Reader
from shardwire_server.formats.indexes import Emit, Notes, load_indexes
from shardwire_server.formats.tables.opening import open_table
from shardwire_server.formats.tables.rows import Shard
from shardwire_server.storage.files import Files, each_file

# The folder of such a file is a dataset's name, and no partition even if it is called `lr=0.1`.
_SAVED = re.compile(r"/data-\d{5,}-of-\d{5,}\.arrow\Z")
_FEATURES = b"huggingface"  # their key in a schema's metadata
_UNREAD = (pa.UnionType, pa.RunEndEncodedType, pa.ListViewType, pa.LargeListViewType)


def open_arrow(part: Part[Any], flat_tensors: bool, allow_partial: bool) -> Opened:
    files, every = part.open(part.paths), part.files.shards

    def header(at: int) -> ArrowFile:
        path, size = files.paths[at], int(files.sizes[at])
        return ArrowFile(path, size, lambda *span: files.read(at, [span])[0], not flat_tensors)

    def scan(at: int, emit: Emit, advance: Advance) -> Notes:
        done = 0
        for row in tables[at].scan(allow_partial):
            emit(np.array(row, np.int64))
            advance(max(0, row[END] - done))
            done = max(done, row[END])
        advance(int(files.sizes[at]) - done)
        return {}

    tables = each_file(files, header, part.host.progress)
    indexes = load_indexes(files, [f"arrow 1 {allow_partial}"] * len(tables), scan, part.host)
    for at, table in enumerate(tables):
        if count := int(indexes.counts[at]):
            table.use_index(np.frombuffer(indexes.files.read(at, [(0, 8 * count)])[0], "<i8"))
    held, features = {table.path: table for table in tables}, dict[str, object]()

    def open_file(path: str, size: int, read: Callable[[int, int], bytes]) -> ArrowFile:
        return held.get(path) or ArrowFile(path, size, read, not flat_tensors)

    def reconcile(seen: list[ArrowFile], read: Sequence[str] | None) -> None:
        for table in seen:
            _check_types(table, read)
        features["classes"] = _agreed_classes(seen, read)
        features["json"] = seen and _json_columns(seen[0])

    def in_place(shards: list[Shard], schema: pa.Schema, kept: Files | None) -> Reader | None:
        if not tables or not all(t.in_place and t.nodes == tables[0].nodes for t in tables):
            return None
        constants = {
            name: pa.array([shard.constants[name] for shard in shards], schema.field(name).type)
            for name in shards[0].constants.keys() & schema.names
        }
        return InPlaceReader(files, tables, constants, schema, kept)

    saved = all(map(_SAVED.search, every))
    opened = open_table(
        part,
        open_file,
        {"flat_tensors": flat_tensors},
        reconcile,
        files=files,
        constants={path: {} for path in every} if saved else None,
        in_place=in_place,
    )
    details = {
        k: json.dumps(value, sort_keys=True).encode() for k, value in features.items() if value
    }
    decoded = np.array([-1 if table.in_place else at for at, table in enumerate(tables)], np.int64)
    blocks = opened.blocks.renumbered(decoded)  # any run of the others can be read alone
    return replace(opened, details={**opened.details, **details}, blocks=blocks)


def _check_types(table: ArrowFile, read: Sequence[str] | None) -> None:
    for column in table.stored:
        for field in fields_in(column) if not read or column.name in read else ():
            if isinstance(field.type, _UNREAD):
                raise ConfigError(
                    f"The column {column.name!r} of {table.path} holds {field.type}, but unions, "
                    "run-end encoding and list views are not read. The option 'columns' can leave "
                    "it out."
                )


def _json_columns(table: ArrowFile) -> list[str]:
    """Returns the columns with JSON that Hugging Face would parse. pyarrow leaves it as text."""
    if _FEATURES not in (table.stored.metadata or {}):
        return []
    inner = ((column.name, field) for column in table.stored for field in fields_in(column))
    return sorted({name for name, field in inner if isinstance(field.type, pa.JsonType)})


def _agreed_classes(tables: list[ArrowFile], read: Sequence[str] | None) -> dict[str, list[str]]:
    """Refuses files in which one number stands for different classes."""
    agreed: dict[str, tuple[list[str], str]] = {}
    features = {(t.stored.metadata or {}).get(_FEATURES, b""): t.path for t in tables}
    for stored, path in features.items():
        for column, names in _classes(stored).items():
            if not read or column in read:
                known, first = agreed.setdefault(column, (names, path))
                if known != names:
                    raise ConfigError(
                        f"{first} and {path} give the column {column!r} different classes; open "
                        "each alone, and map their labels to one list."
                    )
    return {column: names for column, (names, _) in agreed.items()}


def _classes(stored: bytes) -> dict[str, list[str]]:
    """Finds the columns of class labels, or of lists of them, in Hugging Face's features."""
    found = {}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(stored)["info"]["features"].items():
            while isinstance(feature, list) or ("_type" in feature and "feature" in feature):
                feature = feature[0] if isinstance(feature, list) else feature["feature"]
            if feature.get("_type") == "ClassLabel" and feature.get("names"):
                found[column] = list(map(str, feature["names"]))
    return found
