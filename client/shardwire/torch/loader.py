"""A loader that resumes exactly, on any number of ranks and workers.

Its position lives in the trainer's process alone. Workers hold no state worth saving: each pass
tells them where it begins. It is no subclass of torch's, which trainers would shard a second time.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from reprlib import repr as brief
from typing import Any, Literal, Self

import torch

from shardwire.order.blocks import Shuffle
from shardwire.order.cut import Tail
from shardwire.order.plan import Plan
from shardwire.order.state import CheckData
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from shardwire.prefetch.waits import Account
from shardwire.sources.combine import is_mix
from shardwire.sources.source import Source
from shardwire.torch.accelerate import note_length_asked
from shardwire.torch.assembly import collate, collate_alone
from shardwire.torch.lightning import join_loop
from shardwire.torch.passes import Pass, Passes
from shardwire.torch.position import Position
from shardwire.torch.ranks import Ranks
from shardwire.torch.reader import Reading, check_streamable
from shardwire.torch.workers import Batches, Options
from shardwire.views.bucketed import holds_buckets
from shardwire.workers.tasks import Augment, Collate, Pool, Recipe
from shardwire_core.arguments import checked_flag, checked_integer
from shardwire_core.errors import ConfigError

_BATCH_SIZE = 256


class DataLoader:
    """Yields this rank's batches, fetched ahead, from its position to the end of that epoch.

        loader = DataLoader(source, batch_size=256, seed=0, num_workers=4)

    Arguments not listed here are as in `Plan` or torch. Samplers and `in_order=False` are refused.

    An error arrives instead of its batch, and the next `next` tries that batch again. One pass runs
    at a time: after a newer one has begun, or the position was moved, an iterator raises.

    Args:
        batch_size: By default 256. But a record of a bucketed source is then a batch by itself:
            `collate_fn` gets its list of records, and by default pads their tokens.
        tail: As in `Plan`. The default is "pad", but an unshuffled loader without `with_info`
            gives each record once, in equal numbers of non-empty batches, or refuses.
        rank: The data-parallel rank. It and `world_size` default to those of `group` or
            torch.distributed, and until there is a process group to `RANK` and `WORLD_SIZE`.
        augment: `augment(record, rng)` returns the record to use. The NumPy generator is keyed by
            seed, epoch and index, so a resumed run repeats its draws on any ranks and workers.
        with_info: Yields `(batch, indices, valid)`, where `valid` is false for padding.
        rewind: True starts every pass at the start of its epoch, and False goes on after a `break`.
            By default only an unshuffled loader starts again, unless it reads a mix.
        check_scheduler: False lets Accelerate step a scheduler once for each rank although it was
            prepared after `len(loader)` was read. By default that step is refused.
        max_bytes: What each process fetches ahead. One that outlives its pass holds as much again
            of the next epoch, until the next pass or `close`; the trainer's does for 30 s at most.
            It also bounds the finished batches that wait, beyond two for each worker.
        num_workers: Processes for maps, `augment` and `collate_fn`. Fetching needs none. They
            seed `random`, NumPy and torch for each record by seed, epoch and index, and for
            `collate_fn` by seed, epoch and the batch's indices. One that dies is replaced.
        num_threads: Threads instead, for functions that are thread-safe and release the GIL.
        pool: Actors instead, from `shardwire.ray.pool`. They seed as processes do.
        collate_fn: An empty batch is `[]` and is not collated. By default, token ids become int64,
            and a dict's column becomes a tensor if one holds this batch's values exactly. Text,
            bytes, times, nulls and values of several shapes stay a list.
        generator: Seeds each worker process once, as in torch, and not for each record.
        worker_init_fn: Also turns off the seeding for each record.
        prefetch_factor: Makes exactly this many batches ahead for each worker, each handed over
            by itself. By default small batches are merged, and more of them are made ahead.
        pin_memory_device: Is ignored, as in torch. Batches are pinned for the current device.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int | Literal["auto"] = "auto",
        shuffle: Shuffle = True,
        seed: int = 0,
        tail: Tail | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        augment: Augment | None = None,
        with_info: bool = False,
        *,
        rewind: bool | None = None,
        check_data: CheckData = True,
        check_scheduler: bool = True,
        max_bytes: int = DEFAULT_MAX_BYTES,
        num_workers: int = 0,
        num_threads: int = 0,
        pool: Pool | None = None,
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
        if sampler is not None or batch_sampler is not None:
            name = "batch_sampler" if sampler is None else "sampler"
            raise ConfigError(
                f"This loader shuffles and shards by itself, so it takes no {name}. Use shuffle, "
                "seed, source.select or shardwire.mix, or give the source to torch's DataLoader."
            )
        if not in_order:
            raise ConfigError(
                "in_order=False would leave the loader without a position to save; leave it out."
            )
        functions = {"augment": augment, "collate_fn": collate_fn, "worker_init_fn": worker_init_fn}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise ConfigError(f"{name} must be a function or None, not {brief(function)}.")
        options = Options(
            num_workers=num_workers,
            num_threads=num_threads,
            pool=pool,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
        )
        if drop_last and tail not in (None, "pad", "drop"):
            raise ConfigError(f"drop_last=True means tail='drop', not {tail!r}; pass only one.")
        if batch_size in ("auto", None) and holds_buckets(source._view):
            batch_size, collate_fn = 1, functools.partial(collate_alone, collate_fn)
        make_plan = functools.partial(
            Plan,
            source,
            batch_size=_BATCH_SIZE if batch_size == "auto" else batch_size,
            seed=seed,
            shuffle=shuffle,
            epochs=sys.maxsize,  # None would refuse an epoch without batches
            check_data=check_data,
        )
        outlives_pass = persistent_workers or not num_workers
        reading = Reading(source, make_plan, int(max_bytes), int(num_workers) or 1, outlives_pass)
        seed = checked_integer("seed", seed)
        recipe = Recipe(source._view, seed, augment, collate_fn or collate)
        self.dataset, self.num_workers = source, num_workers
        self._ranks = Ranks(rank, world_size, group)
        self._passes = Passes(
            Batches(reading, recipe, options),
            Account(source._view, options.advice),
            with_info,
            checked_flag("check_scheduler", check_scheduler),
        )
        self._position = Position(
            make_plan,
            self._ranks,
            self._passes.end,
            tail="drop" if drop_last else tail,
            rewind=None if rewind is None else checked_flag("rewind", rewind),
            is_mix=is_mix(source),
            with_info=with_info,
        )

    @property
    def batch_size(self) -> int:
        return self._position.plan.batch_size

    @property
    def rank(self) -> int:
        return self._ranks.so_far()[0]

    @property
    def world_size(self) -> int:
        return self._ranks.so_far()[1]

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.onward().start_epoch

    @property
    def batches_left(self) -> int:
        """The number of batches from the position to the end of its epoch."""
        note_length_asked()
        return len(self._position.onward().rest_of_epoch())

    def __len__(self) -> int:
        """Returns the number of this rank's batches in a whole epoch, wherever the position is."""
        note_length_asked()
        return self._position.onward().batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        join_loop(self, self._position, sys._getframe(1))
        passes = map(Pass, itertools.repeat(functools.partial(self._passes.read, self._position)))
        endless = self._position.use == "steps"
        return itertools.chain.from_iterable(passes) if endless else next(passes)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches handed out, as JSON that all ranks agree on."""
        return self._position.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Moves to a state of any loader or plan over the same data, whatever its batch size."""
        self._position.restore(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of `epoch`, unless the position is in that epoch already.

        After restoring a state from the last batch of `epoch`, the next pass is empty instead.
        """
        self._position.set_epoch(epoch)

    def skip(self, batches: int) -> None:
        """Moves past the next `batches` without reading them. Call it alike on every rank.

        A running pass goes on after them, or ends if they reach into the next epoch.
        """
        if checked_integer("batches", batches, least=0):
            self._passes.skip(self._position, int(batches))

    def stats(self) -> dict[str, Any]:
        """Counts `batches` and `wait_seconds`, and divides those among their causes in `waits`.

        The source's `stats` has the same causes, and counts what the workers have fetched.
        """
        return self._passes.account.stats()

    def close(self) -> None:
        """Stops workers and fetching. The position stays, and a later pass starts them again."""
        self._passes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
