"""JSONL against Hugging Face `datasets` and `wc -l`, and TFRecord against `tf.data`.

The files are local, and in the page cache. JSONL holds pieces of the interpreter's own library.
Imports are left out of every time. `datasets` gives a batch as columns, which is its fastest form.
"""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shardwire
from benchmarks import datasets, harness
from benchmarks.report import TIMES, Row, ratios, spread

JSONL_BYTES, QUICK_JSONL_BYTES = 256 << 20, 16 << 20
FILES, BATCH_SIZE = 4, 256
LONGEST_TEXT = 4000  # characters, which makes a line about as long as one of C4
PEERS_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def run(settings: harness.Settings) -> Iterator[Row]:
    os.environ.update(PEERS_ENVIRONMENT, HF_HOME=str(settings.folder / "hf"))
    plain, packed = write_jsonl(settings)
    for name, files in ("JSONL", plain), ("gzipped JSONL", packed):
        setups = {each: (jsonl_round, each, files) for each in ("shardwire", "datasets")}
        results = harness.race(setups, settings.rounds)
        (ours, our_rates), (theirs, their_rates) = (zip(*results[n], strict=True) for n in setups)
        yield Row(
            f"{name}: time to the first shuffled batch",
            f"{milliseconds(ours)}; datasets {milliseconds(theirs)}",
            ratios(ours, theirs),
            f"{TIMES} datasets'",
            at_most=0.333,
        )
        yield harness.rate_row(f"{name}, shuffled: datasets", their_rates)
        yield harness.rate_row(f"{name}, shuffled", our_rates, their_rates, "datasets", 1)
        yield reopening(name, files, settings)
    for files in plain, plain[:1]:
        setups = {"shardwire": (opening, files, True), "wc": (counting, files)}
        seconds = harness.race(setups, settings.rounds)
        size = sum(file.stat().st_size for file in files)
        yield Row(
            f"indexing {size / 1e6:,.0f} MB of JSONL in {len(files)} file{'s' * (len(files) > 1)}",
            f"{milliseconds(seconds['shardwire'])}; wc -l {milliseconds(seconds['wc'])}",
            ratios(seconds["wc"], seconds["shardwire"]),
            f"{TIMES} the speed of wc -l",
            at_least=0.5,
        )
    with harness.spawned(tf_data) as tensorflow:  # one process, since its import is slow
        for workload in datasets.VARIED, datasets.MEDIUM, datasets.LARGE:
            records, size = datasets.generate(workload, settings), workload.batch_size
            files = tensorflow(records, None)
            with harness.spawned(streaming, files, size) as stream:
                calls = {"shardwire": stream, "tf.data": partial(tensorflow, files, size)}
                timings = harness.alternate(calls, settings.rounds)
            yield harness.rate_row(f"TFRecord, {workload}: tf.data, in order", timings["tf.data"])
            measure = f"TFRecord, {workload}, shuffled"
            yield harness.rate_row(measure, timings["shardwire"], timings["tf.data"], "tf.data", 1)
    yield reopening("TFRecord", files, settings)
    records = datasets.generate(datasets.MEDIUM, settings)
    yield reopening("ArrayRecord", harness.in_fresh_process(write_array_records, records), settings)


def milliseconds(seconds: Any) -> str:
    return spread([1000 * each for each in seconds], " ms")


def reopening(name: str, files: list[Path], settings: harness.Settings) -> Row:
    """Also counts what is read with system calls, which a scan would make 100%."""
    results = harness.race({name: (reopened, files)}, settings.rounds)[name]
    size = sum(file.stat().st_size for file in files)
    shares = [100 * read / size for _, read in results]
    times = milliseconds(seconds for seconds, _ in results)
    return Row(f"reopening {name}", times, shares, "% of the files' size read", under=5)


