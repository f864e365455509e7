"""A check for Lightning runs that must resume exactly. The loader does the resuming itself.

An epoch that `max_steps`, `should_stop` or an exception interrupted goes on where it stopped, and a
checkpoint from an epoch's last batch resumes in the next epoch. After `limit_train_batches` a
shuffled loader starts its next epoch, while an unshuffled one or a mix goes on.
After a change of world size, the first step of `accumulate_grad_batches` may have fewer batches,
and with several training loaders that epoch has another length.
"""

# ruff: noqa: E402
from shardwire_core.extras import require

require("lightning")

from lightning.pytorch import Callback, LightningModule, Trainer

from shardwire.torch import DataLoader
from shardwire_core.errors import ConfigError

__all__ = ["ExactResume"]


class ExactResume(Callback):
    """Refuses to train on anything but one `shardwire.torch.DataLoader`, such as a wrapped one."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = trainer.train_dataloader
        if not isinstance(loader, DataLoader):
            raise ConfigError(
                f"ExactResume needs one shardwire.torch.DataLoader to train on, but got"
                f" {type(loader).__name__}. Join several sources with shardwire.concat or mix."
            )
