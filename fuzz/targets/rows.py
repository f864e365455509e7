"""An Arrow stream in a table's reply. The first byte picks the schema that was described."""

import datetime
from decimal import Decimal

import pyarrow as pa

from fuzz.inputs import decoded, described, packed
from shardwire.records.tables import TableDecoder

_ROWS = 3
_MOMENTS = [datetime.datetime(2020, 1, 2, 3), None, datetime.datetime(1960, 1, 1)]
TABLES = [
    pa.record_batch({"label": [1, 2, 3], "text": ["a", None, "é"], "data": [b"", b"\xff", None]}),
    pa.record_batch(
        {
            "score": pa.array([0.5, None, -0.0], pa.float32()),
            "good": [True, False, None],
            "price": [Decimal("1.25"), None, Decimal("-3.00")],
            "day": pa.array(_MOMENTS).cast(pa.date32()),
            "at": pa.array(_MOMENTS, pa.timestamp("ms", "UTC")),
        }
    ),
    pa.record_batch(
        {
            "tags": [[1, 2], None, []],
            "point": [{"x": 1, "name": "a"}, None, {"x": None, "name": "b"}],
            "pairs": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
            "nothing": [[None], [], [None, None]],
        }
    ),
]
_DECODERS = [
    TableDecoder(described("rows", {"schema": table.schema.serialize().to_pybytes()}))
    for table in TABLES
]


def stream_of(batch: pa.RecordBatch, compression: str | None = None) -> bytes:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def seeds() -> list[bytes]:
    return [
        bytes([number]) + stream_of(table, compression)
        for number, table in enumerate(TABLES)
        for compression in (None, "zstd")
    ]


def run(data: bytes) -> None:
    if data:
        decoded(_DECODERS[data[0] % len(_DECODERS)], packed([data[1:]] + [b""] * (_ROWS - 1)))
