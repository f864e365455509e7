"""The same records from SeaweedFS, made 20 ms away, against LitData and MosaicML Streaming.

The shuffles differ in kind, so every rate comes with D over 1 and 16 batches (see `mixing`).
shardwire permutes all records, or draws each batch from many small blocks. The peers permute whole
chunks, so they can start on a few large downloads: LitData shuffles runs of 256 neighbours within
one chunk, or all of that chunk; Mosaic spreads a shard's records over a window of nearby shards.

Every measure has a fresh process, forked from one that has only imported the library, and an
empty cache. Imports are thus not timed. shardwire reads in that process, as the peers do, and also
through a server, whose start is timed with its imports unless a row says otherwise.
Conversion reads local shards and uploads across the same round trip.

For data ten times the cache, chunks and windows shrink with the cache, to keep the run short.
"""

import atexit
import contextlib
import copy
import importlib
import itertools
import multiprocessing
import operator
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import bagz
import numpy as np

from benchmarks import datasets, harness, proxy, store
from benchmarks.loaders_contenders import (
    BATCH_SIZE,
    BLOCKS,
    CORES,
    GLOBAL,
    LIBRARIES,
    OURS,
    PY1E,
    RUNS,
    WHOLE_CHUNKS,
    Place,
    Scale,
    Setup,
    environment,
)
from benchmarks.mixing import clustering
from benchmarks.report import Row, ratios, spread
from benchmarks.trainer import ROUND_TRIP_SECONDS

