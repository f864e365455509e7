"""Cuts a run's epochs into steps, and computes one rank's batches many at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, Literal, Self, TypeAlias

import numpy as np

from shardwire.order.feistel import CHUNK, MAX_LENGTH, Permutation
from shardwire.order.state import MIXTURE, Position
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy

Tail: TypeAlias = Literal["pad", "exact", "spread", "fill", "drop"]

_BLOCK_BATCHES: Final = 1024  # the most in a block: each is an object, however few its indices
_CACHED_BLOCKS: Final = 4  # enough for a reader that runs ahead and a few that follow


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
        """A row for each step. That of a short step counts only up to the step's size."""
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
        """Each short step that is among `steps`, and where."""
        for number, short in enumerate(self.short_steps, self.full_steps):
            if len(rows := np.flatnonzero(steps == number)):
                yield rows, short


@dataclass(frozen=True)
class Steps:
    """One rank's steps from `start` on, without end: the `first` epoch, then `whole` ones."""

    start: Position
    first: Cut
    whole: Cut
    order: Permutation | None

    @lazy
    def block_batches(self) -> int:
        """How many batches to compute at once."""
        width = max(self.first.width, self.whole.width, 1)
        return max(1, min(CHUNK // width, _BLOCK_BATCHES))

    def total(self, epochs: int | None) -> int | None:
        """The number of steps up to the end of a run of `epochs`."""
        if epochs is None:
            return None
        later = epochs - self.start.epoch - 1
        return 0 if later < 0 else self.first.steps + later * self.whole.steps

    def locate(self, step: int) -> tuple[int, Cut, int]:
        """A step's epoch, how that is cut, and the step's number within it."""
        if step < self.first.steps:
            return self.start.epoch, self.first, step
        passed, within = divmod(step - self.first.steps, max(self.whole.steps, 1))
        return self.start.epoch + 1 + passed, self.whole, within

    def start_of(self, epoch: int) -> Position:
        """Where `epoch` starts. Earlier epochs are taken to have been cut as these are."""
        later = epoch - self.start.epoch - 1
        if later < 0:
            return Position(self.start.order, epoch, 0, epoch * self.whole.records)
        seen = self.start.records_seen + self.first.records + later * self.whole.records
        return Position(self.start.order, epoch, 0, seen)

    def position(self, step: int) -> Position:
        """The position just before `step`."""
        if step == 0:
            return self.start
        epoch, cut, within = self.locate(step)
        base, taken = self._entry(epoch), cut.taken_before(within)
        return replace(base, offset=base.offset + taken, records_seen=base.records_seen + taken)

    def _entry(self, epoch: int) -> Position:
        """Where these steps enter `epoch`."""
        return self.start if epoch == self.start.epoch else self.start_of(epoch)

    def batches(self, steps: range) -> list[Ints]:
        """The batches of `steps`, as views that overlap neither each other nor anything else."""
        if steps.step < 0:
            return self.batches(steps[::-1])[::-1]
        early = len(range(steps.start, min(steps.stop, self.first.steps), steps.step))
        return self._alike(steps[:early]) + self._alike(steps[early:])

    def _alike(self, steps: range) -> list[Ints]:
        """The batches of rising steps whose epochs are all cut the same way."""
        if not steps:
            return []
        epoch, cut, within = self.locate(steps[0])
        fits = within + len(steps) * steps.step <= MAX_LENGTH
        numbers = within + np.arange(len(steps), dtype=np.int64 if fits else object) * steps.step
        passed, local = numbers // cut.steps, (numbers % cut.steps).astype(np.int64)
        grid = cut.positions(local)
        if self.start.order == MIXTURE:
            entry = self._entry(epoch)
            earlier = entry.records_seen - entry.offset
            if earlier + int(passed[-1]) * cut.records + cut.length > MAX_LENGTH:
                raise IndexError(
                    f"A mix ends after 2**63 - 1 records, before epoch {epoch:,} does."
                )
            grid += (earlier + passed * cut.records).astype(np.int64)[:, None]
        elif self.order and passed[-1]:
            epochs = (passed if fits else passed % 2**64).astype(np.uint64)
            grid = self.order.take(grid, epochs[:, None] + np.uint64(epoch % 2**64))
        elif self.order:
            grid = self.order.take(grid, epoch)
        batches = list(grid)
        for rows, short in cut.short_rows(local):
            for row in rows.tolist():
                batches[row] = batches[row][: short.size]
        return batches


class BlockCache:
    """The last few blocks of batches that were asked for by number.

    It takes no lock, which a fork could copy while held. Each attribute is replaced whole, so a
    race costs at worst a block computed twice.
    """

    def __init__(self, steps: Steps, end: int | None) -> None:
        self._steps = steps
        self._end = end
        self._blocks: tuple[tuple[range, list[Ints]], ...] = ()
        self._last_move = (0, 0)  # the step last asked for, and its distance from the one before

    def __reduce__(self) -> tuple[type[Self], tuple[Steps, int | None]]:
        return type(self), (self._steps, self._end)

    def batch(self, step: int) -> Ints:
        last, last_stride = self._last_move
        stride = step - last
        self._last_move = step, stride
        for block, batches in self._blocks:
            if step in block:
                return batches[block.index(step)].copy()
        block = self._block_around(step, stride if stride == last_stride else 0)
        batches = self._steps.batches(block)
        self._blocks = ((block, batches), *self._blocks[: _CACHED_BLOCKS - 1])
        return batches[block.index(step)].copy()

    def _block_around(self, step: int, stride: int) -> range:
        """The next steps of a reader that keeps a stride, or else the neighbours of `step`."""
        size = self._steps.block_batches
        start, stride = (step, stride) if stride else (step - step % size, 1)
        stop = max(start + size * stride, -1)
        return range(start, stop if self._end is None else min(stop, self._end), stride)
