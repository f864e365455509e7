"""A loader that resumes exactly, on any number of ranks and workers.

Its position lives here alone, as a plan and the number of batches handed out from it. Workers hold
no state worth saving: each pass tells them where it begins.
"""

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from reprlib import repr as brief
from typing import Any, Final, Literal, Self, TypeAlias

import torch

from shardwire.order.plan import Plan
from shardwire.order.steps import Tail
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from shardwire.sources.combine import is_mix
from shardwire.sources.source import Source
from shardwire.torch.accelerate import Schedulers
from shardwire.torch.assembly import Assembly, Augment, Collate, collate
from shardwire.torch.lightning import join_loop
from shardwire.torch.ranks import Ranks
from shardwire.torch.reader import Reader, Start, check_streamable
from shardwire.torch.workers import Workers
from shardwire_core.arguments import checked_flag, checked_integer
from shardwire_core.errors import ConfigError, ShardwireError

# A peek or a sanity check takes no more batches than this. A longer pass may have been training.
_FEW_BATCHES: Final = 5

# What a trainer reads a loader for: to evaluate, to train an epoch a pass, or to train for a number
# of steps a pass, across the ends of epochs.
Use: TypeAlias = Literal["evaluation", "epochs", "steps"]


class DataLoader:
    """This rank's batches, an epoch a pass, fetched ahead.

        loader = DataLoader(source, batch_size=256, seed=0, num_workers=4)
        loader.load_state_dict(saved)
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                saved = loader.state_dict()

    `batch_size`, `shuffle`, `seed`, `tail` and `check_data` are those of `Plan`. `rank` and
    `world_size` default to those of `group`, or of torch.distributed. `augment(record, rng)` gets
    a NumPy generator keyed by seed, epoch and index. `with_info` yields `(batch, indices, valid)`.
    `max_bytes` bounds what each process fetches ahead. The arguments from `num_workers` on are
    torch's.

    An unshuffled loader has the defaults of evaluation. Without `tail` or `with_info` it gives each
    record once, and unless it reads a mix it starts again after a `break`. With `rewind=False` it
    goes on instead, and with `rewind=True` every pass starts at the start of its epoch.

    It is no subclass of torch's DataLoader, which trainers would rebuild and shard a second time.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        tail: Tail | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        augment: Augment | None = None,
        with_info: bool = False,
        *,
        rewind: bool | None = None,
        check_data: bool = True,
        max_bytes: int = DEFAULT_MAX_BYTES,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        pin_memory_device: str = "",
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        sampler: None = None,
        batch_sampler: None = None,
    ) -> None:
        check_streamable(source, max_bytes)
        _refuse_other_orders(sampler, batch_sampler, in_order)
        _check_functions(augment=augment, collate_fn=collate_fn, worker_init_fn=worker_init_fn)
        checked_integer("num_workers", num_workers, least=0)
        if prefetch_factor is not None:
            checked_integer("prefetch_factor", prefetch_factor, least=1)
        if drop_last and tail not in (None, "pad", "drop"):
            raise ConfigError(f"drop_last=True means tail='drop', not {tail!r}; pass only one.")
        self._make_plan = functools.partial(
            Plan,
            source,
            batch_size=batch_size,
            seed=seed,
            shuffle=shuffle,
            epochs=sys.maxsize,  # None would refuse an epoch without batches
            check_data=check_data,
        )
        self._ranks = Ranks(rank, world_size, group)
        self._with_info = with_info
        self._tail: Tail | None = "drop" if drop_last else tail
        self._rewind = None if rewind is None else checked_flag("rewind", rewind)
        self._use: Use | None = None
        self._plan = self._make_plan(tail="pad" if self._tail is None else self._tail)
        self._taken = 0
        self._origin: Plan | None = None  # where the last pass began, unless moved since
        self._warned = False
        self._schedulers = Schedulers()
        self._pass: object | None = None  # stands for the one pass that may move the position
        self._just_restored = self._nothing_left = False
        reader = Reader(
            source,
            self._make_plan,
            Assembly(augment, collate_fn or collate),
            max_bytes,
            stride=num_workers or 1,
            across_epochs=persistent_workers or not num_workers,
        )
        options = {
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "pin_memory_device": pin_memory_device,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
        }
        self._workers = Workers(reader, options)
        self._source = source
        self._num_workers = num_workers

    @property
    def dataset(self) -> Source:
        return self._source

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def num_workers(self) -> int:
        return self._num_workers

    @property
    def rank(self) -> int:
        return self._ranks.so_far()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.so_far()[1]

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._onward().start_epoch

    @property
    def batches_left(self) -> int:
        """The number of batches from the position to the end of its epoch."""
        return len(self._onward().rest_of_epoch())

    def __len__(self) -> int:
        """The number of batches in a whole epoch, wherever the position is."""
        self._schedulers.note_length_asked()
        return self._onward().batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        """The batches from the position to the end of its epoch."""
        join_loop(self, sys._getframe(1))
        if self._use == "steps":
            return itertools.chain.from_iterable(map(_Pass, itertools.repeat(self._read)))
        return _Pass(self._read)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out, as a JSON dict that all ranks agree on."""
        return self._plan.state(self._taken)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a state of any loader or plan over the same data."""
        self._move_to(self._onward().resume(state_dict))
        self._just_restored = True

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of `epoch`, unless the position is in that epoch already."""
        here = self._onward()
        there = here.at_epoch(epoch)
        # A state saved at an epoch's last batch lies in the next epoch, while the loop that saved
        # it goes back into the old one. That epoch has nothing left, and must not be repeated.
        self._nothing_left = (
            self._just_restored
            and there.start_epoch == here.start_epoch - 1
            and here.state(0)["offset"] == 0
        )
        if there.start_epoch != here.start_epoch and not self._nothing_left:
            self._move_to(there)

    def close(self) -> None:
        """Stops workers and fetching. The position stays, and a later pass starts them again."""
        self._close(failed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _close(self, failed: bool) -> None:
        self._pass = None
        self._schedulers.end_pass()
        self._workers.close(failed)

    @property
    def _has_fixed_order(self) -> bool:
        """Whether an epoch that is cut short leaves out records that the next will not choose."""
        return not self._rewind and (not self._plan.shuffle or is_mix(self._source))

    def _use_for(self, use: Use | None) -> None:
        """Replaces the guess from `shuffle` with what a trainer knows. None puts it back."""
        if (start := self._start_again()) is not None:
            self._move_to(start)
        self._use, self._origin = use, None

    def _state_before_last_batch(self) -> dict[str, Any]:
        return self._plan.state(max(self._taken - 1, 0))

    def _evaluates(self) -> bool:
        return self._use == "evaluation" if self._use else not self._plan.shuffle

    def _start_again(self) -> Plan | None:
        """Where the last pass began, if it was an evaluation and was abandoned."""
        guessed_mix = self._use is None and is_mix(self._source)
        if self._rewind is not None or guessed_mix or not self._evaluates():
            return None
        origin = self._origin
        return origin if origin is not None and origin.start_epoch == self.epoch else None

    def _onward(self, state: dict[str, Any] | None = None) -> Plan:
        """The plan from the position on, for the ranks as they are known now.

        It pads in the place of spreading, which takes the same steps and is never refused.
        """
        rank, world_size = self._ranks.so_far()
        tail = "pad" if self._tail in (None, "spread") else self._tail
        state = state or self.state_dict()
        plan = self._make_plan(state=state, rank=rank, world_size=world_size, tail=tail)
        if plan.batches_per_epoch and not plan.rest_of_epoch():  # all that is left is dropped
            return plan.at_epoch(plan.start_epoch + 1)
        return plan

    def _plan_of_pass(self, retry: bool) -> Plan:
        plan = self._onward()
        if not retry and self._rewind and plan.state(0)["offset"]:
            plan = plan.at_epoch(plan.start_epoch)
        elif not retry and (start := self._start_again()) is not None:
            plan, left = self._onward(start.state(0)), len(plan.rest_of_epoch())
            self._warn_of_starting_again(len(plan.rest_of_epoch()) - left)
        once = self._tail is None and not self._with_info and self._evaluates()
        if not once and self._tail != "spread":
            return plan
        try:
            ranks: dict[str, Any] = {"rank": plan.rank, "world_size": plan.world_size}
            return self._make_plan(state=plan.state(0), tail="spread", **ranks)
        except ConfigError as error:
            raise ConfigError(
                f"{plan.length:,} records, from position {plan.state(0)['offset']:,} on, cannot "
                f"each come once in equal numbers of non-empty batches of up to {plan.batch_size:,}"
                f" on {plan.world_size:,} ranks. Pass with_info=True and count only the valid "
                "records, or choose a tail: 'exact' allows empty batches, and 'pad' repeats.",
                reason=error.reason,
            ) from None

    def _warn_of_starting_again(self, batches: int) -> None:
        if batches > _FEW_BATCHES and self._use is None and not self._warned:
            self._warned = True
            warnings.warn(
                f"This unshuffled loader starts again after a pass of {batches:,} batches. Pass "
                "rewind=False to go on where a pass stopped, or rewind=True if this is meant.",
                stacklevel=5,
            )

    def _move_to(self, plan: Plan) -> None:
        if self._pass is not None:
            self._end_pass()
        self._plan, self._taken, self._origin = plan, 0, None
        self._just_restored = self._nothing_left = False

    def _end_pass(self) -> None:
        self._pass = None
        self._schedulers.end_pass()
        self._workers.end_pass(complete=self._taken == len(self._plan.rest_of_epoch()))

    def _read(self, retry: bool) -> Generator[Any, None, None]:
        rank, world_size = self._ranks.for_reading()
        plan, nothing_left, origin = self._plan_of_pass(retry), self._nothing_left, self._origin
        self._move_to(plan)
        if nothing_left:
            return
        count = len(plan.rest_of_epoch())
        if not count:
            self._move_to(plan.at_epoch(plan.start_epoch + 1))
            return
        self._origin = origin if retry and origin is not None else plan
        self._pass = this = object()
        self._schedulers.begin_pass(plan.batches_per_epoch, world_size)
        batches = self._workers.batches(Start(plan.state(0), rank, world_size, plan.tail), count)
        # Bound now, since late in the exit this module's names are gone.
        exiting, getpid, process = sys.is_finalizing, os.getpid, os.getpid()
        try:
            for k in range(count):
                if self._pass is not this:
                    raise _OvertakenError(
                        "This pass is over: the loader was since iterated again, closed, or moved "
                        "by load_state_dict or set_epoch. Start a new pass with iter(loader)."
                    )
                batch = next(batches)
                if self._with_info:
                    batch = batch, torch.from_numpy(plan[k]), torch.from_numpy(plan.valid(k))
                self._taken = k + 1
                yield batch
                del batch  # or it would live on while the next is made
        except (Exception, KeyboardInterrupt):
            if self._pass is this:
                self._close(failed=True)  # a worker may be stuck, so persistent ones go too
            raise
        finally:
            if self._pass is this and not exiting() and getpid() == process:
                self._end_pass()


class _OvertakenError(ShardwireError):
    """Something else has moved the position that a pass was reading from."""


class _Pass:
    """After an error, `next` tries the same batch again. A generator would end the epoch."""

    def __init__(self, read: Callable[[bool], Iterator[Any]]) -> None:
        self._read = read
        self._batches = read(False)
        self._overtaken: str | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._overtaken:
            raise ShardwireError(self._overtaken)
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except _OvertakenError as error:
            self._overtaken = str(error)
            raise ShardwireError(self._overtaken) from None
        except BaseException:
            self._batches = self._read(True)
            raise


def _refuse_other_orders(sampler: object, batch_sampler: object, in_order: bool) -> None:
    if sampler is not None or batch_sampler is not None:
        name = "batch_sampler" if sampler is None else "sampler"
        raise ConfigError(
            f"This loader shuffles and shards by itself, so it takes no {name}. Use shuffle, seed, "
            "source.select or shardwire.mix, or give the source to torch's own DataLoader."
        )
    if not in_order:
        raise ConfigError(
            "in_order=False would leave the loader without a position to save; leave it out."
        )


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} must be a function or None, not {brief(function)}.")
