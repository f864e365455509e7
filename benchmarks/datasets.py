"""Generates the records that are measured, and the order in which they are read.

Records are random bytes in one uncompressed BagZ file, so that no contender gains by compression.
"""

import io
import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import bagz
import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Settings
from support.shards import write_bag

Batches = list[NDArray[np.int64]]

DATASET_BYTES = 128 << 20  # well beyond a core's share of the processor's cache
QUICK_DATASET_BYTES = 16 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    smallest: int  # bytes a record; sizes are spread evenly up to `largest`
    largest: int
    batch_size: int

    def __str__(self) -> str:
        return f"{self.name} records, batches of {self.batch_size:,}"


SMALL = Workload("256 B", 256, 256, batch_size=1024)
VARIED = Workload("64 to 448 B", 64, 448, batch_size=1024)
MEDIUM = Workload("4 KiB", 4096, 4096, batch_size=256)
LARGE = Workload("110 KB", 110_000, 110_000, batch_size=32)


@dataclass(frozen=True)
class Dataset:
    path: Path
    length: int

    def shuffled(self, batch_size: int, epochs: int) -> Batches:
        """Returns full batches, cut from one sequence of indices whatever their size."""
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.permutation(self.length) for _ in range(epochs)])
        return list(order[: len(order) - len(order) % batch_size].reshape(-1, batch_size))

    def reader(self) -> bagz.Reader:
        options = bagz.Reader.Options(
            limits_storage=bagz.LimitsStorage.IN_MEMORY,
            max_parallelism=1,  # the default starts a thread pool per call, and is far slower
        )
        return bagz.Reader(str(self.path), options)


def generate(workload: Workload, settings: Settings, times: int = 1) -> Dataset:
    """Writes the workload's file, unless an earlier suite has."""
    total = times * (QUICK_DATASET_BYTES if settings.quick else DATASET_BYTES)
    length = 2 * total // (workload.smallest + workload.largest)
    path = settings.folder / f"{workload.smallest}-{workload.largest}-{length}.bag"
    if not path.exists():
        rng = np.random.default_rng(0)
        sizes = rng.integers(workload.smallest, workload.largest, length, endpoint=True)
        noise = io.BytesIO(rng.bytes(int(sizes.sum())))
        write_bag(path, map(noise.read, sizes.tolist()))
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or the kernel writes it out during somebody's round
    return Dataset(path, length)


def generate_text(workload: Workload, settings: Settings) -> Dataset:
    """Compressed records of real text: pieces of the interpreter's own library."""
    total = QUICK_DATASET_BYTES if settings.quick else DATASET_BYTES
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(source.read_bytes() for source in sources)
    path, length = settings.folder / "text.bagz", total // workload.largest
    starts = np.random.default_rng(0).integers(0, len(text) - workload.largest, length)
    write_bag(path, (text[start : start + workload.largest] for start in starts.tolist()))
    return Dataset(path, length)
