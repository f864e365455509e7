"""What many streams, many shards and many records cost."""

import contextlib
import functools
import pickle
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import shardwire
from benchmarks import datasets, harness
from benchmarks.datasets import Dataset, Workload
from benchmarks.report import TIMES, Row, ratios, spread
from support.shards import write_bag, write_shards

STREAMS, STREAM_PROCESSES = 64, 8
STREAM_SECONDS = 10.0  # each of so many streams gets only about one message a second
WARM_UP_SECONDS = 4.0  # for every stream to have started, and the first rush to have passed
FEW_SHARDS, MANY_SHARDS = 10, 10_000
CONNECTS = 5
MIB = 1 << 20


def run(settings: harness.Settings) -> Iterator[Row]:
    yield from many_streams(settings)
    for workload in datasets.MEDIUM, datasets.SMALL:
        yield from many_shards(workload, settings)
    yield from many_records(settings)


def many_streams(settings: harness.Settings) -> Iterator[Row]:
    dataset = datasets.generate(datasets.MEDIUM, settings)
    with shardwire.serve({"bench": dataset.path}) as server, contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(harness.spawned(_streams, server.endpoint))
            for _ in range(STREAM_PROCESSES)
        ]

        def rates(processes: int, each: int) -> list[float]:
            start = time.monotonic() + WARM_UP_SECONDS
            for client in clients[:processes]:
                client(each, start)
            return [rate for client in clients[:processes] for rate in client(0, start)]

        loads = {
            "two": lambda: rates(2, 1),
            "many": lambda: rates(STREAM_PROCESSES, STREAMS // STREAM_PROCESSES),
        }
        two, many = harness.alternate(loads, settings.rounds).values()
    yield Row(
        f"{STREAMS} streams in {STREAM_PROCESSES} processes, {datasets.MEDIUM}",
        spread([sum(each) / 1000 for each in many], "k records/s"),
        ratio=ratios(list(map(sum, many)), list(map(sum, two))),
        unit=f"{TIMES} two streams",
        at_least=0.7,
    )
    shares = [min(each) / statistics.mean(each) for each in many]
    yield Row("the slowest of those streams", "", ratio=shares, unit=f"{TIMES} their mean")


@contextlib.contextmanager
def _streams(endpoint: str) -> Iterator[Callable[[int, float], list[float]]]:
    """Called with a count it starts that many streams, and with 0 it returns their rates."""
    harness.warm_allocator()
    source, threads, rates = shardwire.connect(endpoint), [], []

    def read(seed: int, start: float) -> None:
        plan, records = shardwire.Plan(source, datasets.MEDIUM.batch_size, seed, epochs=None), 0
        with source.stream(plan) as batches:
            for batch in batches:
                if (now := time.monotonic()) > start + STREAM_SECONDS:
                    break
                records += len(batch) * (now > start)
        rates.append(records / STREAM_SECONDS)

    def command(count: int, start: float) -> list[float]:
        if count:
            rates.clear()
            threads[:] = [threading.Thread(target=read, args=(n, start)) for n in range(count)]
        for thread in threads:
            thread.start() if count else thread.join()
        return rates

    yield command


def many_shards(workload: Workload, settings: harness.Settings) -> Iterator[Row]:
    dataset = datasets.generate(workload, settings)
    many = MANY_SHARDS // 10 if settings.quick else MANY_SHARDS
    setups = {
        str(count): (_sharded, _reshard(dataset, count), workload.batch_size)
        for count in (FEW_SHARDS, many)
    }
    few, more = harness.race(setups, settings.rounds).values()
    against = f"{FEW_SHARDS} shards"
    if workload is datasets.MEDIUM:
        yield Row(
            f"{many:,} shards: `connect`",
            spread([1000 * seconds for seconds, _ in more], " ms"),
            ratio=ratios([seconds for seconds, _ in more], [seconds for seconds, _ in few]),
            unit=f"{TIMES} {against}",
            under=20,
        )
    timings, baseline = [timing for _, timing in more], [timing for _, timing in few]
    measure = f"{many:,} shards: {workload}"
    target = 0.7 if workload is datasets.SMALL else 0.5
    yield harness.rate_row(measure, timings, baseline, against, at_least=target)


def _reshard(dataset: Dataset, shards: int) -> str:
    name = dataset.path.with_name(f"{dataset.path.stem}@{shards}.bag")
    return write_shards(name, dataset.reader().read())


@contextlib.contextmanager
def _sharded(paths: str, batch_size: int) -> Iterator[Callable[[], tuple[float, harness.Timing]]]:
    harness.warm_allocator()
    with shardwire.serve({"bench": paths}) as server:

        def connect() -> float:
            started = time.perf_counter()
            with shardwire.connect(server.endpoint):  # closed, so that the next one dials again
                return time.perf_counter() - started

        def read() -> Iterator[list[bytes]]:
            with shardwire.connect(server.endpoint) as source:
                yield from source.stream(shardwire.Plan(source, batch_size, epochs=4))

        harness.time_batches(read())
        yield lambda: (
            statistics.median(connect() for _ in range(CONNECTS)),
            harness.time_batches(read()),
        )


def many_records(settings: harness.Settings) -> Iterator[Row]:
    fewer = 100_000 if settings.quick else 1_000_000
    starts = {}
    for count in fewer, 10 * fewer:
        path = settings.folder / f"records-{count:09}.bag"
        write_bag(path, (index.to_bytes(16, "little") for index in range(count)))
        starts[str(count)] = functools.partial(_start, path)
    few, more = harness.alternate(starts, settings.rounds).values()
    measures = (("start-up", " s", 10), ("server memory", " MiB", 10), ("pickled source", " B", 1))
    for column, (name, unit, most) in enumerate(measures):
        figures = [each[column] for each in more]
        yield Row(
            f"{10 * fewer:,} records: {name}",
            spread(figures, unit),
            ratio=ratios(figures, [each[column] for each in few]),
            unit=f"{TIMES} a tenth as many",
            at_most=most,
        )


def _start(path: Path) -> tuple[float, float, float]:
    started = time.perf_counter()
    with shardwire.serve({"bench": path}) as server, shardwire.connect(server.endpoint) as source:
        source[-1]
        seconds = time.perf_counter() - started
        return (
            seconds,
            psutil.Process(server.pid).memory_info().rss / MIB,
            len(pickle.dumps(source)),
        )
