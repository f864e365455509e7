"""Keeps Accelerate from dividing among ranks what shardwire has divided already.

`prepare` assumes that a loader covers the whole dataset. So it deals an iterable's records out
again, and steps a scheduler once for each rank. It tells neither dataset nor loader, so they find
out for themselves. Nothing here imports Accelerate.
"""

import gc
import sys
import traceback
import weakref
from typing import Any, NoReturn, Self

from shardwire_core.errors import ConfigError

# The schedulers that were prepared before any loader told its length, or None until one has. It is
# kept for the process, since the loader that is measured need not be the one that is read.
_sized_otherwise: weakref.WeakSet[Any] | None = None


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


def note_length_asked() -> None:
    """Notes that any scheduler prepared from now on may have been sized from a loader's length."""
    global _sized_otherwise
    if _sized_otherwise is None:
        _sized_otherwise = weakref.WeakSet(_prepared_schedulers())


class SchedulerCheck:
    """Makes a prepared scheduler raise if it steps during a pass and its pace cannot be known.

    One sized as `epochs * len(loader)` must take one step for each of the optimizer's, and one
    sized as that times the ranks must take Accelerate's step for each rank. Both are usual, and a
    scheduler holds only the product. One that steps between passes does not depend on the loader.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._blocked: list[Any] = []

    def __reduce__(self) -> tuple[type[Self], tuple[bool]]:
        return type(self), (self._enabled,)

    def begin(self) -> None:
        if not self._enabled or _sized_otherwise is None:
            return
        for prepared in _prepared_schedulers():
            steps_for_each_rank = prepared.step_with_optimizer and not prepared.split_batches
            blocked = "step" in vars(prepared)  # by the pass around this one
            if steps_for_each_rank and not blocked and prepared not in _sized_otherwise:
                prepared.step = _refuse_step
                self._blocked.append(prepared)

    def end(self) -> None:
        while self._blocked:
            del self._blocked.pop().step


def _refuse_step(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(
        "Accelerate steps this scheduler once for each rank, as if len(loader) counted the batches "
        "of all ranks. A shardwire loader counts one rank's, and its length was read before the "
        "scheduler was prepared, so the schedule may end early. If the scheduler's length counts "
        "the optimizer's steps, as epochs * len(loader) does, set scheduler.split_batches = True "
        "after prepare, and it steps once. If that length is multiplied by the number of ranks, "
        "pass check_scheduler=False to the loader."
    )


def _prepared_schedulers() -> list[Any]:
    """Lists them in a run of several processes. Only the garbage collector knows them all."""
    module = sys.modules.get("accelerate.scheduler")
    if module is None or module.AcceleratorState._shared_state.get("num_processes", 1) == 1:
        return []
    kind = module.AcceleratedScheduler
    return [each for each in gc.get_referrers(kind) if type(each) is kind]