RECORD_BYTES = datasets.MEDIUM.largest
# Just under 64 MB, which is the size of chunk that both peers advise.
SHARD_RECORDS, QUICK_SHARD_RECORDS = 60 * BATCH_SIZE, 8 * BATCH_SIZE
SHARD_BYTES = SHARD_RECORDS * RECORD_BYTES
FITTING = Scale("data that fits the cache", 4, 64_000_000, 64 << 20)
TENFOLD = Scale("data ten times the cache", 10, 8_000_000, SHARD_BYTES // 2, SHARD_BYTES)
MOST_ROUNDS = 3  # each takes over a minute
INDEX = np.dtype("<i8")  # a record starts with its index
# The share of the first epoch after which the state is saved: in the middle of a chunk.
SAVED_AT = 0.4
# Of a resumed epoch, where the data is large, this many batches are checked.
CHECKED_BATCHES = 16

PEER_SETUPS = (
    Setup("LitData", RUNS),
    Setup("LitData", WHOLE_CHUNKS),
    # With two workers, persistent or not, 0.2.76 stalls in the second epoch.
    Setup("LitData", RUNS, CORES, epochs=1),
    Setup("Mosaic", PY1E, CORES),  # without workers it is about half as fast
)
BLOCK_SETUPS = (Setup(OURS, BLOCKS), Setup(OURS, BLOCKS, served=True))
SETUPS = {
    FITTING: (*BLOCK_SETUPS, Setup(OURS, GLOBAL), Setup(OURS, GLOBAL, served=True), *PEER_SETUPS),
    # There a global shuffle costs a request for each record.
    TENFOLD: (*BLOCK_SETUPS, Setup(OURS, GLOBAL, epochs=1, most_batches=16), *PEER_SETUPS),
}


@dataclass(frozen=True)
class Result:
    first_batch: float  # in seconds
    starting: float  # the part of that which a server took to start and to open the data
    first_epoch: float  # in thousands of records a second, from the same start
    second_epoch: float | None
    clustering: tuple[float, float]
    records: int  # of the first epoch
    resume: float | None = None

    def without_start(self) -> "Result":
        seconds = self.records / 1000 / self.first_epoch - self.starting
        rate = self.records / 1000 / seconds
        return replace(self, first_batch=self.first_batch - self.starting, first_epoch=rate)


@dataclass(frozen=True)
class Measure:
    name: str
    field: str
    is_rate: bool
    target: float  # against LitData, where the data fits


MEASURES = (
    Measure("time to the first batch", "first_batch", False, 0.8),
    Measure("time to resume", "resume", False, 0.8),
    Measure("first epoch", "first_epoch", True, 1.3),
    Measure("second epoch", "second_epoch", True, 1.5),
)


@dataclass(frozen=True)
class Checkpoint:
    state: Any
    delivered: list[int]


def run(settings: harness.Settings) -> Iterator[Row]:
    try:
        versions = {name: metadata.version(each.package) for name, each in LIBRARIES.items()}
    except metadata.PackageNotFoundError as error:
        raise harness.MissingToolError(
            f"{error.name} is not installed. Use `make bench`, or name an interpreter that has "
            "litdata, mosaicml-streaming, psutil and shardwire[s3,test] with --loaders-python."
        ) from None
    shard_records = QUICK_SHARD_RECORDS if settings.quick else SHARD_RECORDS
    rounds = min(settings.rounds, MOST_ROUNDS)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=settings.folder)))
        every = write_shards(folder, TENFOLD.shards, shard_records)
        distant = stack.enter_context(store.distant())
        near = distant.near.endpoint.removeprefix("http://")
        for_uploads = f"http://{stack.enter_context(proxy.delayed(near, ROUND_TRIP_SECONDS))}"
        with ThreadPoolExecutor() as pool:
            starting = [harness.spawned(forking, name, folder) for name in LIBRARIES]
            forks = dict(zip(LIBRARIES, pool.map(stack.enter_context, starting), strict=True))
        buckets: dict[str, str] = {}

        def upload(name: str, scale: Scale) -> float:
            buckets[name] = distant.near.bucket()
            endpoint = for_uploads if scale is FITTING else distant.near.endpoint
            place = Place(endpoint, buckets[name], scale)
            return forks[name](time_upload, name, every[: scale.shards], place)

        def read(setup: Setup, scale: Scale) -> Result:
            call, place = (
                forks[setup.library],
                Place(distant.endpoint, buckets[setup.library], scale),
            )
            result, checkpoint = call(time_epochs, setup, place, scale.shards * shard_records)
            if checkpoint is None:
                return result
            resume = call(time_resume, setup, place, checkpoint, every[: scale.shards])
            return replace(result, resume=resume)

        for scale, setups in SETUPS.items():
            uploaders = {name: partial(upload, name, scale) for name in LIBRARIES}
            if scale is FITTING:
                uploads = harness.alternate(uploaders, rounds)
                yield from upload_rows(uploads, versions, scale.shards * shard_records)
            else:  # which is not timed
                with ThreadPoolExecutor() as pool:
                    list(pool.map(operator.call, uploaders.values()))
            os.sync()  # or the kernel writes the uploads out during somebody's round
            results = harness.alternate({str(s): partial(read, s, scale) for s in setups}, rounds)
            yield from rows(scale, {setup: results[str(setup)] for setup in setups})


def upload_rows(
    uploads: dict[str, list[float]], versions: dict[str, str], count: int
) -> Iterator[Row]:
    for peer in (name for name in LIBRARIES if name != OURS):
        yield Row(
            f"converting and uploading {count * RECORD_BYTES / 1e6:.0f} MB "
            f"for {peer} {versions[peer]}, against uploading the shards as they are",
            f"{spread(uploads[peer], ' s')}; as they are {spread(uploads[OURS], ' s')}",
            ratios(uploads[peer], uploads[OURS]),
        )


