"""Three other kinds of read: of compressed records, from a cold disk, and of one record."""

import asyncio
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import grpc
import numpy as np
import uvloop

from benchmarks import contenders, datasets, harness, transport
from benchmarks.datasets import Batches, Dataset
from benchmarks.report import Row, ratios, spread

WORKLOAD = datasets.MEDIUM
# A cold round reads this share of a file that is this many times the usual size. So few of its
# records are neighbours, as in a dataset that is far larger than memory.
COLD_SHARE, COLD_TIMES = 1 / 16, 16
FIO_DEPTH = 32
SINGLE_READS = 1000


def run(settings: harness.Settings) -> Iterator[Row]:
    yield compressed(settings)
    yield single(settings)
    yield from cold(settings)


def compressed(settings: harness.Settings) -> Row:
    dataset = datasets.generate_text(WORKLOAD, settings)
    entrants = {"ours": contenders.shardwire_stream, "theirs": contenders.local_bagz}
    batches = dataset.shuffled(WORKLOAD.batch_size, epochs=2)
    ours, theirs = transport.race(entrants, dataset, batches, settings.rounds).values()
    return Row(
        f"compressed text, {WORKLOAD}: remote, against a tuned local `bagz.Reader`",
        f"{harness.describe(ours)}, against {harness.describe(theirs)}",
        ratios(harness.rates(ours), harness.rates(theirs)),
        at_least=0.9,
    )


def single(settings: harness.Settings) -> Row:
    dataset = datasets.generate(WORKLOAD, settings)
    setups = {"ours": (_one_by_one, dataset), "theirs": (_bare_unary,)}
    ours, theirs = harness.race(setups, settings.rounds).values()
    return Row(
        "the time of one `source[i]`, against a bare unary gRPC call",
        f"{spread(ours, ' µs')}, against {spread(theirs, ' µs')}",
        ratios(ours, theirs),
        at_most=1.5,
    )


def _median_microseconds(read: Callable[[int], object], length: int) -> float:
    seconds = []
    for index in np.random.default_rng().integers(0, length, SINGLE_READS).tolist():
        start = time.perf_counter()
        read(index)
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


@contextlib.contextmanager
def _one_by_one(dataset: Dataset) -> Iterator[Callable[[], float]]:
    with harness.served(dataset.path) as source:
        yield partial(_median_microseconds, source.__getitem__, dataset.length)


@contextlib.contextmanager
def _bare_unary() -> Iterator[Callable[[], float]]:
    options = [("grpc.enable_http_proxy", 0)]
    with (
        harness.spawned(_bare_server) as port,
        grpc.insecure_channel(f"{harness.HOST}:{port()}", options) as channel,
    ):
        call = channel.unary_unary("/bare/Get")
        yield partial(_median_microseconds, lambda index: call(index.to_bytes(8)), 1000)


@contextlib.contextmanager
def _bare_server() -> Iterator[Callable[[], int]]:
    """Answers every call with the same record, on its event loop, with no parsing and no read."""
    record = os.urandom(WORKLOAD.largest)

    async def get(request: bytes, context: object) -> bytes:
        return record

    async def start() -> tuple[grpc.aio.Server, int]:
        calls = {"Get": grpc.unary_unary_rpc_method_handler(get)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", calls)])
        port = server.add_insecure_port(f"{harness.HOST}:0")
        await server.start()
        return server, port

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server, port = asyncio.run_coroutine_threadsafe(start(), loop).result()
    yield lambda: port
    asyncio.run_coroutine_threadsafe(server.stop(None), loop).result()


def cold(settings: harness.Settings) -> Iterator[Row]:
    if not shutil.which("fio"):
        raise harness.MissingToolError("fio is not on the PATH; try `apt-get install fio`.")
    dataset = datasets.generate(WORKLOAD, settings, COLD_TIMES)
    batches = dataset.shuffled(WORKLOAD.batch_size, epochs=1)
    batches = batches[: int(len(batches) * COLD_SHARE)]
    count = len(batches) * WORKLOAD.batch_size
    entrants = {
        "shardwire": partial(harness.in_fresh_process, _cold_stream, dataset, batches),
        "one serial `pread` after another": partial(_cold_serial, dataset, batches),
        f"fio's direct random reads, {FIO_DEPTH} deep": partial(_fio, dataset, count),
    }
    (_, ours), *peers = harness.alternate(entrants, settings.rounds).items()
    for (peer, theirs), target in zip(peers, (3, 0.8), strict=True):
        yield Row(
            f"{WORKLOAD}, not in the page cache: against {peer} (either target will do)",
            f"{spread(ours, ' records/s')}, against {spread(theirs, ' records/s')}",
            ratios(ours, theirs),
            at_least=target,
        )


def _evict(dataset: Dataset) -> None:
    """Leaves the table of offsets, a 500th of the file, which the peers do not read."""
    with dataset.path.open("rb") as file:
        os.posix_fadvise(
            file.fileno(), 0, dataset.length * WORKLOAD.largest, os.POSIX_FADV_DONTNEED
        )


def _cold_stream(dataset: Dataset, batches: Batches) -> float:
    """A new server each time, since pages that a process has mapped cannot be evicted."""
    with contenders.shardwire_stream(dataset) as read:
        _evict(dataset)
        return harness.rates([harness.time_batches(read(batches))])[0]


def _cold_serial(dataset: Dataset, batches: Batches) -> float:
    _evict(dataset)
    size = WORKLOAD.largest
    with dataset.path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        records = (
            [os.pread(file.fileno(), size, size * at) for at in batch.tolist()] for batch in batches
        )
        return harness.rates([harness.time_batches(records)])[0]


def _fio(dataset: Dataset, count: int) -> float:
    _evict(dataset)
    job = ["--name=cold", f"--filename={dataset.path}", "--readonly", "--rw=randread", "--direct=1"]
    job += [f"--bs={WORKLOAD.largest}", "--ioengine=libaio", f"--iodepth={FIO_DEPTH}"]
    job += [f"--number_ios={count}", "--invalidate=0", "--output-format=json"]
    return json.loads(subprocess.check_output(["fio", *job]))["jobs"][0]["read"]["iops"]
