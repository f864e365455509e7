"""Resumes a Lightning run exactly, on any number of ranks.

Lightning saves a loader's state, but also counts epochs and batches itself, and ends an epoch by
that count. The count is wrong once the world size changes, and after a finished epoch the loader's
state is not even restored. So on resume the loader's position is the truth, and sets the counts.
"""

# ruff: noqa: E402
from shardwire_protos.extras import require

require("lightning")

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from shardwire.torch import DataLoader
from shardwire_protos.errors import ConfigError

__all__ = ["ExactResume"]


class ExactResume(Callback):
    """Keeps Lightning in step with the `shardwire.torch.DataLoader` that it trains on.

    trainer = lightning.Trainer(callbacks=[ExactResume()])
    trainer.fit(model, loader, ckpt_path="last")
    """

    def __init__(self) -> None:
        self._saved: dict[str, Any] | None = None
        self._mid_epoch = False

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = loop.get("state_dict", {}).get("combined_loader", [])
        if len(states) != 1 or "records_seen" not in states[0]:
            raise ConfigError(
                "The checkpoint does not hold the position of one shardwire loader. To start a new"
                " run from its weights, use load_from_checkpoint instead of ckpt_path."
            )
        self._saved = saved = states[0]
        batches = loop["epoch_loop.batch_progress"]

        # Lightning counts an epoch as finished when max_steps or should_stop interrupts it. Only
        # one that ended by limit_train_batches should lose its remaining records.
        begun = saved["offset"] > 0
        self._mid_epoch = begun and not batches["is_last_batch"]
        started = saved["epoch"] + begun
        finished = started - self._mid_epoch
        for counts in loop["epoch_progress"].values():
            counts.update(ready=started, started=started, processed=finished, completed=finished)
        batches["is_last_batch"] = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = _loader_of(trainer)
        saved, self._saved = self._saved, None
        if saved is None:
            return
        loader.load_state_dict(saved)
        loader.set_epoch(trainer.current_epoch)

        done = len(loader) - loader.batches_left if self._mid_epoch else 0
        done = int(min(done, trainer.num_training_batches - 1))
        loop = trainer.fit_loop.epoch_loop
        counts: Any = loop.batch_progress.current
        counts.ready = counts.started = counts.processed = done
        # Lightning is about to count the batch at whose end the checkpoint was written.
        counts.completed = done - loop.restarted_on_train_batch_end

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning tells only samplers, and a reloaded loader would begin at epoch 0 again.
        _loader_of(trainer).set_epoch(trainer.current_epoch)


def _loader_of(trainer: Trainer) -> DataLoader:
    loader = trainer.train_dataloader
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"ExactResume needs one shardwire.torch.DataLoader to train on, but got"
            f" {type(loader).__name__}. Join several sources with shardwire.concat or mix."
        )
    return loader