def rows(scale: Scale, results: dict[Setup, list[Result]]) -> Iterator[Row]:
    """Shows each setup, and sets both of shardwire's orders against each peer's best setup."""
    for setup, rounds in results.items():
        figures = [
            f"{measure.name} {spread(values, unit_of(measure))}"
            for measure in MEASURES
            if (values := values_of(rounds, measure))
        ]
        if setup.served:
            figures.append(
                f"of the first batch, server {spread([r.starting for r in rounds], ' s')}"
            )
        partly = f", first {setup.most_batches} batches" * bool(setup.most_batches)
        yield Row(f"{scale.name}: {setup}{partly}", "; ".join([*figures, mixing(rounds)]))
    ours = [setup for setup in results if setup.library == OURS]
    peers = ["LitData"] if scale is FITTING else ["LitData", "Mosaic"]
    for measure, setup, peer in itertools.product(MEASURES, ours, peers):
        if values_of(results[setup], measure) and not (setup.most_batches and peer == "Mosaic"):
            yield compare(scale, results, measure, setup, peer)
    for field, setup in itertools.product(("first_batch", "first_epoch"), ours):
        if setup.served:
            [measure] = [each for each in MEASURES if each.field == field]
            running = results | {setup: [each.without_start() for each in results[setup]]}
            row = compare(scale, running, measure, setup, "LitData")
            name = row.measure.replace("start counted", "start and opening not counted")
            yield replace(row, measure=name, at_least=None, at_most=None)


def compare(
    scale: Scale, results: dict[Setup, list[Result]], measure: Measure, ours: Setup, peer: str
) -> Row:
    values = {setup: values_of(rounds, measure) for setup, rounds in results.items()}
    theirs = (max if measure.is_rate else min)(
        (setup for setup in results if setup.library == peer and values[setup]),
        key=lambda setup: statistics.median(values[setup]),
    )

    def shown(setup: Setup) -> str:
        figure = spread(values[setup], unit_of(measure))
        return f"{figure}, {mixing(results[setup])}" if measure.is_rate else figure

    target = measure.target if scale is FITTING else 1 if ours.order == BLOCKS else None
    counted = ", server's start counted" * (ours.served and measure.field != "second_epoch")
    return Row(
        f"{scale.name}: {measure.name}, {ours.way}{counted}",
        f"{shown(ours)}; {theirs} {shown(theirs)}",
        ratios(values[ours], values[theirs]),
        at_least=target if measure.is_rate else None,
        at_most=None if measure.is_rate else target,
    )


def values_of(rounds: list[Result], measure: Measure) -> list[float]:
    return [value for each in rounds if (value := getattr(each, measure.field)) is not None]


def unit_of(measure: Measure) -> str:
    return "k records/s" if measure.is_rate else " s"


def mixing(rounds: list[Result]) -> str:
    return "D {:,.1f} and {:,.1f}".format(*rounds[0].clustering)


def write_shards(folder: Path, count: int, shard_records: int) -> list[Path]:
    rng = np.random.default_rng(0)
    shards = [folder / f"{number}.bag" for number in range(count)]
    for number, shard in enumerate(shards):
        with bagz.Writer(str(shard)) as writer:
            for index in range(number * shard_records, (number + 1) * shard_records):
                head = index.to_bytes(INDEX.itemsize, "little")
                writer.write(head + rng.bytes(RECORD_BYTES - len(head)))
    return shards