def write_jsonl(settings: harness.Settings) -> tuple[list[Path], list[Path]]:
    """Writes the plain files, and the first of them again as gzipped ones."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(source.read_text("utf-8") for source in sources)
    size, rng = QUICK_JSONL_BYTES if settings.quick else JSONL_BYTES, np.random.default_rng(0)
    plain = [settings.folder / f"text-{number}.jsonl" for number in range(FILES)]
    for path in plain:
        with path.open("w") as file:
            for number in range(2 * size // LONGEST_TEXT // FILES):
                start, length = rng.integers([len(text) - LONGEST_TEXT, LONGEST_TEXT]).tolist()
                row = {"text": text[start : start + length], "id": number, "url": f"a.b/{start}"}
                file.write(json.dumps(row) + "\n")
            os.fsync(file.fileno())  # or the kernel writes it out during somebody's round
    packed = [path.with_suffix(".jsonl.gz") for path in plain]
    lines = plain[0].read_bytes().splitlines(True)
    for number, path in enumerate(packed):
        path.write_bytes(gzip.compress(b"".join(lines[number::FILES]), 3))
    return plain, packed


def write_array_records(records: datasets.Dataset) -> list[Path]:
    from array_record.python.array_record_module import ArrayRecordWriter

    return _write_shards(records, "array_record", lambda at: ArrayRecordWriter(at, "group_size:1"))


def _write_shards(records: datasets.Dataset, suffix: str, writer_for: Any) -> list[Path]:
    paths = [records.path.with_suffix(f".{number}.{suffix}") for number in range(FILES)]
    every = records.reader().read()
    for number, path in enumerate(paths):
        with contextlib.closing(writer_for(str(path))) as writer:
            for record in every[number::FILES]:
                writer.write(record)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return paths


def cache_for(files: list[Path], name: str, empty: bool = False) -> Path:
    folder = files[0].with_name(f"cache for {name}")
    if empty:
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def shuffled(source: shardwire.Source, batch_size: int) -> Iterator[list[Any]]:
    return harness.streamed(source, shardwire.Plan(source, batch_size, seed=0))


@contextlib.contextmanager
def jsonl_round(name: str, files: list[Path]) -> Iterator[Callable[[], Any]]:
    """A round starts with an empty cache, and times the first batch and then the others."""

    def ours(files: list[Path], cache: Path) -> Iterator[list[Any]]:
        with shardwire.open(files, cache_dir=cache) as source:
            yield from shuffled(source, BATCH_SIZE)

    def theirs(files: list[Path], cache: Path) -> Iterator[list[Any]]:
        from datasets import load_dataset

        names = list(map(str, files))
        rows = load_dataset("json", data_files=names, split="train", cache_dir=str(cache))
        for batch in rows.shuffle(seed=0).iter(BATCH_SIZE):
            yield batch["text"]

    def timed(files: list[Path] = files) -> tuple[float, harness.Timing]:
        batches = (ours if name == "shardwire" else theirs)(files, cache_for(files, name, True))
        start = time.perf_counter()
        next(batches)
        return time.perf_counter() - start, harness.time_batches(batches)

    timed(files[:1])
    yield timed


@contextlib.contextmanager
def opening(files: list[Path], first: bool) -> Iterator[Callable[[], float]]:
    def timed() -> float:
        cache, start = cache_for(files, "opening", first), time.perf_counter()
        shardwire.open(files, cache_dir=cache).close()
        return time.perf_counter() - start

    timed()
    yield timed


@contextlib.contextmanager
def reopened(files: list[Path]) -> Iterator[Callable[[], tuple[float, int]]]:
    def read() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    def timed() -> tuple[float, int]:
        before = read()
        return open_them(), read() - before

    with opening(files, False) as open_them:
        yield timed


@contextlib.contextmanager
def counting(files: list[Path]) -> Iterator[Callable[[], float]]:
    def timed() -> float:
        start = time.perf_counter()
        subprocess.run(["wc", "-l", *files], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    yield timed


@contextlib.contextmanager
def streaming(files: list[Path], batch_size: int) -> Iterator[Callable[[], harness.Timing]]:
    harness.warm_allocator()
    with shardwire.open(files, cache_dir=cache_for(files, "streaming")) as source:
        harness.time_batches(shuffled(source, batch_size))
        yield lambda: harness.time_batches(shuffled(source, batch_size))


@contextlib.contextmanager
def tf_data() -> Iterator[Callable[..., Any]]:
    """Given records and no batch size, writes their files. Given those, times reading them.

    Batches stay tensors, which spares tf.data the making of Python's objects.
    """
    import tensorflow as tf

    def call(given: Any, batch_size: int | None) -> Any:
        if batch_size is None:
            return _write_shards(given, "tfrecord", tf.io.TFRecordWriter)
        records = tf.data.TFRecordDataset(list(map(str, given)))
        return harness.time_batches(records.batch(batch_size).prefetch(tf.data.AUTOTUNE))

    harness.warm_allocator()
    yield call
