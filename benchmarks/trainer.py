"""A stand-in for a training loop, which notes how long it waits for its batches.

A step is a sleep: like a step on an accelerator, it leaves the processor and the GIL free.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import shardwire
from benchmarks import proxy
from benchmarks.datasets import Dataset
from benchmarks.harness import HOST
from benchmarks.report import Row, spread
from support.lanes import offer

STEP_SECONDS = 0.005
ROUND_TRIP_SECONDS = 0.020

Connect = Callable[[], shardwire.Source]


@dataclass(frozen=True)
class Waits:
    first_batch: float  # seconds; paid once, so left out of the others
    longest: float  # seconds
    mean: float  # seconds
    share: float  # of the time from the first batch to the last


def as_tensor(records: list[bytes]) -> Any:
    import torch

    return torch.frombuffer(bytearray().join(records), dtype=torch.uint8).view(len(records), -1)


def train(batches: Iterable[object]) -> Waits:
    """Takes a step for each batch. Pass a generator, so that starting it counts as a wait."""
    waits, arrivals = [], []
    asked = time.perf_counter()
    for batch in batches:
        arrivals.append(time.perf_counter())
        waits.append(arrivals[-1] - asked)
        time.sleep(STEP_SECONDS)
        del batch  # freeing a batch is part of the step
        asked = time.perf_counter()
    first, *rest = waits
    return Waits(first, max(rest), sum(rest) / len(rest), sum(rest) / (arrivals[-1] - arrivals[0]))


@contextlib.contextmanager
def far_away(dataset: Dataset) -> Iterator[Connect]:
    """Serves a dataset a round trip away, by gRPC and the lane alike. The result can be pickled."""
    with (
        shardwire.serve({"bench": dataset.path}) as server,
        proxy.delayed(server.endpoint, ROUND_TRIP_SECONDS) as endpoint,
        proxy.delayed(f"{HOST}:{offer(server.endpoint).port}", ROUND_TRIP_SECONDS) as lane,
    ):
        yield partial(shardwire.connect, endpoint, direct={endpoint: int(lane.rpartition(":")[2])})


def waiting(what: str, rounds: Sequence[Waits], under: float | None = 2) -> Row:
    return Row(
        f"{STEP_SECONDS * 1000:g} ms steps across a "
        f"{ROUND_TRIP_SECONDS * 1000:g} ms round trip, {what}",
        f"mean wait {spread([1000 * each.mean for each in rounds], ' ms')}; "
        f"longest {spread([1000 * each.longest for each in rounds], ' ms')}",
        ratio=[100 * each.share for each in rounds],
        unit="% waiting",
        under=under,
    )
