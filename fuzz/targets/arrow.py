"""An Arrow file or stream, with its rows read in place or decoded, as its contents decide."""

import tempfile
from pathlib import Path

import pyarrow as pa

import shardwire
from fuzz.inputs import samples

_MOST_ROWS = 64
_ROWS = [{"n": 1, "text": "a", "items": [{"flag": True}]}, {"n": None, "text": "b", "items": None}]


def seeds() -> list[bytes]:
    table, found = pa.Table.from_pylist(_ROWS), []
    coded = table.set_column(1, "text", table["text"].dictionary_encode())
    for new in pa.ipc.new_stream, pa.ipc.new_file:
        for each in table, coded:
            with new(sink := pa.BufferOutputStream(), each.schema) as writer:
                writer.write_table(each)
            found.append(sink.getvalue().to_pybytes())
    return [*found, *samples("more/arrow/*.feather"), *samples("more/arrow/*/data-*.arrow")]


def run(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file.arrow")).write_bytes(data)
        with shardwire.open(path, cache_dir=folder, memory_cache_size=0, timeout=1) as source:
            rows = range(min(len(source), _MOST_ROWS))[::-1]
            assert len(source.get_batch(rows)) == len(rows)
