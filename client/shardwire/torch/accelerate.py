"""Keeps Accelerate from dividing among ranks what shardwire has divided already.

`prepare` assumes that a loader covers the whole dataset. So it deals an iterable's records out
again, and steps a scheduler once for each rank. It tells neither dataset nor loader, so they find
out for themselves. Nothing here imports Accelerate.
"""

import functools
import sys
import traceback
import weakref
from typing import Any, Literal

from shardwire_core.errors import ConfigError

# When a loader first told its length, relative to the import of Accelerate. It is kept for the
# process, since the loader that is measured need not be the one that is read.
_length_asked: Literal["before", "after"] | None = None
_prepared_since: weakref.WeakSet[Any] = weakref.WeakSet()  # schedulers, if it was "after"
checking: weakref.WeakSet[object] = weakref.WeakSet()  # the loaders that are in a pass


def is_dealt_by_accelerate() -> bool:
    """Says whether the caller runs under a prepared loader that deals records to several ranks.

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
    global _length_asked
    if _length_asked is None:
        _length_asked = "after" if _watch_schedulers() else "before"


def check_schedulers(passes: object) -> None:
    """Makes a prepared scheduler of unknown pace raise while `passes` is in `checking`.

    One sized as `epochs * len(loader)` must take one step for each of the optimizer's, and one
    sized as that times the ranks must take Accelerate's step for each rank. Both are usual, and a
    scheduler holds only the product. One that steps between passes does not depend on the loader.
    """
    checking.add(passes)
    _watch_schedulers()


def _watch_schedulers() -> bool:
    """Wraps Accelerate's class of schedulers, if it has been imported. It offers no hook."""
    if module := sys.modules.get("accelerate.scheduler"):
        _wrap(module.AcceleratedScheduler)
    return module is not None


@functools.cache
def _wrap(kind: Any) -> None:
    init, step = kind.__init__, kind.step

    @functools.wraps(init)
    def noted_init(prepared: Any, *args: Any, **kwargs: Any) -> None:
        init(prepared, *args, **kwargs)
        if _length_asked:
            _prepared_since.add(prepared)

    @functools.wraps(step)
    def checked_step(prepared: Any, *args: Any, **kwargs: Any) -> Any:
        if checking and _has_unknown_pace(prepared):
            raise ConfigError(
                "Accelerate steps this scheduler once for each rank, as if len(loader) counted the "
                "batches of all ranks. A shardwire loader counts one rank's, and its length was "
                "read before the scheduler was prepared, so the schedule may end early. If the "
                "scheduler's length counts the optimizer's steps, as epochs * len(loader) does, "
                "set scheduler.split_batches = True after prepare, and it steps once. If that "
                "length is multiplied by the ranks, pass check_scheduler=False to the loader."
            )
        return step(prepared, *args, **kwargs)

    kind.__init__, kind.step = noted_init, checked_step


def _has_unknown_pace(prepared: Any) -> bool:
    if _length_asked != "before" and prepared not in _prepared_since:
        return False
    for_each_rank = prepared.step_with_optimizer and not prepared.split_batches
    return bool(for_each_rank and sys.modules["accelerate"].PartialState().num_processes > 1)
