"""What prefetching promises: small batches cost little, distance is hidden, memory is bounded."""

import functools
import itertools
import time
from collections.abc import Iterator

import psutil

import shardwire
from benchmarks import contenders, datasets, harness, trainer, transport
from benchmarks.datasets import Batches
from benchmarks.report import TIMES, Row, spread

SMALL_BATCH = 16
EPOCHS = 6  # of 4 KiB records: half a second at full rate, or four seconds of training
UNPREFETCHED_STEPS = 10  # enough to show that the delay is really there
MAX_BYTES = 64 << 20
STALL_SECONDS = 1.0  # many times what it takes to fetch MAX_BYTES
SAMPLE_SECONDS = 0.01
MIB = 1 << 20


def run(settings: harness.Settings) -> Iterator[Row]:
    yield from small_batches(settings)
    yield from distant_trainer(settings)
    yield from stalled_consumer(settings)


def small_batches(settings: harness.Settings) -> Iterator[Row]:
    workload = datasets.MEDIUM
    dataset = datasets.generate(workload, settings)
    client = transport.client, contenders.shardwire_stream, dataset
    sizes = workload.batch_size, SMALL_BATCH
    setups = {str(size): (*client, dataset.shuffled(size, EPOCHS)) for size in sizes}
    large, small = harness.race(setups, settings.rounds).values()
    yield harness.rate_row(str(workload), large)
    measure = f"{workload.name} records, batches of {SMALL_BATCH}"
    yield harness.rate_row(measure, small, large, f"batches of {workload.batch_size}", 0.7)


def distant_trainer(settings: harness.Settings) -> Iterator[Row]:
    workload = datasets.MEDIUM
    dataset = datasets.generate(workload, settings)
    batches = dataset.shuffled(workload.batch_size, EPOCHS)
    with trainer.far_away(dataset) as connect:
        # A process a round, so that each starts on a cold connection, as a real job does.
        train = functools.partial(harness.in_fresh_process, _train, connect)
        loops = {
            "stream": lambda: train(batches, True),
            "get_batch": lambda: train(batches[:UNPREFETCHED_STEPS], False),
        }
        results = harness.alternate(loops, settings.rounds)
    for name, rounds in results.items():
        yield trainer.waiting(
            f"{workload}: `{name}`", rounds, under=1 if name == "stream" else None
        )
    first_batches = [1000 * each.first_batch for each in results["stream"]]
    yield Row("that stream's first batch, not counted above", spread(first_batches, " ms"))


def _train(connect: trainer.Connect, batches: Batches, prefetch: bool) -> trainer.Waits:
    harness.warm_allocator()
    with connect() as source:
        read = harness.streamed(source, batches) if prefetch else map(source.get_batch, batches)
        return trainer.train(read)


def stalled_consumer(settings: harness.Settings) -> Iterator[Row]:
    for workload in datasets.SMALL, datasets.MEDIUM, datasets.LARGE:
        dataset = datasets.generate(workload, settings)
        batches = dataset.shuffled(workload.batch_size, epochs=1)
        with shardwire.serve({"bench": dataset.path}) as server:
            added = [
                harness.in_fresh_process(_stall, server.endpoint, batches)
                for _ in range(settings.rounds)
            ]
        yield Row(
            f"client memory added while the consumer stalls, {workload}",
            f"{spread([each / MIB for each in added], ' MiB')}; `max_bytes` {MAX_BYTES // MIB} MiB",
            ratio=[each / MAX_BYTES for each in added],
            unit=f"{TIMES} `max_bytes`",
            under=2,
        )


def _stall(endpoint: str, batches: Batches) -> int:
    """Reads an epoch of an endless stream, stalls, and returns the most resident bytes added."""
    process = psutil.Process()
    with shardwire.connect(endpoint) as source:
        before = peak = process.memory_info().rss
        with source.stream(itertools.cycle(batches), max_bytes=MAX_BYTES) as stream:
            reading = iter(stream)
            for _ in batches:
                next(reading)
            deadline = time.monotonic() + STALL_SECONDS
            while time.monotonic() < deadline:
                time.sleep(SAMPLE_SECONDS)
                peak = max(peak, process.memory_info().rss)
    return peak - before
