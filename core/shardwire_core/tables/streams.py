"""Writes rows as Arrow streams, the form in which they travel and are cached."""

from collections.abc import Iterator

import pyarrow as pa


def serialized(batch: pa.RecordBatch) -> pa.Buffer:
    """Returns an Arrow stream of one batch."""
    buffer = pa.allocate_buffer(stream_size(batch))  # a growing one would copy it several times
    write_stream(batch, buffer)
    return buffer


def stream_size(batch: pa.RecordBatch) -> int:
    with pa.ipc.new_stream(counter := pa.MockOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return int(counter.size())


def write_stream(batch: pa.RecordBatch, out: pa.Buffer) -> None:
    """Writes an Arrow stream of one batch into a buffer of its `stream_size`."""
    with pa.ipc.new_stream(pa.FixedSizeBufferWriter(out), batch.schema) as writer:
        writer.write_batch(batch)


def row_streams(stream: bytes) -> Iterator[bytes]:
    """Yields each row of a stream of one batch as a stream of its own."""
    batch = pa.ipc.open_stream(stream).read_next_batch()
    return (serialized(batch.slice(at, 1)).to_pybytes() for at in range(len(batch)))
