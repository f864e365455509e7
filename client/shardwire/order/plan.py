"""Says which records each rank reads at each step of a run."""

import copy
import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any, Final, Self, SupportsIndex, get_args, overload

import numpy as np

from shardwire.order.advice import advise
from shardwire.order.blocks import Blocks, Shuffle, checked_shuffle
from shardwire.order.cut import Cut, Tail
from shardwire.order.state import CheckData, Position, read_state, write_state
from shardwire.order.step_range import StepRange
from shardwire.order.steps import BatchCache, Steps
from shardwire.order.table import new_order, said_of
from shardwire_core.arguments import checked_integer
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

    A plan is an immutable sequence that pickles, and is cheapest to read by iterating. `source` is
    a length or anything that has one. `epochs` counts from the start of the run and may be None for
    no end; batch numbers count from where `state` resumes. `tail` says what becomes of an epoch's
    last, short step: "pad" repeats records until the ranks match, "fill" until their batches are
    full, "exact" repeats none, "spread" repeats none and leaves no batch empty, and "drop" leaves
    the step out. `shuffle=True` shuffles each epoch anew, except for the records of a `mix`, which
    are shuffled already. For data larger than the cache use `shuffle="blocks"` or a `Blocks`.
    `check_data=False` accepts a state from other data of the same length, and `"grown"` one from
    before the dataset gained shards at its end, whose records then join the current epoch.
    """

    length: int  # of the source
    seed: int
    shuffle: bool | Blocks
    batch_size: int
    epochs: int | None
    rank: int
    world_size: int
    tail: Tail
    check_data: CheckData
    _epochs_given: bool = field(compare=False)
    _start: Position
    _range: StepRange
    _steps: Steps = field(compare=False)
    _cache: BatchCache = field(compare=False)

    def __init__(
        self,
        source: Sized | SupportsIndex,
        batch_size: int = 256,
        seed: int = 0,
        shuffle: Shuffle = True,
        epochs: int | None = _ONE_EPOCH,
        rank: int = 0,
        world_size: int = 1,
        tail: Tail = "pad",
        state: Mapping[str, Any] | None = None,
        check_data: CheckData = True,
    ) -> None:
        order = new_order(source, checked_integer("seed", seed), checked_shuffle(shuffle))
        if not isinstance(tail, str) or tail not in get_args(Tail):
            raise unknown_name("tail", tail, get_args(Tail))
        vars(self).update(
            length=order.layout.length,
            seed=order.seed,
            shuffle=order.setting,
            batch_size=checked_integer("batch_size", batch_size, least=1),
            epochs=None if epochs is None else checked_integer("epochs", epochs, least=0),
            rank=checked_integer("rank", rank, least=0),
            world_size=checked_integer("world_size", world_size, least=1),
            tail=tail,
            check_data=_checked_check(check_data),
            _epochs_given=epochs is not _ONE_EPOCH,
            _start=Position(order),
        )
        if self.rank >= self.world_size:
            raise ConfigError(f"rank must be below world_size={world_size}, not {rank}.")
        self._begin(self._start if state is None else self._in_run(self._read(state)))
        advise(self._start.order, self.batch_size * self.world_size, said_of(source))

    @property
    def num_batches(self) -> int | None:
        """Like `len`, but None for a plan without end, and not limited to 63 bits."""
        return self._range.count

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in a whole epoch, wherever this plan starts."""
        return self._steps.whole.steps

    @property
    def start_epoch(self) -> int:
        """The epoch in which this plan began or was resumed."""
        return self._start.epoch

    def __len__(self) -> int:
        if self._range.count is None:
            raise TypeError("A plan with epochs=None never ends, so it has no len().")
        return self._range.count

    def __bool__(self) -> bool:
        return self._range.count != 0

    @overload
    def __getitem__(self, k: SupportsIndex) -> Ints: ...
    @overload
    def __getitem__(self, k: slice) -> Self: ...
    def __getitem__(self, k: SupportsIndex | slice) -> Ints | Self:
        """Batch k as a new array, or a slice as another plan: worker w of n reads `plan[w::n]`."""
        if not isinstance(k, slice):
            return self._cache.batch(self._range.step(k))
        plan = copy.copy(self)
        vars(plan)["_range"] = self._range.sliced(k)
        return plan

    def __iter__(self) -> Iterator[Ints]:
        caller = sys._getframe().f_back
        if self.world_size > 1 and caller and caller.f_code.co_qualname.startswith(_DEALER):
            raise ConfigError(
                "Accelerate would deal this rank's batches out to the ranks again. Leave this "
                "loader out of prepare."
            )
        chunks = self._range.chunks(self._steps.chunk_batches)
        return itertools.chain.from_iterable(map(self._steps.batches, chunks))

    def __reversed__(self) -> Iterator[Ints]:
        return iter(self[::-1])

    # Sequence's own three searches compare with ==, which gives no single answer for arrays.
    def __contains__(self, value: Any) -> bool:
        return any(np.array_equal(batch, value) for batch in self)

    def count(self, value: Any) -> int:
        return sum(np.array_equal(self[k], value) for k in range(len(self)))

    def index(self, value: Any, start: int = 0, stop: int = sys.maxsize) -> int:
        for k in range(sys.maxsize if self._range.count is None else self._range.count)[start:stop]:
            if np.array_equal(self[k], value):
                return k
        raise ValueError(f"{brief(value)} is not a batch of this plan.")

    def __repr__(self) -> str:
        names = ("batch_size", "seed", "shuffle", "epochs", "rank", "world_size", "tail")
        text = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        if self._start.epoch or self._start.offset:
            text += f", from epoch {self._start.epoch} offset {self._start.offset}"
        sliced = self._range != StepRange(self._steps.total(self.epochs))
        return f"Plan({self.length}, {text}){self._range if sliced else ''}"

    def valid(self, k: SupportsIndex) -> Mask:
        """Returns a mask over batch k: False for the repeats that pad it."""
        _, cut, step = self._steps.locate(self._range.step(k))
        if step < cut.full_steps:
            return np.ones(self.batch_size, np.bool_)
        short = cut.short_steps[step - cut.full_steps]
        return np.arange(short.size) < len(short.share)

    def epoch(self, k: SupportsIndex) -> int:
        """Returns the epoch of batch k, counted from the start of the run."""
        return self._steps.locate(self._range.step(k))[0]

    def state(self, k: SupportsIndex) -> dict[str, Any]:
        """Returns the position after k batches, as a JSON dict that is the same on every rank.

        Count the batches that were trained on, not those that were fetched.
        """
        if self._range.stride != 1:
            raise ConfigError(
                f"A slice with step {self._range.stride} has no position in the run; "
                "take the state from the plan that was sliced."
            )
        return write_state(self._steps.position(self._range.step(k, or_end=True)))

    def resume(self, state: Mapping[str, Any]) -> Self:
        """Returns the plan with these settings that goes on from `state`."""
        return self._from(self._in_run(self._read(state)))

    def at_epoch(self, epoch: int) -> Self:
        """Returns the plan with these settings that begins at the start of `epoch`."""
        start = self._steps.start_of(checked_integer("epoch", epoch, least=0))
        return self._from(self._in_run(start))

    def rest_of_epoch(self) -> Self:
        """Returns the batches of this plan that lie in `start_epoch`."""
        return self[self._range.below(self._steps.first.steps)]

    def _open_records(self) -> float | None:
        """How many of this plan's records span the blocks that are open at once, if it has any."""
        order = self._start.order
        spans = [strands.open_records / share for strands, share in order.all_strands]
        return min(spans) / self._readers if spans else None

    @property
    def _readers(self) -> int:
        """The ranks and workers among which the run's records are divided."""
        return self.world_size * abs(self._range.stride)

    def _read(self, state: Mapping[str, Any]) -> Position:
        start = read_state(state, self._start.order, self.check_data)
        past = self.epochs is not None and (start.epoch, start.offset) > (self.epochs, 0)
        if past and self._epochs_given:
            warnings.warn(
                f"The state is in epoch {start.epoch}, past the end of a run with "
                f"epochs={self.epochs}, so the plan is empty; epochs counts from the run's start.",
                stacklevel=3,
            )
        return start

    def _in_run(self, start: Position) -> Position:
        """Refuses a start that only the default of `epochs` puts past the end."""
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
        steps = Steps(start, first, whole)
        count = steps.total(self.epochs)
        vars(self).update(
            _start=start, _range=StepRange(count), _steps=steps, _cache=BatchCache(steps, count)
        )
        return self


def _checked_check(check_data: object) -> CheckData:
    if isinstance(check_data, bool | np.bool_):
        return bool(check_data)
    if isinstance(check_data, str) and check_data == "grown":
        return "grown"
    raise ConfigError(f"check_data must be True, False or 'grown', not {brief(check_data)}.")


def check_plan_length(plan: Plan, dataset: str, length: int) -> None:
    """Refuses a plan that was made for a dataset of another length."""
    if plan.length != length:
        raise ConfigError(
            f"The plan is for {plan.length:,} records, but {dataset!r} has {length:,}; "
            "make the plan from this source."
        )
