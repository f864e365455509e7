"""How long a pickle dataset takes to open, against unpickling each record to find the offsets.

That is what Chainer's PickleDataset does at every opening. The page cache is warm.
"""

import contextlib
import functools
import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import shardwire
from benchmarks import harness
from benchmarks.report import TIMES, Row, ratios, spread

RECORDS, QUICK_RECORDS = 500_000, 20_000
BASELINE, FIRST, AGAIN = "unpickling each", "first opening", "reopening"


def run(settings: harness.Settings) -> Iterator[Row]:
    count = QUICK_RECORDS if settings.quick else RECORDS
    path = settings.folder / "records.pkl"
    with shardwire.write_pickles(path) as writer:
        for index in range(count):  # about the cheapest to unpickle, which favours the baseline
            writer.write((index, index / 3, f"record {index}"))
    setups = {name: (opener, name, path, count) for name in (BASELINE, FIRST, AGAIN)}
    seconds = harness.race(setups, settings.rounds)
    for name, rounds in seconds.items():
        yield Row(
            f"{count:,} small pickles: {name}",
            spread([1000 * each for each in rounds], " ms"),
            ratio=() if name == BASELINE else ratios(seconds[BASELINE], rounds),
            unit=f"{TIMES} as fast",
            at_least=20 if name == AGAIN else None,
        )


@contextlib.contextmanager
def opener(name: str, path: Path, count: int) -> Iterator[Callable[[], float]]:
    """Opens once, which loads the modules and builds the index, and yields a timed round."""
    cache = path.with_name(f"cache for {name}")
    find = count_by_unpickling if name == BASELINE else functools.partial(count_by_opening, cache)

    def timed() -> float:
        if name == FIRST:
            shutil.rmtree(cache, ignore_errors=True)
        start = time.perf_counter()
        found = find(path)
        seconds = time.perf_counter() - start
        if found != count:
            raise RuntimeError(f"{name} found {found:,} records of {count:,}.")
        return seconds

    timed()
    yield timed


def count_by_opening(cache: Path, path: Path) -> int:
    with shardwire.open(path, cache_dir=cache) as source:
        return len(source)


def count_by_unpickling(path: Path) -> int:
    offsets = []
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            offset = file.tell()
            pickle.load(file)
            offsets.append(offset)
    return len(offsets)
