"""The same records from SeaweedFS, made 20 ms away, against LitData and MosaicML Streaming.

The shuffles differ in kind. shardwire permutes all records, so its first batch needs bytes from
all over every shard. The peers permute whole chunks and mix records only locally, so they can
start on a few large downloads: LitData shuffles runs of 256 neighbours within one chunk, and the
records within each run; Mosaic spreads a shard's records over a window of nearby shards.

Every measure has a fresh process, forked from one that has only imported the library, and an
empty cache. Imports are thus not timed, but the start of shardwire's server is, also on resuming.
Conversion reads local shards and uploads across the same round trip.
"""

import atexit
import contextlib
import copy
import importlib
import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import bagz
import numpy as np

from benchmarks import datasets, harness, proxy, store
from benchmarks.loaders_contenders import BATCH_SIZE, CONTENDERS, OURS, Place, environment
from benchmarks.report import Row, ratios, spread
from benchmarks.trainer import ROUND_TRIP_SECONDS

RECORD_BYTES = datasets.MEDIUM.largest
SHARDS = 4
# Just under 64 MB, which is the size of chunk that both peers advise.
SHARD_RECORDS, QUICK_SHARD_RECORDS = 60 * BATCH_SIZE, 4 * BATCH_SIZE
INDEX = np.dtype("<i8")  # a record starts with its index
# The share of the first epoch after which the state is saved: in the middle of a chunk.
SAVED_AT = 0.4


@dataclass(frozen=True)
class Seconds:
    first_batch: float
    first_epoch: float  # from the same start as the first batch
    second_epoch: float
    resume: float


@dataclass(frozen=True)
class Checkpoint:
    state: Any
    delivered: list[int]


def run(settings: harness.Settings) -> Iterator[Row]:
    try:
        versions = {name: metadata.version(each.package) for name, each in CONTENDERS.items()}
    except metadata.PackageNotFoundError as error:
        raise harness.MissingToolError(
            f"{error.name} is not installed. Use `make bench`, or name an interpreter that has "
            "litdata, mosaicml-streaming, psutil and shardwire[s3,test] with --loaders-python."
        ) from None
    shard_records = QUICK_SHARD_RECORDS if settings.quick else SHARD_RECORDS
    count = SHARDS * shard_records

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=settings.folder)))
        shards = write_shards(folder, shard_records)
        distant = stack.enter_context(store.distant())
        near = distant.near.endpoint.removeprefix("http://")
        for_uploads = f"http://{stack.enter_context(proxy.delayed(near, ROUND_TRIP_SECONDS))}"
        with ThreadPoolExecutor() as pool:
            starting = [harness.spawned(forking, name, folder) for name in CONTENDERS]
            forks = dict(zip(CONTENDERS, pool.map(stack.enter_context, starting), strict=True))
        buckets: dict[str, str] = {}

        def upload(name: str) -> float:
            buckets[name] = distant.near.bucket()
            return forks[name](time_upload, name, shards, Place(for_uploads, buckets[name]))

        def read(name: str, workers: int) -> Seconds:
            setup = name, Place(distant.endpoint, buckets[name]), workers
            *epochs, checkpoint = forks[name](time_epochs, *setup, count)
            return Seconds(*epochs, forks[name](time_resume, *setup, checkpoint, shards))

        uploads = harness.alternate(
            {name: partial(upload, name) for name in CONTENDERS}, settings.rounds
        )
        os.sync()  # or the kernel writes the uploads out during somebody's round
        readers = {
            label(name, workers): partial(read, name, workers)
            for name, contender in CONTENDERS.items()
            for workers in contender.workers
        }
        results = harness.alternate(readers, settings.rounds)

    peers = [name for name in CONTENDERS if name != OURS]
    for peer in peers:
        yield Row(
            f"converting and uploading {count * RECORD_BYTES / 1e6:.0f} MB "
            f"for {peer} {versions[peer]}, against uploading the shards as they are",
            f"{spread(uploads[peer], ' s')}; as they are {spread(uploads[OURS], ' s')}",
            ratios(uploads[peer], uploads[OURS]),
        )
    time_row = partial(compare, results, " s", min)
    rate_row = partial(compare, results, "k records/s", max)
    thousands = count / 1000
    for row, measure, value in (
        (time_row, "time to the first batch", lambda s: s.first_batch),
        (rate_row, "rate of the first epoch, start included", lambda s: thousands / s.first_epoch),
        (rate_row, "rate of the second epoch", lambda s: thousands / s.second_epoch),
        (time_row, "time to resume", lambda s: s.resume),
    ):
        for peer in peers:
            yield row(measure, value, peer)


