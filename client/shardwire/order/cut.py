"""Cuts one epoch into steps, and says which positions of each step fall to a rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError

Tail: TypeAlias = Literal["pad", "exact", "spread", "fill", "drop"]


@dataclass(frozen=True)
class _ShortStep:
    """A step at the end of an epoch that has fewer records than the others."""

    start: int  # its first position, on any rank
    share: range  # this rank's positions
    repeats: range  # the positions that pad them, modulo the length

    @property
    def size(self) -> int:
        return len(self.share) + len(self.repeats)


@dataclass(frozen=True)
class Cut:
    """How an epoch divides into steps from `offset` on, and which positions fall to one rank."""

    length: int
    offset: int
    batch_size: int
    rank: int
    step_size: int
    full_steps: int
    records: int  # that all ranks read together, repeats aside
    short_steps: tuple[_ShortStep, ...]

    @classmethod
    def of(
        cls, length: int, offset: int, batch_size: int, rank: int, world_size: int, tail: Tail
    ) -> Self:
        step_size = batch_size * world_size
        full_steps, left = divmod(length - offset, step_size)
        counts = [left] if left and tail != "drop" else []
        if tail == "spread" and 0 < left < world_size:
            if not full_steps or batch_size == 1:
                raise ConfigError(
                    f"{length - offset:,} records cannot be dealt to {world_size:,} ranks in equal "
                    f"numbers of batches of 1 to {batch_size:,}, each record once. Choose another "
                    "tail: 'exact' allows an empty batch, and 'pad' repeats records.",
                    reason="cannot_spread",
                )
            full_steps, left = full_steps - 1, left + step_size
            counts = [left - left // 2, left // 2]
        start, short_steps = offset + full_steps * step_size, []
        for count in counts:
            each, extra = divmod(count, world_size)
            before, own = rank * each + min(rank, extra), each + (rank < extra)
            size = {"pad": each + (extra > 0), "fill": batch_size}.get(tail, own)
            repeat = (rank * size - before) % length
            share = range(start + before, start + before + own)
            short_steps.append(_ShortStep(start, share, range(repeat, repeat + size - own)))
            start += count
        records = start - offset
        return cls(
            length, offset, batch_size, rank, step_size, full_steps, records, tuple(short_steps)
        )

    @property
    def steps(self) -> int:
        return self.full_steps + len(self.short_steps)

    @property
    def width(self) -> int:
        """The size of the largest batch."""
        if self.full_steps:
            return self.batch_size
        return max((short.size for short in self.short_steps), default=0)

    def taken_before(self, step: int) -> int:
        if step <= self.full_steps:
            return step * self.step_size
        return self.short_steps[step - self.full_steps].start - self.offset

    def positions(self, steps: Ints) -> Ints:
        """Returns a row for each step. That of a short step counts only up to the step's size."""
        if self.full_steps:
            starts = steps * self.step_size + (self.offset + self.rank * self.batch_size)
            grid = starts[:, None] + np.arange(self.width, dtype=np.int64)
        else:
            grid = np.empty((len(steps), self.width), np.int64)
        for rows, short in self.short_rows(steps):
            own, row = len(short.share), np.zeros(self.width, np.int64)
            row[:own] = short.share.start + np.arange(own)
            row[own : short.size] = (
                short.repeats.start + np.arange(short.size - own)
            ) % self.length
            grid[rows] = row
        return grid

    def short_rows(self, steps: Ints) -> Iterator[tuple[Ints, _ShortStep]]:
        """Yields each short step that is among `steps`, and where."""
        for number, short in enumerate(self.short_steps, self.full_steps):
            if len(rows := np.flatnonzero(steps == number)):
                yield rows, short
