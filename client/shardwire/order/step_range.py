"""Says which steps of a run a plan's batch numbers stand for, as a `range` that may be endless."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from reprlib import repr as brief
from typing import SupportsIndex

from shardwire_core.arguments import as_integer


@dataclass(frozen=True)
class StepRange:
    """Batch k is step `first + k * stride`. Only a slice has other values than 0 and 1."""

    count: int | None
    first: int = 0
    stride: int = 1

    def __str__(self) -> str:
        stop = -1 if self.count is None else self.first + self.count * self.stride
        return f"[{self.first}:{'' if stop < 0 else stop}:{self.stride}]"

    def step(self, k: SupportsIndex, or_end: bool = False) -> int:
        """Returns the step of batch k, which is checked like an index of a list."""
        number = as_integer(k)
        if number is None:
            raise TypeError(f"A batch number must be an integer, not {brief(k)}.")
        if self.count is None:
            if number < 0:
                raise IndexError(f"A plan with epochs=None has no end to count {number} from.")
        elif not -self.count <= number < self.count + or_end:
            raise IndexError(f"{number:,} is out of range for a plan of {self.count:,} batches.")
        elif number < 0:
            number += self.count
        return self.first + number * self.stride

    def sliced(self, part: slice) -> "StepRange":
        count = self.count
        if count is None:
            if any(bound is not None and bound < 0 for bound in (part.start, part.stop, part.step)):
                raise IndexError("A plan with epochs=None has no end to slice back from.")
            count = max(part.start or 0, part.stop or 0)  # long enough to clip neither
        chosen = range(count)[part]
        count = max(0, -((chosen.start - chosen.stop) // chosen.step))  # len overflows at 2**63
        return StepRange(
            None if self.count is None and part.stop is None else count,
            self.first + chosen.start * self.stride,
            self.stride * chosen.step,
        )

    def below(self, step: int) -> slice:
        """Returns the batches whose steps lie before `step`."""
        if self.stride > 0:
            return slice(max(0, -((self.first - step) // self.stride)))
        return slice(max(0, (self.first - step) // -self.stride + 1), None)

    def chunks(self, size: int) -> Iterator[range]:
        """All the steps, `size` at a time."""
        for k in itertools.count(0, size) if self.count is None else range(0, self.count, size):
            stop = k + size if self.count is None else min(k + size, self.count)
            yield range(self.first + k * self.stride, self.first + stop * self.stride, self.stride)
