"""Keeps Accelerate from dividing among ranks what shardwire has divided already.

`prepare` assumes that a loader covers the whole dataset. So it deals an iterable's records out
again, and steps a scheduler once for each rank. It tells neither dataset nor loader, so they find
out for themselves. Nothing here imports Accelerate.
"""

import gc
import logging
import sys
import traceback
from typing import Any, Self

_log = logging.getLogger("shardwire")

# Where torch's schedulers and those of transformers keep their number of steps.
_HORIZONS = ("T_max", "total_steps", "total_iters", "num_training_steps")


def is_dealt_by_accelerate() -> bool:
    """Whether the caller runs under a prepared loader that deals records to several ranks.

    A forked worker has its parent's stack, and a spawned one is pickled under it.
    """
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(module):
            caller: Any = frame.f_locals.get("self")
            if type(caller) is module.IterableDatasetShard:
                return bool(vars(caller)["num_processes"] > 1)
            if type(caller) is module.DataLoaderDispatcher:
                return bool(module.PartialState().num_processes > 1)
    return False


class Schedulers:
    """Has the prepared schedulers that were sized from a loader's length step once a step.

    Those are the ones that were prepared after `len(loader)`, and step during a pass of the loader.
    """

    def __init__(self) -> None:
        self._earlier: set[int] | None = None  # the ids of those prepared before len(loader)
        self._changed: list[tuple[Any, int]] = []

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def note_length_asked(self) -> None:
        if self._earlier is None:
            self._earlier = set(map(id, _prepared_schedulers()))

    def begin_pass(self, batches_per_epoch: int, world_size: int) -> None:
        if self._earlier is None or world_size == 1:
            return
        for prepared in _prepared_schedulers():
            if id(prepared) in self._earlier or not prepared.step_with_optimizer:
                continue
            if not (prepared.split_batches or _counts_ranks(prepared, batches_per_epoch)):
                prepared.split_batches = True  # all that this does is to step once
                self._changed.append((prepared, _steps(prepared)))

    def end_pass(self) -> None:
        while self._changed:
            prepared, steps = self._changed.pop()
            if _steps(prepared) == steps:  # an evaluation, or a scheduler that steps by epoch
                prepared.split_batches = False
            else:
                _log.info("A prepared scheduler steps once a step: len(loader) is one rank's.")


def _prepared_schedulers() -> list[Any]:
    """Only the user's own objects refer to them, so the garbage collector is asked."""
    module = sys.modules.get("accelerate.scheduler")
    if module is None or not module.AcceleratorState._shared_state:
        return []
    kind = module.AcceleratedScheduler
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def _steps(prepared: Any) -> int:
    return int(getattr(prepared.scheduler, "last_epoch", 0))


def _counts_ranks(prepared: Any, batches_per_epoch: int) -> bool:
    """Whether its horizon is a number of steps times the ranks, and no number of epochs."""
    ranks = sys.modules["accelerate.state"].PartialState().num_processes
    accumulation = prepared.gradient_state.num_steps
    epoch_steps = {batches_per_epoch // accumulation or 1, -(-batches_per_epoch // accumulation)}
    functions = getattr(prepared.scheduler, "lr_lambdas", ())
    for settings in vars(prepared.scheduler), *(getattr(f, "keywords", {}) for f in functions):
        for horizon in filter(None, map(settings.get, _HORIZONS)):
            return horizon % ranks == 0 and all(horizon % steps for steps in epoch_steps)
    return False
