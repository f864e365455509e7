"""Says which records each rank reads at each step of a run.

A plan is arithmetic on step numbers: a step maps to an epoch and to positions in that epoch's
order, and the permutation maps those to indices. Only the first epoch can begin midway, and all
later ones are cut alike, so any step is found with one divmod. Batches are computed many at a
time, because a call into NumPy costs as much as thousands of indices.
"""

import copy
import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any, Final, Self, SupportsIndex, get_args, overload

import numpy as np

from shardwire.order.feistel import MAX_LENGTH, Permutation
from shardwire.order.state import SHUFFLED, Position, Run, read_state, write_state
from shardwire.order.steps import BlockCache, Cut, Steps, Tail
from shardwire.sources.combine import is_mix
from shardwire_core.arguments import as_integer, checked_flag, checked_integer
from shardwire_core.arrays import Ints, Mask
from shardwire_core.errors import ConfigError, unknown_name

_DEALER: Final = "BatchSamplerShard."  # what Accelerate wraps a loader's batch_sampler in


class _LeftOut(int):
    """A default that can be told from the same number passed on purpose."""


_ONE_EPOCH: Final = _LeftOut(1)


@dataclass(frozen=True, init=False, repr=False)
class Plan(Sequence[Ints]):
    """One rank's batches of indices for a whole run, computed on demand.

        plan = Plan(source, batch_size=256, seed=0, epochs=10, rank=0, world_size=8)
        plan[3]                   # an int64 array
        saved = plan.state(4)     # the position after four batches
        Plan(source, batch_size=64, seed=0, epochs=10, rank=2, world_size=3, state=saved)

    `source` is a length or anything that has one. `epochs` counts from the start of the run and
    may be None for no end; batch numbers count from where `state` resumes. `tail` says what
    becomes of an epoch's last, short step: "pad" repeats records until the ranks match, "fill"
    until their batches are full, "exact" repeats none, "spread" repeats none and leaves no batch
    empty, and "drop" leaves the step out. A mix is already shuffled, so `shuffle=True` reads it in
    its own order, and each epoch goes on where the last ended.
    """

    batch_size: int
    epochs: int | None
    rank: int
    world_size: int
    tail: Tail
    check_data: bool
    _epochs_given: bool = field(compare=False)
    _run: Run
    _start: Position
    # Batch k is step _first + k * _stride. Only a slice has other values than 0 and 1.
    _first: int
    _stride: int
    _count: int | None
    _steps: "Steps" = field(compare=False)
    _cache: "BlockCache" = field(compare=False)

    def __init__(
        self,
        source: Sized | SupportsIndex,
        batch_size: int = 256,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = _ONE_EPOCH,
        rank: int = 0,
        world_size: int = 1,
        tail: Tail = "pad",
        state: Mapping[str, Any] | None = None,
        check_data: bool = True,
    ) -> None:
        run = Run(
            _length_of(source),
            _fingerprint_of(source),
            getattr(source, "content_hash", None),
            checked_integer("seed", seed),
            checked_flag("shuffle", shuffle),
            is_mix(source),
        )
        if not isinstance(tail, str) or tail not in get_args(Tail):
            raise unknown_name("tail", tail, get_args(Tail))
        vars(self).update(
            batch_size=checked_integer("batch_size", batch_size, least=1),
            epochs=None if epochs is None else checked_integer("epochs", epochs, least=0),
            rank=checked_integer("rank", rank, least=0),
            world_size=checked_integer("world_size", world_size, least=1),
            tail=tail,
            check_data=checked_flag("check_data", check_data),
            _epochs_given=epochs is not _ONE_EPOCH,
            _run=run,
        )
        if self.rank >= self.world_size:
            raise ConfigError(f"rank must be below world_size={world_size}, not {rank}.")
        start = Position(run.order) if state is None else self._read(state)
        self._begin(self._in_run(start))

    @property
    def length(self) -> int:
        """The number of records in the dataset."""
        return self._run.length

    @property
    def seed(self) -> int:
        return self._run.seed

    @property
    def shuffle(self) -> bool:
        return self._run.shuffle

    @property
    def num_batches(self) -> int | None:
        """Like `len`, but None for a plan without end, and not limited to 63 bits."""
        return self._count

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in a whole epoch, wherever this plan starts."""
        return self._steps.whole.steps

    @property
    def start_epoch(self) -> int:
        """The epoch in which this plan began or was resumed."""
        return self._start.epoch

    def __len__(self) -> int:
        if self._count is None:
            raise TypeError("A plan with epochs=None never ends, so it has no len().")
        return self._count

    def __bool__(self) -> bool:
        return self._count != 0

    @overload
    def __getitem__(self, k: SupportsIndex) -> Ints: ...
    @overload
    def __getitem__(self, k: slice) -> Self: ...
    def __getitem__(self, k: SupportsIndex | slice) -> Ints | Self:
        """Batch k as an array of the caller's own, or a slice as another plan."""
        if isinstance(k, slice):
            return self._slice(k)
        return self._cache.batch(self._step(k))

    def __iter__(self) -> Iterator[Ints]:
        caller = sys._getframe().f_back
        if self.world_size > 1 and caller and caller.f_code.co_qualname.startswith(_DEALER):
            raise ConfigError(
                "Accelerate would deal this rank's batches out to the ranks again. Leave this "
                "loader out of prepare."
            )
        return itertools.chain.from_iterable(map(self._steps.batches, self._blocks()))

    def __reversed__(self) -> Iterator[Ints]:
        return iter(self[::-1])

    # Sequence's own three searches compare with ==, which gives no single answer for arrays.
    def __contains__(self, value: Any) -> bool:
        return any(np.array_equal(batch, value) for batch in self)

    def count(self, value: Any) -> int:
        return sum(np.array_equal(self[k], value) for k in range(len(self)))

    def index(self, value: Any, start: int = 0, stop: int = sys.maxsize) -> int:
        for k in range(sys.maxsize if self._count is None else self._count)[start:stop]:
            if np.array_equal(self[k], value):
                return k
        raise ValueError(f"{brief(value)} is not a batch of this plan.")

    def __repr__(self) -> str:
        names = ("batch_size", "seed", "shuffle", "epochs", "rank", "world_size", "tail")
        text = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        if self._start.epoch or self._start.offset:
            text += f", from epoch {self._start.epoch} offset {self._start.offset}"
        text = f"Plan({self.length}, {text})"
        if (self._first, self._stride, self._count) == (0, 1, self._steps.total(self.epochs)):
            return text
        stop = -1 if self._count is None else self._first + self._count * self._stride
        return f"{text}[{self._first}:{'' if stop < 0 else stop}:{self._stride}]"

    def valid(self, k: SupportsIndex) -> Mask:
        """A mask over batch k: False for the repeats that pad it."""
        _, cut, step = self._steps.locate(self._step(k))
        if step < cut.full_steps:
            return np.ones(self.batch_size, np.bool_)
        short = cut.short_steps[step - cut.full_steps]
        return np.arange(short.size) < len(short.share)

    def epoch(self, k: SupportsIndex) -> int:
        """The epoch of batch k, counted from the start of the run."""
        return self._steps.locate(self._step(k))[0]

    def state(self, k: SupportsIndex) -> dict[str, Any]:
        """The position after k batches, as a JSON dict that is the same on every rank."""
        if self._stride != 1:
            raise ConfigError(
                f"A slice with step {self._stride} has no position in the run; "
                "take the state from the plan that was sliced."
            )
        return write_state(self._run, self._steps.position(self._step(k, or_end=True)))

    def resume(self, state: Mapping[str, Any]) -> Self:
        """The plan with these settings that goes on from `state`."""
        return self._from(self._in_run(self._read(state)))

    def at_epoch(self, epoch: int) -> Self:
        """The plan with these settings that begins at the start of `epoch`."""
        start = self._steps.start_of(checked_integer("epoch", epoch, least=0))
        return self._from(self._in_run(start))

    def rest_of_epoch(self) -> Self:
        """The batches of this plan that lie in `start_epoch`."""
        boundary = self._steps.first.steps
        if self._stride > 0:
            return self[: max(0, -((self._first - boundary) // self._stride))]
        return self[max(0, (self._first - boundary) // -self._stride + 1) :]

    def _read(self, state: Mapping[str, Any]) -> Position:
        start = read_state(state, self._run, self.check_data)
        past = self.epochs is not None and (start.epoch, start.offset) > (self.epochs, 0)
        if past and self._epochs_given:
            warnings.warn(
                f"The state is in epoch {start.epoch}, past the end of a run with "
                f"epochs={self.epochs}, so the plan is empty; epochs counts from the run's start.",
                stacklevel=3,
            )
        return start

    def _in_run(self, start: Position) -> Position:
        if start.epoch and not self._epochs_given:
            raise ConfigError(
                f"The plan would start in epoch {start.epoch}, and so be empty, because epochs is "
                "1 unless given. Pass epochs, counted from the start of the run, or None."
            )
        return start

    def _from(self, start: Position) -> Self:
        return copy.copy(self)._begin(start)

    def _begin(self, start: Position) -> Self:
        """Finishes a plan that no caller has seen yet."""
        first, whole = (
            Cut.of(self.length, offset, self.batch_size, self.rank, self.world_size, self.tail)
            for offset in (start.offset, 0)
        )
        if self.epochs is None and not whole.steps:
            reason = "the dataset is empty"
            if self.length:
                step = self.batch_size * self.world_size
                reason = f"tail='drop' leaves out all {self.length:,} records of a step of {step:,}"
            raise ConfigError(f"epochs=None would never yield a batch, because {reason}.")
        order = Permutation(self.length, self.seed) if start.order == SHUFFLED else None
        steps = Steps(start, first, whole, order)
        count = steps.total(self.epochs)
        vars(self).update(
            _start=start,
            _first=0,
            _stride=1,
            _count=count,
            _steps=steps,
            _cache=BlockCache(steps, count),
        )
        return self

    def _step(self, k: SupportsIndex, or_end: bool = False) -> int:
        number = as_integer(k)
        if number is None:
            raise TypeError(f"A batch number must be an integer, not {brief(k)}.")
        if self._count is None:
            if number < 0:
                raise IndexError(f"A plan with epochs=None has no end to count {number} from.")
        elif not -self._count <= number < self._count + or_end:
            raise IndexError(f"{number:,} is out of range for a plan of {self._count:,} batches.")
        elif number < 0:
            number += self._count
        return self._first + number * self._stride

    def _slice(self, part: slice) -> Self:
        count = self._count
        if count is None:
            if any(bound is not None and bound < 0 for bound in (part.start, part.stop, part.step)):
                raise IndexError("A plan with epochs=None has no end to slice back from.")
            count = max(part.start or 0, part.stop or 0)  # long enough to clip neither
        chosen = range(count)[part]
        endless = self._count is None and part.stop is None
        plan = copy.copy(self)
        vars(plan).update(
            _first=self._first + chosen.start * self._stride,
            _stride=self._stride * chosen.step,
            # len(chosen) would overflow at 2**63
            _count=None if endless else max(0, -((chosen.start - chosen.stop) // chosen.step)),
        )
        return plan

    def _blocks(self) -> Iterator[range]:
        size = self._steps.block_batches
        for k in itertools.count(0, size) if self._count is None else range(0, self._count, size):
            stop = k + size if self._count is None else min(k + size, self._count)
            yield range(
                self._first + k * self._stride, self._first + stop * self._stride, self._stride
            )


def check_plan_length(plan: Plan, dataset: str, length: int) -> None:
    """Refuses a plan that was made for a dataset of another length."""
    if plan.length != length:
        raise ConfigError(
            f"The plan is for {plan.length:,} records, but {dataset!r} has {length:,}; "
            "make the plan from this source."
        )


def _length_of(source: Any) -> int:
    if isinstance(source, str | bytes):
        raise ConfigError(
            f"A plan needs a source or a length, not the text {brief(source)}; "
            "get a source from shardwire.open or shardwire.connect."
        )
    has_len = isinstance(source, Sized) and getattr(source, "ndim", None) != 0
    length = len(source) if has_len else as_integer(source)
    if length is None:
        raise ConfigError(f"A plan needs a source or a whole number, not {brief(source)}.")
    if not 0 <= length <= MAX_LENGTH:
        raise ConfigError(f"A plan's length must be from 0 to 2**63 - 1, not {length:,}.")
    return length


def _fingerprint_of(source: object) -> str | None:
    fingerprint = getattr(source, "fingerprint", None)
    if not isinstance(fingerprint, str | None):
        raise ConfigError(f"A source's fingerprint must be a str, not {brief(fingerprint)}.")
    return fingerprint
