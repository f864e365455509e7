"""Objects from SeaweedFS, made 20 ms away, against s3torchconnector and against local files.

Every first epoch has a fresh server and an empty cache. Neither side's listing is timed.
"""

import asyncio
import contextlib
import os
import random
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import shardwire
from benchmarks import harness
from benchmarks.report import Row, ratios, spread
from benchmarks.trainer import ROUND_TRIP_SECONDS

OBJECT_BYTES = 100_000
OBJECTS, QUICK_OBJECTS = 1000, 100
# It takes one round trip for each, so a few give its rate.
CONNECTOR_OBJECTS = 150
# A cached epoch is over too soon to be timed alone.
CACHED_EPOCHS = 5
BATCH_SIZE = 32
CLIENTS = 4
CHUNK_BYTES = 256 << 10


def run(settings: harness.Settings) -> Iterator[Row]:
    try:
        from tests.s3 import stores
    except ImportError as error:
        raise harness.MissingToolError(f"{error}; install the extra 'all'.") from None
    if stores.find_weed() is None:
        raise harness.MissingToolError(stores.NO_WEED)
    count, rng = QUICK_OBJECTS if settings.quick else OBJECTS, random.Random(0)
    folder = settings.folder / "objects"
    folder.mkdir()
    for index in range(count):
        (folder / f"{index:05}").write_bytes(rng.randbytes(OBJECT_BYTES))

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(stores.seaweed())
        bucket = store.bucket({path.name: path.read_bytes() for path in folder.iterdir()})
        proxy = stack.enter_context(harness.spawned(far_away, store.endpoint))
        endpoint, address = proxy()[0], f"s3://{bucket}/"
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        variables = others | stores.environment(endpoint)
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        remote = {"paths": address, **store.options, "endpoint_url": endpoint}
        ours = stack.enter_context(harness.spawned(contextlib.nullcontext, read_epochs))
        theirs = stack.enter_context(harness.spawned(connector, address, endpoint, stores.REGION))

        def counted(server: shardwire.Server, epochs: int, clients: int = 1) -> tuple[float, int]:
            before = proxy()[1]
            return ours(server.endpoint, epochs, clients), proxy()[1] - before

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
    yield Row(
        "first epoch, 100 KB objects",
        f"{rate(first)}; `S3IterableDataset` {rate(results['theirs'])}",
        ratios(first, results["theirs"]),
        at_least=8,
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


def read_epochs(endpoint: str, epochs: int, clients: int) -> float:
    """Objects a second for each client. They all read in the same order, at the same time."""

    def read(source: shardwire.Source) -> int:
        order = list(range(len(source))) * epochs
        random.Random(0).shuffle(order)
        plan = (order[at : at + BATCH_SIZE] for at in range(0, len(order), BATCH_SIZE))
        with source, source.stream(plan) as batches:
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


@contextlib.contextmanager
def far_away(endpoint: str) -> Iterator[Callable[[], tuple[str, int]]]:
    """A proxy that holds each request for a round trip. Yields its endpoint and their count."""
    port, requests = int(endpoint.rpartition(":")[2]), 0

    async def relay(near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        nonlocal requests
        far_in, far_out = await asyncio.open_connection(harness.HOST, port, limit=CHUNK_BYTES)
        replies = asyncio.create_task(pass_on(far_in, near_out))
        with contextlib.suppress(EOFError, OSError), contextlib.closing(far_out):
            while request := await near_in.readuntil(b"\r\n\r\n"):  # no read has a body
                requests += 1
                await asyncio.sleep(ROUND_TRIP_SECONDS)
                far_out.write(request)
        await replies

    async def pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while chunk := await source.read(CHUNK_BYTES):
                sink.write(chunk)
                await sink.drain()

    async def serve() -> None:
        await (await asyncio.start_server(relay, sock=listener, backlog=512)).serve_forever()

    # With the protocol named, asyncio turns Nagle's algorithm off.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind((harness.HOST, 0))
    listener.listen()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    yield lambda: (f"http://{harness.HOST}:{listener.getsockname()[1]}", requests)
