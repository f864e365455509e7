"""Reads a range of a source from end to end, as a task of Spark or Ray does."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwire.records.objects import Object
from shardwire.sources.source import Source

_CHUNK_BYTES = 4 << 20  # as stored: one message, with room to grow as it is decoded
_MOST_CHUNK_RECORDS = 4096  # bounds a chunk of records that compress very well


def stored_bytes(source: Source) -> float:
    """Returns the bytes that a record takes in its files, on average."""
    maps = [dataset.description.shard_map for dataset in source._view.datasets]
    return sum(each.size for each in maps) / max(1, sum(each.length for each in maps))


def chunks(source: Source, indices: range) -> Iterator[range]:
    size = max(1, min(int(_CHUNK_BYTES / max(1, stored_bytes(source))), _MOST_CHUNK_RECORDS))
    return (indices[start : start + size] for start in range(0, len(indices), size))


def columns(source: Source, indices: range) -> Iterator[dict[str, list[Any]]]:
    """Yields the records of each chunk, by column, fetched ahead."""
    with source._scan(chunks(source, indices)) as batches:
        for batch in batches:
            rows = [as_row(record) for record in batch]
            names = dict.fromkeys(name for row in rows for name in row)
            yield {name: [row.get(name) for row in rows] for name in names}


def as_row(record: Any) -> Mapping[str, Any]:
    """Names the columns of any record."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, Object):
        return {"bucket": record.bucket, "key": record.key, "data": record.data}
    return {"data" if isinstance(record, bytes) else "item": record}
