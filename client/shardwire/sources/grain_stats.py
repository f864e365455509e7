"""Tells Grain's statistics about reads, in a process that has imported Grain.

Grain's hooks are private. They are looked up and never imported, and one that has gone or
changed costs only the statistics.
"""

import contextlib
import sys
from typing import Any

SOURCE_LABEL = "shardwire"


def record_read(records: list[Any], seconds: float) -> None:
    """Adds one read to Grain's metrics of bytes read and read time."""
    monitoring = sys.modules.get("grain._src.core.monitoring")
    if monitoring is None or not records:
        return
    with contextlib.suppress(Exception):
        monitoring.record_bytes_read_and_latency(
            SOURCE_LABEL,
            num_bytes=_size(records),
            latency_ns=int(seconds * 1e9),
            num_reads=1,  # Grain loops over this in Python, which would cost more than the read
        )


def record_stage(iterator: Any, batch: list[Any], seconds: float) -> None:
    """Adds a batch to the row of a `grain.DatasetIterator` in the execution summary."""
    with (
        contextlib.suppress(Exception),
        iterator._stats.record_self_time(offset_ns=int(seconds * 1e9)),
    ):
        iterator._stats.record_output_spec(batch)


def _size(records: list[Any]) -> int:
    if isinstance(records[0], bytes):
        return sum(map(len, records))
    # Grain's own estimate walks every value in Python, so one record stands for the batch.
    return len(records) * int(
        sys.modules["grain._src.core.tree_lib"].estimate_byte_size(records[0])
    )
