"""Packed tokens a second, against plain windows and Grain, and the start of a run, against TRL.

Documents have the lengths of web text, and the page cache is warm. shardwire's packs come from a
server; Grain maps the same file in its own process.

The 10 million documents of the start are real in their index, but their 16 GB of tokens are a
sparse file. TRL packs 1,000 documents at a time, so its pass is timed on a part, in memory, and
scaled.
"""

import contextlib
import functools
import importlib.util
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import shardwire
from benchmarks import harness
from benchmarks.report import TIMES, Row, ratios, spread
from shardwire_core.arrays import Ints, starts_of

MEDIAN_TOKENS, SIGMA, VOCAB_SIZE = 400, 1.2, 50_280
LENGTH, BATCH_SIZE, EPOCHS = 4096, 32, 4
RATE_DOCUMENTS, GRAIN_DOCUMENTS = 80_000, 20_000
GRAIN_BINS = 128  # fewer pad more, and more are slower
START_DOCUMENTS, TRL_DOCUMENTS, START_BATCH_SIZE = 10_000_000, 50_000, 8
START_ROUNDS = 3  # at most: each takes seconds
QUICK_DIVISOR = 16
SAMPLE_SECONDS = 0.02  # between looks at the heap

VIEWS: dict[str, Callable[[Any], shardwire.Source]] = {
    "plain windows": lambda source: source.windows(LENGTH),
    "whole documents": lambda source: source.packed(LENGTH),
    "cut=True": lambda source: source.packed(LENGTH, cut=True),
}
PACKED = list(VIEWS)[1:]


def run(settings: harness.Settings) -> Iterator[Row]:
    for peer in ("grain", "trl"):
        if not importlib.util.find_spec(peer):
            raise harness.MissingToolError(f"{peer} is not installed. Use `make bench`.")
    divisor = QUICK_DIVISOR if settings.quick else 1
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        path = _generate(Path(folder, "rate"), RATE_DOCUMENTS // divisor)
        yield from quality(path)
        yield from rates(path, divisor, settings.rounds)
        yield from starts(Path(folder), divisor, min(settings.rounds, START_ROUNDS))


def _lengths(count: int) -> Ints:
    drawn = np.random.default_rng(0).lognormal(np.log(MEDIAN_TOKENS), SIGMA, count)
    return np.ceil(drawn).astype(np.int64)


def _tokens(count: int) -> Any:
    return np.random.default_rng(0).integers(1, VOCAB_SIZE, count, np.uint16)


def _generate(prefix: Path, count: int, sparse: bool = False) -> Path:
    """Writes a Megatron pair of uint16 tokens."""
    lengths = _lengths(count)
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        for table in lengths.astype("<i4"), 2 * starts_of(lengths)[:-1], np.arange(count + 1):
            table.tofile(index)
    with prefix.with_suffix(".bin").open("wb") as file:
        _tokens(0 if sparse else int(lengths.sum())).tofile(file)
        file.truncate(2 * int(lengths.sum()))
        os.fsync(file.fileno())
    return prefix.with_suffix(".bin")


def quality(path: Path) -> Iterator[Row]:
    source = shardwire.open(path, cache_dir=path.parent)
    lengths = _lengths(len(source))
    padding = 1 - lengths.sum() / (len(source.packed(LENGTH)) * LENGTH)
    yield Row("padding, whole documents", "", [100 * padding], "%", under=1)
    packs = source.packed(LENGTH, cut=True)
    pieces = [each.record for at in range(len(packs)) for each in packs.locate(at)]
    cut = np.bincount(pieces, minlength=len(lengths))[lengths <= LENGTH] > 1
    yield Row("documents cut of those that fit, cut=True", "", [100 * cut.mean()], "%", under=3)
    for name, limit in ("max_tokens", 16_384), ("batch_size", 32):
        limits: dict[str, Any] = {name: limit}
        buckets = source.select(np.flatnonzero(lengths <= 16_384)).bucketed(**limits)
        sizes = [[len(record["input_ids"]) for record in bucket] for bucket in buckets]
        padding = 1 - sum(map(sum, sizes)) / sum(len(each) * max(each) for each in sizes)
        yield Row(f"padding, buckets of {name}={limit}", "", [100 * padding], "%", under=5)


def rates(path: Path, divisor: int, rounds: int) -> Iterator[Row]:
    setups: dict[str, tuple[Any, ...]] = {name: (_served, name, path) for name in VIEWS}
    setups["grain"] = _grain, path, RATE_DOCUMENTS // divisor, GRAIN_DOCUMENTS // divisor
    found = harness.race(setups, rounds)
    measure, peer = f"shuffled {LENGTH:,}-token records", f"Grain {metadata.version('grain')}"
    figures = {name: spread([r / 1e6 for r in each], "M tokens/s") for name, each in found.items()}
    yield Row(f"{measure}: plain windows, remote", figures["plain windows"])
    yield Row(f"{measure}: {peer}, first fit, local", figures["grain"])
    for name in PACKED:
        for other, label, target in ("plain windows", "windows", 0.5), ("grain", "Grain", 5):
            ratio = ratios(found[name], found[other])
            yield Row(
                f"{measure}: {name}, remote", figures[name], ratio, f"{TIMES} {label}", target
            )


def _rate(tokens: int, batches: Iterable[Any]) -> float:
    """Counts tokens without padding."""
    return tokens / harness.time_batches(batches).seconds


@contextlib.contextmanager
def _served(name: str, path: Path) -> Iterator[Callable[[], float]]:
    harness.warm_allocator()
    with harness.served({"paths": path}, cache_dir=path.parent) as documents:
        source = VIEWS[name](documents)
        tokens = sum(np.count_nonzero(record["input_ids"]) for record in source)
        if not 0 <= int(_lengths(len(documents)).sum()) - tokens < LENGTH:
            raise RuntimeError(f"The records of {name} do not hold the file's tokens.")
        plan = shardwire.Plan(source, BATCH_SIZE, epochs=EPOCHS, tail="exact")
        # A view of its own, so that each round lays out its packs.
        yield lambda: _rate(EPOCHS * tokens, harness.streamed(VIEWS[name](documents), plan))


class _Pieces:
    """Documents for Grain, which refuses any that is longer than a pack."""

    def __init__(self, path: Path, count: int) -> None:
        self.tokens, ends = np.asarray(np.memmap(path, np.uint16, "r")), starts_of(_lengths(count))
        self.spans = [
            (at, min(at + LENGTH, end))
            for start, end in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True)
            for at in range(start, end, LENGTH)
        ]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": self.tokens[slice(*self.spans[index])]}


