"""Shuffled rows of a table from a server, against pyarrow's `dataset.take` on the local files.

The rows are those of a CarbonData folder, repeated to make a table worth caching, and written
once more as Parquet with pyarrow's defaults. Every contender ends with a list of dicts.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.dataset as ds
import pyarrow.parquet as pq

import shardwire
from benchmarks import harness, shared_tables
from benchmarks.report import TIMES, Row, spread

VARIABLE = "SHARDWIRE_BENCH_CARBON"
SAMPLE = Path(__file__).resolve().parents[2] / "shared/samples/carbon/public_pycarbon_mnist"
TABLE_BYTES, QUICK_TABLE_BYTES = 128 << 20, 16 << 20  # decoded
BATCH_SIZE = 256
TAKEN_BATCHES = 2  # pyarrow decodes nearly the whole table for each
BASELINE, PARQUET, CARBON = "pyarrow's dataset.take, local", "Parquet", "CarbonData"
TENTH, NONE = "Parquet, memory cache a tenth of the data", "Parquet, no memory cache"

# A timing, and the server's heap in bytes afterwards.
Round = Callable[[], tuple[harness.Timing, int]]


def run(settings: harness.Settings) -> Iterator[Row]:
    carbon, parquet = settings.folder / "carbon", settings.folder / "parquet"
    size = write_tables(carbon, parquet, QUICK_TABLE_BYTES if settings.quick else TABLE_BYTES)
    setups = {
        BASELINE: (taken, parquet),
        PARQUET: (served, parquet, parquet, 2 * size),
        CARBON: (served, carbon, parquet, 2 * size),
        TENTH: (served, parquet, parquet, size // 10),
        NONE: (served, parquet, parquet, 0),
    }
    results = harness.race(setups, settings.rounds)
    timings = {name: [timing for timing, _ in rounds] for name, rounds in results.items()}
    yield harness.rate_row(f"{size / 1e6:,.0f} MB of rows: {BASELINE}", timings[BASELINE])
    for name, other, target in (
        (PARQUET, BASELINE, 10),
        (CARBON, PARQUET, 0.5),
        (TENTH, PARQUET, 0.3),
    ):
        against = "pyarrow" if other == BASELINE else other
        measure = f"remote, warm: {name}"
        yield harness.rate_row(measure, timings[name], timings[other], against, target)
    heaps = {name: [heap / 1e6 for _, heap in rounds] for name, rounds in results.items()}
    added = [ours - bare for ours, bare in zip(heaps[TENTH], heaps[NONE], strict=True)]
    yield Row(
        f"the server's heap, with a memory cache of {size / 1e7:,.1f} MB",
        f"{spread(heaps[TENTH], ' MB')}; with none {spread(heaps[NONE], ' MB')}; "
        f"with room for all {spread(heaps[PARQUET], ' MB')}",
        [max(0.0, each) / (size / 1e7) for each in added],
        unit=f"{TIMES} the bound added",
        under=1,
    )
    yield from shared_tables.run(settings)


def write_tables(carbon: Path, parquet: Path, wanted: int) -> int:
    """The same rows in the same files, in both formats. Returns their decoded size."""
    folder = Path(os.environ.get(VARIABLE) or SAMPLE)
    if not (files := sorted(folder.glob("*.carbondata"))):
        raise harness.MissingToolError(
            f"{folder} holds no .carbondata file; name a folder that does in {VARIABLE}."
        )
    carbon.mkdir()
    parquet.mkdir()
    size = count = 0
    while size < wanted:
        file = files[count % len(files)]
        with shardwire.open(file, cache_size=0) as source:
            table = source.get_table(range(len(source)))
        shutil.copyfile(file, carbon / f"{count:05}.carbondata")
        pq.write_table(table, parquet / f"{count:05}.parquet")
        size, count = size + table.nbytes, count + 1
    return size


@contextlib.contextmanager
def taken(folder: Path) -> Iterator[Round]:
    harness.warm_allocator()
    dataset = ds.dataset(folder)
    plan = shardwire.Plan(dataset.count_rows(), batch_size=BATCH_SIZE, epochs=None)
    batches = [plan[at] for at in range(TAKEN_BATCHES)]
    dataset.take(batches[0])
    yield lambda: (harness.time_batches(dataset.take(each).to_pylist() for each in batches), 0)


@contextlib.contextmanager
def served(folder: Path, reference: Path, memory: int) -> Iterator[Round]:
    """Checks a batch and reads an epoch, which warms the caches, and yields a timed epoch."""
    harness.warm_allocator()
    cache = folder.with_name(f"cache of {folder.name} {memory}")
    with (
        shardwire.serve({"table": folder}, cache_dir=cache, memory_cache_size=memory) as server,
        shardwire.connect(server.endpoint) as source,
    ):
        plan = shardwire.Plan(source, batch_size=BATCH_SIZE)
        if source.get_batch(plan[0]) != ds.dataset(reference).take(plan[0]).to_pylist():
            raise RuntimeError(f"{folder} does not give the rows that pyarrow reads.")

        def epoch() -> harness.Timing:
            return harness.time_batches(harness.streamed(source, plan))

        epoch()
        yield lambda: (epoch(), harness.heap_of(server.pid))
