"""Shuffled epochs of tar shards and of MDS, against the libraries that wrote them; and reopening.

All read local files from a warm page cache, and end with lists of undecoded samples. Each peer runs
with and without worker processes, and its better rate counts. shardwire runs in one process.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import shardwire
from benchmarks import harness
from benchmarks.loaders_contenders import CORES, environment
from benchmarks.report import TIMES, Row, ratios, spread

# What a sample's larger part is like: its bytes, the samples, and a batch's samples.
SIZES = {"2 KB": (2_000, 10_000, 256), "100 KB": (100_000, 2_000, 64)}
SHARDS, SHUFFLE_BUFFER, QUICK_SHARE = 8, 1000, 10
HIDDEN = shutil.ignore_patterns(".*")
PEERS = {"tar": "webdataset", "MDS": "Mosaic"}


def run(settings: harness.Settings) -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ("webdataset", "streaming"))):
        raise harness.MissingToolError("it needs webdataset and Mosaic; run it with `make bench`.")
    os.environ |= environment(settings.folder)
    with harness.spawned(contextlib.nullcontext, peer) as theirs:  # which imports torch only once
        for (format, name), size in itertools.product(PEERS.items(), SIZES):
            part_bytes, count, batch = SIZES[size]
            count //= QUICK_SHARE if settings.quick else 1
            folder = settings.folder / f"{format}-{part_bytes}"
            theirs("write", format, folder, part_bytes, count)
            with harness.spawned(reader, folder, batch) as ours:
                peers = {
                    f"{name} with {workers} workers": functools.partial(
                        theirs, "read", format, folder, batch, workers
                    )
                    for workers in (0, CORES)
                }
                timings = harness.alternate({"ours": ours, **peers}, settings.rounds)
            if {each.records for rounds in timings.values() for each in rounds} != {count}:
                raise RuntimeError(f"Not every reader of {format} gave {count:,} samples.")
            best = max(peers, key=lambda each: statistics.median(harness.rates(timings[each])))
            measure = f"{format}, samples of {size}, shuffled"
            yield harness.rate_row(f"{measure}: {best}", timings[best])
            yield harness.rate_row(f"{measure}: shardwire", timings["ours"], timings[best], name, 2)
            first, again = zip(
                *harness.in_fresh_process(openings, folder, settings.rounds), strict=True
            )
            yield Row(
                f"{format}, {count:,} samples of {size}: first opening; reopening",
                "; ".join(spread([1000 * s for s in each], " ms") for each in (first, again)),
                ratios(first, again),
                f"{TIMES} as fast",
            )


@contextlib.contextmanager
def reader(folder: Path, batch: int) -> Iterator[Callable[[], harness.Timing]]:
    harness.warm_allocator()
    seeds = itertools.count()
    with shardwire.open(folder, cache_dir=folder / ".cache") as source:

        def epoch() -> harness.Timing:
            plan = shardwire.Plan(source, batch, seed=next(seeds))
            return harness.time_batches(harness.streamed(source, plan))

        epoch()
        yield epoch


def openings(folder: Path, rounds: int) -> list[tuple[float, float]]:
    """Times opening with an empty cache, and then again."""

    def timed(cache: Path) -> float:
        start = time.perf_counter()
        shardwire.open(folder, cache_dir=cache).close()
        return time.perf_counter() - start

    caches = [folder / f".cache-{number}" for number in range(1 + rounds)]
    return [(timed(cache), timed(cache)) for cache in caches][1:]  # the first loads modules


def peer(action: str, *arguments: Any) -> Any:
    if action == "write":
        return write(*arguments)
    return harness.time_batches(batch for batch in loader(*arguments))


def write(format: str, folder: Path, part_bytes: int, count: int) -> None:
    import streaming
    import webdataset

    harness.warm_allocator()
    folder.mkdir()
    if format == "tar":
        writer = webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=count // SHARDS, verbose=0)
    else:
        columns, limit = {"jpg": "bytes", "cls": "int"}, part_bytes * count // SHARDS
        writer = streaming.MDSWriter(out=str(folder), columns=columns, size_limit=limit)
    rng = random.Random(0)
    with writer:
        for index in range(count):
            data = rng.randbytes(rng.randint(part_bytes // 2, part_bytes * 3 // 2))
            writer.write({"__key__": f"{index:07}", "jpg": data, "cls": index % 1000})


@functools.lru_cache(2)
def loader(format: str, folder: Path, batch: int, workers: int) -> Iterable[list[Any]]:
    """Makes a peer's loader, and runs one epoch, which starts its workers."""
    import streaming
    import webdataset
    from torch.utils.data import DataLoader

    if format == "tar":
        shards = sorted(map(str, folder.glob("*.tar")))
        dataset = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(SHUFFLE_BUFFER)
    else:
        # Each dataset needs a folder of its own.
        local = shutil.copytree(
            folder, folder / f".{workers}", ignore=HIDDEN, copy_function=os.link
        )
        dataset = streaming.StreamingDataset(local=str(local), shuffle=True, batch_size=batch)
    # Linux's default, which a spawned process does not inherit.
    forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    made = DataLoader(dataset, batch, num_workers=workers, collate_fn=list, **forked)
    sum(map(len, made))
    return made
