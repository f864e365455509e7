"""Objects from SeaweedFS, made 20 ms away, against s3torchconnector and against local files.

Every first epoch has a fresh server and an empty cache. Neither side's listing is timed, nor the
server's start. `s3_blocks` has the rows for records within files.
"""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shardwire
from benchmarks import harness, s3_blocks, store
from benchmarks.mixing import clustering
from benchmarks.report import Row, ratios, spread

OBJECT_BYTES = 100_000
OBJECTS, QUICK_OBJECTS = 1000, 100
# It takes one round trip for each, so a few give its rate.
CONNECTOR_OBJECTS = 150
# A cached epoch is over too soon to be timed alone.
CACHED_EPOCHS = 5
BATCH_SIZE = 32
CLIENTS = 4


def run(settings: harness.Settings) -> Iterator[Row]:
    with store.distant() as distant:
        yield from object_rows(settings, distant)
        yield from s3_blocks.cached_rows(settings, distant)
        yield from s3_blocks.byte_rows(settings, distant)


def object_rows(settings: harness.Settings, distant: store.DistantStore) -> Iterator[Row]:
    count, rng = QUICK_OBJECTS if settings.quick else OBJECTS, random.Random(0)
    folder = settings.folder / "objects"
    folder.mkdir()
    for index in range(count):
        (folder / f"{index:05}").write_bytes(rng.randbytes(OBJECT_BYTES))

    with contextlib.ExitStack() as stack:
        bucket = distant.near.bucket({path.name: path.read_bytes() for path in folder.iterdir()})
        address, region = f"s3://{bucket}/", distant.options["region"]
        remote = {"paths": address, **distant.options}
        ours = stack.enter_context(harness.spawned(contextlib.nullcontext, read_epochs))
        theirs = stack.enter_context(harness.spawned(connector, address, distant.endpoint, region))

        def counted(server: shardwire.Server, epochs: int, clients: int = 1) -> tuple[float, int]:
            before = distant.requests()
            return ours(server.endpoint, epochs, clients), distant.requests() - before

        def from_store() -> tuple[tuple[float, int], tuple[float, int]]:
            with serving(remote, settings.folder) as server:
                return counted(server, 1), counted(server, CACHED_EPOCHS)

        def from_files() -> float:
            with serving({"paths": folder}, settings.folder) as server:
                ours(server.endpoint, 1, 1)
                return ours(server.endpoint, CACHED_EPOCHS, 1)

        def together() -> int:
            with serving(remote, settings.folder) as server:
                return counted(server, 1, CLIENTS)[1]

        contenders = {"store": from_store, "files": from_files, "four": together, "theirs": theirs}
        results: dict[str, list[Any]] = harness.alternate(contenders, settings.rounds)

    firsts, seconds = zip(*results["store"], strict=True)
    (first, alone), (second, again) = zip(*firsts, strict=True), zip(*seconds, strict=True)
    rate = partial(spread, unit=" objects/s")
    stored = np.split(np.arange(count), range(BATCH_SIZE, count, BATCH_SIZE))
    yield Row(
        "first epoch, 100 KB objects",
        f"{rate(first)}, D {clustering(batches_of(count, 1), count):.1f}; `S3IterableDataset` "
        f"{rate(results['theirs'])}, in stored order, D {clustering(stored, count):.1f}",
        ratios(first, results["theirs"]),
        at_least=15,
    )
    yield Row(
        "second epoch, against a server of local files",
        f"{rate(second)}; local {rate(results['files'])}",
        ratios(second, results["files"]),
        at_least=0.7,
    )
    yield Row("second epoch, requests to the store", "", again, unit=" requests", under=1)
    yield Row(
        f"requests to the store, {CLIENTS} clients against one",
        f"{spread(results['four'], '')}; one client {spread(alone, '')}",
        ratios(results["four"], alone),
        under=1.1,
    )


@contextlib.contextmanager
def serving(dataset: dict[str, Any], folder: Path) -> Iterator[shardwire.Server]:
    with (
        tempfile.TemporaryDirectory(dir=folder) as cache,
        shardwire.serve({"data": {**dataset, "format": "objects"}}, cache_dir=cache) as server,
    ):
        yield server


def batches_of(count: int, epochs: int) -> list[Any]:
    order = np.random.default_rng(0).permutation(count * epochs) % count
    return np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))


def read_epochs(endpoint: str, epochs: int, clients: int) -> float:
    """Objects a second for each client. They all read in the same order, at the same time."""

    def read(source: shardwire.Source) -> int:
        with source, source.stream(batches_of(len(source), epochs)) as batches:
            return consume(record for batch in batches for record in batch)

    harness.warm_allocator()
    sources = [shardwire.connect(endpoint) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return min(pool.map(read, sources)) / (time.perf_counter() - start)


@contextlib.contextmanager
def connector(address: str, endpoint: str, region: str) -> Iterator[Callable[[], float]]:
    from s3torchconnector import S3ClientConfig, S3IterableDataset

    config = S3ClientConfig(force_path_style=True)
    dataset = S3IterableDataset.from_prefix(
        address, region=region, endpoint=endpoint, s3client_config=config
    )

    def timed() -> float:
        records = iter(dataset)
        next(records).read()
        start = time.perf_counter()
        count = consume(
            record for _, record in zip(range(CONNECTOR_OBJECTS), records, strict=False)
        )
        return count / (time.perf_counter() - start)

    harness.warm_allocator()
    yield timed


def consume(records: Iterable[Any]) -> int:
    sizes = [len(record.read()) for record in records]
    if set(sizes) != {OBJECT_BYTES}:
        raise RuntimeError(f"Objects of {OBJECT_BYTES:,} bytes came as {set(sizes)}.")
    return len(sizes)
