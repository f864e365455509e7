"""A stand-in for a training loop, which notes how long it waits for its batches.

A step is a sleep: like a step on an accelerator, it leaves the processor and the GIL free.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

STEP_SECONDS = 0.005
ROUND_TRIP_SECONDS = 0.020


@dataclass(frozen=True)
class Waits:
    first_batch: float  # seconds; paid once, so left out of the others
    longest: float  # seconds
    mean: float  # seconds
    share: float  # of the time from the first batch to the last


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
