"""`shardwire bench`: measures what this link and these servers deliver to one client.

Both measures read shuffled records through the public API, as a training job would.
"""

import random
import statistics
import time
from typing import TYPE_CHECKING, Annotated

import shardwire
from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.flags import flag, positive_seconds
from shardwire.cli.terminal import progress, rate, say
from shardwire_core.errors import ConfigError
from shardwire_core.text import counted, in_units

if TYPE_CHECKING:
    from shardwire import Source

# Enough single reads for a 99th percentile. A slow link gets fewer, to end in time.
SINGLE_READS = 1000
# The default batch: a usual one, unless the records are so large that it would fill the memory.
BATCH_RECORDS = 256
BATCH_BYTES = 16 << 20


def bench(
    endpoints: flags.Endpoints,
    dataset: flags.Dataset = None,
    batch_size: Annotated[
        int | None,
        flag("--batch-size N", "Records in a batch: 256, or what fits 16 MiB.", of="bench", min=1),
    ] = None,
    seconds: Annotated[
        float,
        flag("--seconds S", "The time for each measure.", of="bench", callback=positive_seconds),
    ] = 3.0,
    allow_pickle: flags.AllowPickle = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """Measure the latency of single reads and the rate of a stream.

    Times up to 1,000 reads of random records, and prints their median and 99th percentile. Then it
    streams shuffled batches, and prints the records and decompressed bytes a second that one
    process gets. Records other than bytes and objects count at their mean stored size. Pickles
    that need --allow-pickle are fetched without it, but not loaded.
    """
    from shardwire.cli.records import connect, for_inspection

    with connect(endpoints, dataset, timeout, access.credentials()) as served:
        source = for_inspection(served, allow_pickle)
        if not len(source):
            raise ConfigError(f"The dataset at {endpoints} has no records to measure with.")
        stored = max(1, source.shard_map.size // len(source))
        say(f"dataset       {counted(len(source), 'record')}, each about {in_units(stored)} stored")

        waits = sorted(_time_single_reads(source, seconds))
        say(
            f"single reads  median {statistics.median(waits) * 1000:.2f} ms, "
            f"99th percentile {waits[len(waits) * 99 // 100] * 1000:.2f} ms "
            f"({counted(len(waits), 'read')})"
        )

        batch_size = min(batch_size or min(BATCH_RECORDS, BATCH_BYTES // stored or 1), len(source))
        measured = _time_stream(source, batch_size, seconds, stored)
        say(f"stream        {rate(*measured)} (shuffled batches of {batch_size:,})")


def _time_single_reads(source: "Source", seconds: float) -> list[float]:
    source[0]  # the first read also pays for the connection
    waits: list[float] = []
    deadline = time.perf_counter() + seconds
    with progress("Single reads", SINGLE_READS) as advance:
        while len(waits) < SINGLE_READS:
            index = random.randrange(len(source))
            start = time.perf_counter()
            source[index]
            end = time.perf_counter()
            waits.append(end - start)
            advance(1)
            if end > deadline:
                break
    return waits


def _time_stream(
    source: "Source", batch_size: int, seconds: float, stored: int
) -> tuple[int, int, float]:
    """Returns the records and the bytes that arrived, and the seconds that they took.

    A record that does not show its bytes counts as `stored`, the mean size.
    """
    # A new order for each run, or a second one would find its records in the server's page cache.
    plan = shardwire.Plan(source, batch_size=batch_size, seed=random.getrandbits(32), epochs=None)
    records = size = shown = 0
    traits = source._view.datasets[0].traits
    size_of = traits.length if traits.unit == "bytes" else None
    with progress("Streaming", int(seconds * 1000)) as advance:
        start = time.perf_counter()
        with source._scan(plan) as batches:
            for batch in batches:
                records += len(batch)
                size += sum(map(size_of, batch)) if size_of else stored * len(batch)
                elapsed = time.perf_counter() - start
                advance(int(elapsed * 1000) - shown)
                shown = int(elapsed * 1000)
                if elapsed >= seconds:
                    break
    return records, size, elapsed