@contextlib.contextmanager
def _grain(path: Path, count: int, taken: int) -> Iterator[Callable[[], float]]:
    import grain

    harness.warm_allocator()
    pieces = _Pieces(path, count)
    some = grain.MapDataset.source(pieces).shuffle(seed=0)[:taken]
    packs = grain.experimental.FirstFitPackIterDataset(
        some.to_iter_dataset(grain.ReadOptions(0, 0)),  # as its docs advise for data in memory
        length_struct={"input_ids": LENGTH},
        num_packing_bins=GRAIN_BINS,
    )
    tokens = sum(np.count_nonzero(pack["input_ids"]) for pack in packs)
    yield lambda: _rate(tokens, packs)


def starts(folder: Path, divisor: int, rounds: int) -> Iterator[Row]:
    count = START_DOCUMENTS // divisor
    paths = {
        name: harness.in_fresh_process(_generate, folder / name, size, True)
        for name, size in (("all", count), ("tenth", count // 10))
    }
    datasets = {name: {"paths": path, "check_tokens": False} for name, path in paths.items()}
    with harness.spawned(_trl, TRL_DOCUMENTS // divisor) as seconds_each:
        theirs = [count * seconds_each() for _ in range(rounds)]
    measure = f"{count:,} documents"
    yield Row(f"{measure}: TRL {metadata.version('trl')}'s pass, scaled", spread(theirs, " s"))
    began = time.perf_counter()
    with shardwire.serve(datasets, cache_dir=folder) as server:
        yield Row(f"{measure}: the server's first start", f"{time.perf_counter() - began:.2f} s")
        for name in PACKED:
            found: dict[str, list[tuple[float, float]]] = {"first batch": [], "resume": []}
            for _ in range(rounds):
                cache = Path(tempfile.mkdtemp(dir=folder))
                for stage, results in found.items():
                    results.append(_start(server.endpoint, "all", name, cache, stage == "resume"))
            for stage, results in found.items():
                seconds = [each for each, _ in results]
                ratio, unit = ratios(seconds, theirs), f"{TIMES} TRL"
                yield Row(
                    f"{measure}: {stage}, {name}", spread(seconds, " s"), ratio, unit, at_most=0.1
                )
            heap = [each for _, each in found["first batch"]]
            _, small = _start(server.endpoint, "tenth", name, folder, False)
            figures = f"{spread(heap, ' MiB')}; {small:.1f} MiB with a tenth of them"
            yield Row(f"{measure}: the client's heap, {name}", figures)


@contextlib.contextmanager
def _trl(count: int) -> Iterator[Callable[[], float]]:
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = starts_of(_lengths(count))
    column = pa.ListArray.from_arrays(offsets, _tokens(int(offsets[-1])).astype(np.int32))
    # Given a fingerprint, since making one would copy the table.
    dataset = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="documents")

    def seconds_each() -> float:
        began = time.perf_counter()
        pack_dataset(dataset, LENGTH, "bfd_split")
        return (time.perf_counter() - began) / count

    yield seconds_each


def _start(*arguments: Any) -> tuple[float, float]:
    """Returns the seconds from `connect` to a batch in a new process, and its heap's growth."""
    with harness.spawned(_starter, *arguments) as call, ThreadPoolExecutor(1) as pool:
        pid = call("pid")
        peak = before = harness.heap_of(pid)
        starting = pool.submit(call, "start")
        while not starting.done():
            time.sleep(SAMPLE_SECONDS)
            peak = max(peak, harness.heap_of(pid))
        return starting.result(), (peak - before) / (1 << 20)


@contextlib.contextmanager
def _starter(
    endpoint: str, dataset: str, name: str, cache: Path, resume: bool
) -> Iterator[Callable[[str], Any]]:
    os.environ["SHARDWIRE_CACHE_DIR"] = str(cache)
    connect, make_plan = (
        shardwire.connect,
        functools.partial(shardwire.Plan, batch_size=START_BATCH_SIZE),
    )

    def start() -> float:
        began = time.perf_counter()
        source = VIEWS[name](connect(endpoint, dataset))
        plan = make_plan(source)
        if resume:
            plan = make_plan(source, state=plan.state(len(plan) // 2))
        with source.stream(plan) as batches:
            next(batches)
            return time.perf_counter() - began

    yield lambda request: {"pid": os.getpid, "start": start}[request]()
