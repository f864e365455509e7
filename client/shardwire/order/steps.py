"""Computes one rank's batches from their step numbers.

Only the first epoch can begin midway, and all later ones are cut alike, so any step is found with
one divmod. Batches are computed a chunk at a time, because a call into NumPy costs as much as
thousands of indices.
"""

from dataclasses import dataclass, replace
from typing import Final, Self

import numpy as np

from shardwire.order.cut import Cut
from shardwire.order.feistel import CHUNK
from shardwire.order.order import MAX_LENGTH, Epochs
from shardwire.order.state import Position
from shardwire_core.arrays import Ints
from shardwire_core.lazy import lazy

_CHUNK_BATCHES: Final = 1024  # the most in a chunk: each is an object, however few its indices
_CACHED_CHUNKS: Final = 4  # enough for a reader that runs ahead and a few that follow


@dataclass(frozen=True)
class Steps:
    """One rank's steps from `start` on, without end: the `first` epoch, then `whole` ones."""

    start: Position
    first: Cut
    whole: Cut

    @lazy
    def chunk_batches(self) -> int:
        """How many batches to compute at once."""
        width = max(self.first.width, self.whole.width, 1)
        return max(1, min(CHUNK // width, _CHUNK_BATCHES))

    def total(self, epochs: int | None) -> int | None:
        """Returns the number of steps up to the end of a run of `epochs`."""
        if epochs is None:
            return None
        later = epochs - self.start.epoch - 1
        return 0 if later < 0 else self.first.steps + later * self.whole.steps

    def locate(self, step: int) -> tuple[int, Cut, int]:
        """Returns a step's epoch, how that is cut, and the step's number within it."""
        if step < self.first.steps:
            return self.start.epoch, self.first, step
        passed, within = divmod(step - self.first.steps, max(self.whole.steps, 1))
        return self.start.epoch + 1 + passed, self.whole, within

    def start_of(self, epoch: int) -> Position:
        """Returns where `epoch` starts. Earlier epochs are taken to have been cut as these are."""
        order, later = self.start.order.for_other_epochs, epoch - self.start.epoch - 1
        if later < 0:
            return Position(order, epoch, 0, epoch * self.whole.records)
        seen = self.start.records_seen + self.first.records + later * self.whole.records
        return Position(order, epoch, 0, seen)

    def position(self, step: int) -> Position:
        """Returns the position just before `step`."""
        if step == 0:
            return self.start
        epoch, cut, within = self.locate(step)
        base, taken = self._entry(epoch), cut.taken_before(within)
        return replace(base, offset=base.offset + taken, records_seen=base.records_seen + taken)

    def _entry(self, epoch: int) -> Position:
        """Returns where these steps enter `epoch`."""
        return self.start if epoch == self.start.epoch else self.start_of(epoch)

    def batches(self, steps: range) -> list[Ints]:
        """Computes the batches of `steps`, as views that overlap nothing, nor each other."""
        if steps.step < 0:
            return self.batches(steps[::-1])[::-1]
        early = len(range(steps.start, min(steps.stop, self.first.steps), steps.step))
        return self._alike(steps[:early]) + self._alike(steps[early:])

    def _alike(self, steps: range) -> list[Ints]:
        """Returns the batches of rising steps whose epochs are all cut the same way."""
        if not steps:
            return []
        epoch, cut, within = self.locate(steps[0])
        fits = within + len(steps) * steps.step <= MAX_LENGTH
        numbers = within + np.arange(len(steps), dtype=np.int64 if fits else object) * steps.step
        passed, local = numbers // cut.steps, (numbers % cut.steps).astype(np.int64)
        entry = self._entry(epoch)
        epochs = Epochs(epoch, passed, entry.records_seen - entry.offset, cut.records)
        batches = list(entry.order.indices(cut.positions(local), epochs))
        for rows, short in cut.short_rows(local):
            for row in rows.tolist():
                batches[row] = batches[row][: short.size]
        return batches


class BatchCache:
    """Keeps the last few chunks of batches that were asked for by number.

    It takes no lock, which a fork could copy while held. Each attribute is replaced whole, so a
    race costs at worst a chunk computed twice.
    """

    def __init__(self, steps: Steps, end: int | None) -> None:
        self._steps = steps
        self._end = end
        self._chunks: tuple[tuple[range, list[Ints]], ...] = ()
        self._last_move = (0, 0)  # the step last asked for, and its distance from the one before

    def __reduce__(self) -> tuple[type[Self], tuple[Steps, int | None]]:
        return type(self), (self._steps, self._end)

    def batch(self, step: int) -> Ints:
        last, last_stride = self._last_move
        stride = step - last
        self._last_move = step, stride
        for chunk, batches in self._chunks:
            if step in chunk:
                return batches[chunk.index(step)].copy()
        chunk = self._chunk_around(step, stride if stride == last_stride else 0)
        batches = self._steps.batches(chunk)
        self._chunks = ((chunk, batches), *self._chunks[: _CACHED_CHUNKS - 1])
        return batches[chunk.index(step)].copy()

    def _chunk_around(self, step: int, stride: int) -> range:
        """Picks the next steps of a reader with a stride, or else the neighbours of `step`."""
        size = self._steps.chunk_batches
        start, stride = (step, stride) if stride else (step - step % size, 1)
        stop = max(start + size * stride, -1)
        return range(start, stop if self._end is None else min(stop, self._end), stride)
