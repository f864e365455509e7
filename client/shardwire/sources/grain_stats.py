"""Tells Grain's statistics about reads, in a process that has imported Grain.

Grain's hooks are private. They are looked up and never imported, and one that has gone or
changed costs only the statistics.
"""

import contextlib
import sys
from typing import Any

SOURCE_LABEL = "shardwire"
_MONITORING = "grain._src.core.monitoring"


def record_read(records: list[Any], seconds: float) -> None:
    """Adds one read to Grain's metrics of bytes read and read time."""
    if records and _MONITORING in sys.modules:
        with contextlib.suppress(Exception):
            record_bytes(_size(records), seconds)


def record_bytes(size: int, seconds: float) -> None:
    """Does the same for a read whose size is known."""
    with contextlib.suppress(Exception):
        sys.modules[_MONITORING].record_bytes_read_and_latency(
            SOURCE_LABEL,
            num_bytes=size,
            latency_ns=int(seconds * 1e9),
            num_reads=1,  # Grain loops over this in Python, which would cost more than the read
        )


def record_stage(iterator: Any, batch: list[Any], seconds: float) -> None:
    """Adds a batch to the row of a `grain.DatasetIterator` in the execution summary."""
    try:  # the trainer waits for this, and `suppress` would be three more calls
        with (stats := iterator._stats).record_self_time(offset_ns=int(seconds * 1e9)):
            stats.record_output_spec(batch)
    except Exception:
        pass


def _size(records: list[Any]) -> int:
    if isinstance(records[0], bytes):
        return sum(map(len, records))
    # Grain's own estimate walks every value in Python, so one record stands for the batch.
    return len(records) * int(
        sys.modules["grain._src.core.tree_lib"].estimate_byte_size(records[0])
    )
