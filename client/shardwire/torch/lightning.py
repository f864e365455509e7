"""Keeps Lightning in step with the loaders that it is given.

Lightning saves a loader's state, but also counts epochs and batches itself, and ends an epoch by
that count. The count is wrong once the world size changes, and after a finished epoch the loader's
state is not even restored. So on resume the loader's position is the truth, and sets the counts.

Lightning tells a loader nothing, but calls `iter` on it as a check when a loop takes it on. The
loader then finds the loop among its callers. Nothing here imports Lightning, and a run without
such a loader is not touched.
"""

import contextlib
import sys
import weakref
from types import FrameType
from typing import Any

from shardwire.torch.position import Position
from shardwire_core.errors import ConfigError

_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_save_checkpoint",
    "on_exception",
    "teardown",
)


def join_loop(loader: Any, position: Position, caller: FrameType) -> None:
    """Sets `loader` up for the loop that is taking it on, if `caller` is Lightning's check."""
    if caller.f_code.co_name != "_check_dataloader_iterable" or caller.f_back is None:
        return
    setup = caller.f_back.f_locals
    loop, trainer = setup["self"], setup["self"].trainer
    found = (getattr(each, "hooks", None) for each in trainer.callbacks)
    hooks = next((each for each in found if isinstance(each, _Hooks)), None)
    if hooks is None:
        hooks = _Hooks()
        # lightning.pytorch or pytorch_lightning
        package = sys.modules[type(loop).__module__.partition(".loops.")[0]]
        callback = package.callbacks.LambdaCallback(**{n: getattr(hooks, n) for n in _HOOKS})
        callback.hooks = hooks
        trainer.callbacks.insert(0, callback)
    hooks.in_use.add(position)
    if loop is trainer.fit_loop:
        hooks.train_on(trainer, loader, position, len(setup["combined_loader"].flattened) == 1)
    elif position.use is None:
        position.use_for("evaluation")


class _Hooks:
    """The callback of a trainer that reads loaders of ours."""

    def __init__(self) -> None:
        self.in_use: weakref.WeakSet[Position] = weakref.WeakSet()
        self._loader: Any = None  # the training loader, if it is the only one
        self._same_epochs = False  # whether Lightning's epochs are the loader's
        self._saved: list[dict[str, Any]] = []
        self._mid_epoch = False
        self._trained: tuple[object, int] = None, 0  # the loader's plan, and its batches so far

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, ()

    def train_on(self, trainer: Any, loader: Any, position: Position, alone: bool) -> None:
        loop, limit = trainer.fit_loop, trainer.limit_train_batches
        cut_short = limit < (len(loader) if isinstance(limit, int) else 1)
        # Starting a new epoch each time would train on the head of a fixed order again and again.
        goes_on = alone and cut_short and position.has_fixed_order and not trainer.overfit_batches
        position.use_for("steps" if goes_on else "epochs")
        earlier = self._loader
        if alone and earlier is not None and earlier is not loader:
            self._carry_over(earlier, loader)
        self._loader, self._same_epochs = loader if alone else None, alone and not goes_on

        if states := loop._combined_loader_states_to_load:
            self._saved, loop._combined_loader_states_to_load = states, []
        if not (loop.is_resuming and self._same_epochs):
            return
        if len(states) == 1 and "records_seen" in states[0]:
            self._count_epochs(loop, states[0])
        elif states or (_is_mid_epoch(loop) and not loader.state_dict()["records_seen"]):
            raise ConfigError(
                "The checkpoint does not hold the position of one shardwire loader. To start a new"
                " run from its weights, use load_from_checkpoint instead of ckpt_path."
            )

    def _carry_over(self, earlier: Any, reloaded: Any) -> None:
        """Moves a loader that Lightning has made anew to where the one before it stopped."""
        same_data = earlier.dataset.fingerprint == reloaded.dataset.fingerprint
        if same_data and earlier._position in self.in_use:
            with contextlib.suppress(ConfigError):  # it has another order
                reloaded.load_state_dict(earlier.state_dict())

    def _count_epochs(self, loop: Any, saved: dict[str, Any]) -> None:
        # Lightning counts an epoch as finished when max_steps or should_stop interrupts it. Only
        # one that ended by limit_train_batches should lose its remaining records.
        batches = loop.epoch_loop.batch_progress
        begun = saved["offset"] > 0
        self._mid_epoch = begun and not batches.is_last_batch
        started = saved["epoch"] + begun
        if started < loop.epoch_progress.current.processed:  # the run's epochs were not its own
            self._same_epochs = False
            return
        for counts in loop.epoch_progress.total, loop.epoch_progress.current:
            counts.ready = counts.started = started
            counts.processed = counts.completed = started - self._mid_epoch
        batches.is_last_batch = False
        loop.restarting = True  # which Lightning overrules or not by the counts

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, []
        trainer.fit_loop._combined_loader._load_state_dicts(saved)
        loader = self._loader
        if loader is None or not (saved and self._same_epochs):
            return
        loader.set_epoch(trainer.current_epoch)
        done = len(loader) - loader.batches_left if self._mid_epoch else 0
        done = int(min(done, trainer.num_training_batches - 1))
        loop = trainer.fit_loop.epoch_loop
        counts = loop.batch_progress.current
        counts.ready = counts.started = counts.processed = done
        # Lightning is about to count the batch at whose end the checkpoint was written.
        counts.completed = done - loop.restarted_on_train_batch_end

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # Lightning tells only samplers, and a reloaded loader would begin at epoch 0 again.
        if self._same_epochs and self._loader is not None:
            self._loader.set_epoch(trainer.current_epoch)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._loader is not None:
            self._trained = self._loader._position.plan, self._loader._position.taken

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Counts a batch as unread if its step has not ended, as after an exception."""
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        if self._loader is None or self._loader is not trainer.train_dataloader:
            return
        # Lightning counts a batch only once it has moved it to the device.
        position, (plan, trained) = self._loader._position, self._trained
        ahead = position.taken > (trained if position.plan is plan else 0)
        if (ahead or counts.ready > counts.processed) and "loops" in checkpoint:
            loop = checkpoint["loops"]["fit_loop"]
            loop["state_dict"]["combined_loader"] = [position.state(unread=1)]
            loop["epoch_loop.batch_progress"]["is_last_batch"] = False

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        while self.in_use:
            self.in_use.pop().use_for(None)

    on_exception = teardown


def _is_mid_epoch(loop: Any) -> bool:
    epochs = loop.epoch_progress.current
    return epochs.started > epochs.processed and not loop.epoch_loop.batch_progress.is_last_batch