def label(name: str, workers: int) -> str:
    return f"{name} with {workers or 'no'} worker{'' if workers == 1 else 's'}"


def compare(
    results: dict[str, list[Seconds]],
    unit: str,
    best: Callable[..., str],
    measure: str,
    value: Callable[[Seconds], float],
    peer: str,
) -> Row:
    """Sets shardwire against the peer's best number of workers for this measure."""
    values = {key: [value(each) for each in rounds] for key, rounds in results.items()}

    def best_of(name: str) -> str:
        labels = [label(name, workers) for workers in CONTENDERS[name].workers]
        return best(labels, key=lambda key: statistics.median(values[key]))

    ours, theirs = best_of(OURS), best_of(peer)
    return Row(
        f"{measure}, against {peer}",
        f"{spread(values[ours], unit)}; {theirs} {spread(values[theirs], unit)}",
        ratios(values[ours], values[theirs]),
    )


def write_shards(folder: Path, shard_records: int) -> list[Path]:
    rng = np.random.default_rng(0)
    shards = [folder / f"{number}.bag" for number in range(SHARDS)]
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
    for module in CONTENDERS[name].modules:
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
    CONTENDERS[name].upload(shards, place)
    return time.perf_counter() - start


@contextlib.contextmanager
def cold_loader(name: str, place: Place, workers: int) -> Iterator[Any]:
    cache = Path(tempfile.gettempdir(), "cache")  # LitData resumes only with the same path
    cache.mkdir()
    try:
        with CONTENDERS[name].loader(place, cache, workers) as loader:
            yield loader
    finally:
        shutil.rmtree(cache)


def time_epochs(
    name: str, place: Place, workers: int, count: int
) -> tuple[float, float, float, Checkpoint]:
    """Times the first batch and two epochs, and saves the state during the first."""
    first: list[int] = []
    saved_batches = int(SAVED_AT * count / BATCH_SIZE)
    start = time.perf_counter()
    with cold_loader(name, place, workers) as loader:
        for number, batch in enumerate(loader, 1):
            if number == 1:
                first_batch = time.perf_counter() - start
            first += indices(batch)
            if number == saved_batches:
                checkpoint = Checkpoint(copy.deepcopy(loader.state_dict()), first.copy())
        middle = time.perf_counter()
        second = [index for batch in loader for index in indices(batch)]
        end = time.perf_counter()
    check_once_each(first, count, f"The first epoch of {label(name, workers)}")
    check_once_each(second, count, f"The second epoch of {label(name, workers)}")
    if first == second:
        raise RuntimeError(f"{label(name, workers)} did not shuffle its second epoch anew.")
    return first_batch, middle - start, end - middle, checkpoint


def time_resume(
    name: str, place: Place, workers: int, checkpoint: Checkpoint, shards: list[Path]
) -> float:
    """Times the next batch, and then checks the rest of the epoch byte for byte."""
    start = time.perf_counter()
    with cold_loader(name, place, workers) as loader:
        loader.load_state_dict(checkpoint.state)
        batches = iter(loader)
        first = next(batches)
        seconds = time.perf_counter() - start

        delivered = checkpoint.delivered.copy()
        reference = bagz.Reader(",".join(map(str, shards)), bagz.Reader.Options(max_parallelism=1))
        for batch in itertools.chain([first], batches):
            if batch.numpy().tobytes() != b"".join(reference.read_indices(indices(batch))):
                raise RuntimeError(f"{label(name, workers)} did not return the stored bytes.")
            delivered += indices(batch)
    check_once_each(delivered, len(reference), f"The resumed epoch of {label(name, workers)}")
    return seconds


def indices(batch: Any) -> list[int]:
    return batch.numpy().view(INDEX)[:, 0].tolist()


def check_once_each(delivered: list[int], count: int, what: str) -> None:
    if sorted(delivered) != list(range(count)):
        raise RuntimeError(
            f"{what} had {len(delivered):,} records, {len(set(delivered)):,} of them distinct, "
            f"but should have each of {count:,} once."
        )
