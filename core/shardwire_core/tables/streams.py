"""Writes rows as Arrow streams, the form in which they travel and are cached."""

from collections.abc import Iterator

import pyarrow as pa


def serialized(batch: pa.RecordBatch) -> pa.Buffer:
    """Returns an Arrow stream of one batch."""
    counter = pa.MockOutputStream()
    with pa.ipc.new_stream(counter, batch.schema) as writer:
        writer.write_batch(batch)
    buffer = pa.allocate_buffer(counter.size())  # a growing one would copy it several times
    with pa.ipc.new_stream(pa.FixedSizeBufferWriter(buffer), batch.schema) as writer:
        writer.write_batch(batch)
    return buffer


def row_streams(stream: bytes) -> Iterator[bytes]:
    """Yields each row of a stream of one batch as a stream of its own."""
    batch = pa.ipc.open_stream(stream).read_next_batch()
    return (serialized(batch.slice(at, 1)).to_pybytes() for at in range(len(batch)))
