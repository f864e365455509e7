"""The memory of processes that each open the same table, as a loader's workers or ranks do."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import shardwire
from benchmarks import harness
from benchmarks.report import TIMES, Row, ratios, spread

WORKERS = 4
# Just under the default `memory_cache_size`, so that each process could keep all of it.
FILES, QUICK_FILES, FILE_ROWS, GROUP_ROWS, ROW_BYTES = 15, 1, 16_384, 2048, 4096
BATCH_SIZE = 256


def run(settings: harness.Settings) -> Iterator[Row]:
    files = QUICK_FILES if settings.quick else FILES
    folder = write_table(settings.folder / "shared table", files)
    one, all_ = zip(
        *((memory_of(folder, 1), memory_of(folder, WORKERS)) for _ in range(settings.rounds)),
        strict=True,
    )
    yield Row(
        f"memory (PSS) of {WORKERS} processes that read an epoch of one table of "
        f"{files * FILE_ROWS * ROW_BYTES / 1e6:,.0f} MB",
        f"{spread(all_, ' MB')}; one process {spread(one, ' MB')}",
        ratios(all_, one),
        unit=f"{TIMES} one process's",
        under=1.5,
    )


def write_table(folder: Path, files: int) -> Path:
    folder.mkdir()
    data = np.random.default_rng(0).bytes(FILE_ROWS * ROW_BYTES)
    cells = [data[at : at + ROW_BYTES] for at in range(0, len(data), ROW_BYTES)]
    for file in range(files):
        table = pa.table({"id": np.arange(FILE_ROWS) + file * FILE_ROWS, "data": cells})
        pq.write_table(table, folder / f"{file:02}.parquet", GROUP_ROWS, use_dictionary=False)
    return folder


def memory_of(folder: Path, workers: int) -> float:
    """Starts new interpreters on an empty cache, and sums their MB once all have read a share."""
    with TemporaryDirectory(dir=folder.parent) as cache, contextlib.ExitStack() as stack:
        reads = [
            stack.enter_context(harness.spawned(_worker, folder, cache, rank, workers))
            for rank in range(workers)
        ]
        with ThreadPoolExecutor(workers) as threads:
            processes = list(threads.map(lambda read: psutil.Process(read()), reads))
        return float(sum(process.memory_full_info().pss for process in processes) / 1e6)


@contextlib.contextmanager
def _worker(folder: Path, cache: str, rank: int, workers: int) -> Iterator[Callable[[], int]]:
    def read() -> int:
        plan = shardwire.Plan(source, BATCH_SIZE, rank=rank, world_size=workers)
        for indices, batch in zip(plan, harness.streamed(source, plan), strict=True):
            if [row["id"] for row in batch] != indices.tolist():
                raise RuntimeError(f"{folder} does not give the rows that were asked for.")
        return psutil.Process().pid

    with shardwire.open(folder, cache_dir=cache) as source:
        yield read