@contextlib.contextmanager
def forking(name: str, folder: Path) -> Iterator[Callable[..., Any]]:
    """Imports a contender, which takes seconds, and then runs each call in a fork of its own."""
    os.environ.update(environment(folder))
    tempfile.tempdir = str(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers' progress would spoil the table
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers too
    for module in LIBRARIES[name].modules:
        importlib.import_module(module)
    harness.warm_allocator()

    def answer(pipe: Any, function: Callable[..., Any], args: Sequence[Any]) -> None:
        # Mosaic frees its shared memory in exit handlers, which multiprocessing may not run.
        atexit._clear()
        try:
            pipe.send(function(*args))
        finally:
            atexit._run_exitfuncs()

    def call(function: Callable[..., Any], *args: Any) -> Any:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.Process(target=answer, args=(theirs, function, args))
        process.start()
        theirs.close()
        try:
            return ours.recv()
        except EOFError:
            raise RuntimeError(f"{function.__name__} failed for {name}; see above.") from None
        finally:
            process.join(harness.EXIT_SECONDS)
            process.kill()

    yield call


def time_upload(name: str, shards: list[Path], place: Place) -> float:
    os.environ["AWS_ENDPOINT_URL"] = place.endpoint
    start = time.perf_counter()
    LIBRARIES[name].upload(shards, place)
    return time.perf_counter() - start


@contextlib.contextmanager
def cold_loader(setup: Setup, place: Place) -> Iterator[tuple[Any, float]]:
    cache = Path(tempfile.gettempdir(), "cache")  # LitData resumes only with the same path
    shutil.rmtree(cache, ignore_errors=True)  # what a peer's last download left
    cache.mkdir()
    try:
        with LIBRARIES[setup.library].loader(place, cache, setup) as made:
            yield made
    finally:
        shutil.rmtree(cache, ignore_errors=True)  # a peer's threads may still be at work


def time_epochs(setup: Setup, place: Place, count: int) -> tuple[Result, Checkpoint | None]:
    """Times the first batch and the epochs, and saves the state during the first."""
    first: list[int] = []
    checkpoint, saved_batches = None, int(SAVED_AT * count / BATCH_SIZE)
    start = time.perf_counter()
    with cold_loader(setup, place) as (loader, starting):
        for number, batch in enumerate(itertools.islice(loader, setup.most_batches), 1):
            if number == 1:
                first_batch = time.perf_counter() - start
            first += indices(batch)
            if number == saved_batches:
                checkpoint = Checkpoint(copy.deepcopy(loader.state_dict()), first.copy())
        middle = time.perf_counter()
        second = [index for batch in loader for index in indices(batch)] if setup.epochs > 1 else []
        end = time.perf_counter()
    check_once_each(first, None if setup.most_batches else count, f"The first epoch of {setup}")
    if second:
        check_once_each(second, count, f"The second epoch of {setup}")
    if first == second:
        raise RuntimeError(f"{setup} did not shuffle its second epoch anew.")
    batches = np.reshape(first, (-1, BATCH_SIZE))
    result = Result(
        first_batch,
        starting,
        len(first) / 1000 / (middle - start),
        count / 1000 / (end - middle) if second else None,
        (clustering(batches, count), clustering(batches, count, span=16)),
        len(first),
    )
    return result, checkpoint


def time_resume(setup: Setup, place: Place, checkpoint: Checkpoint, shards: list[Path]) -> float:
    """Times the next batch, and then checks what follows byte for byte."""
    most = CHECKED_BATCHES if place.scale.cache_bytes else None
    start = time.perf_counter()
    with cold_loader(setup, place) as (loader, _):
        loader.load_state_dict(checkpoint.state)
        batches = iter(loader)
        first = next(batches)
        seconds = time.perf_counter() - start

        delivered = checkpoint.delivered.copy()
        reference = bagz.Reader(",".join(map(str, shards)), bagz.Reader.Options(max_parallelism=1))
        for batch in itertools.chain([first], itertools.islice(batches, most)):
            if batch.numpy().tobytes() != b"".join(reference.read_indices(indices(batch))):
                raise RuntimeError(f"{setup} did not return the stored bytes.")
            delivered += indices(batch)
    check_once_each(delivered, None if most else len(reference), f"The resumed epoch of {setup}")
    return seconds


def indices(batch: Any) -> list[int]:
    return batch.numpy().view(INDEX)[:, 0].tolist()


def check_once_each(delivered: list[int], count: int | None, what: str) -> None:
    """Checks that no record came twice, and that each of `count` came."""
    distinct = set(delivered)
    if len(distinct) < len(delivered) or (count and distinct != set(range(count))):
        raise RuntimeError(
            f"{what} had {len(delivered):,} records, {len(distinct):,} of them distinct, "
            "but should have each once."
        )
