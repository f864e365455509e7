"""A Hugging Face `Trainer` that reads through shardwire's loader and resumes exactly.

The stock trainer finds its place by dividing the step count by the loader's length, which is
wrong once the world size changes, and then skips that many batches. This one keeps the loader's
position in `trainer_state.json`, and works out the epoch and the steps still to come from that.
"""

# ruff: noqa: E402
from shardwire_core.extras import require

require("transformers")

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from shardwire.order.blocks import Shuffle, checked_shuffle
from shardwire.order.state import CheckData
from shardwire.sources.source import Source
from shardwire.torch import DataLoader
from shardwire.torch.masks import MaskingCollator, apply_batched_mask
from shardwire.torch.packs import ShapedCollator, collate_packed, collate_uneven
from shardwire_core.errors import ConfigError

__all__ = ["Trainer", "collate_packed", "last_checkpoint", "saved_state"]


class ShardwirePosition(transformers.TrainerCallback, ExportableState):
    """Carries the loader's state into each checkpoint, under this class's name."""

    def __init__(self, position: dict[str, Any] | None = None) -> None:
        self.position = position

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer takes a step's batches all at once, so only now have all been trained on.
        # on_step_end would be too late: an earlier callback may write a checkpoint there.
        self.position = kwargs["train_dataloader"].state_dict()
        state.stateful_callbacks[type(self).__name__] = self.state()  # a search saves this as it is

    on_train_begin = on_optimizer_step

    def state(self) -> dict[str, Any]:
        return {"args": {"position": self.position}, "attributes": {}}


class Trainer(transformers.Trainer):
    """Trains as the stock trainer does, on a `Source` as `train_dataset`, and resumes exactly.

    `shuffle` is as in `Plan`, such as `"blocks"`. By default `train_sampling_strategy` decides.
    `check_data` is as in `Plan` too.

    After a change of world size or batch size, `num_train_epochs` still means that many passes, and
    the learning rate's schedule is fitted to the new total. `max_steps` stays as given.

    Where a record's `label_mask` is false, the label becomes -100 after `data_collator` has run,
    unless the model's `forward` takes `label_mask`. A collator that cuts or shifts tokens must
    apply the mask itself, with `remove_unused_columns=False`. A causal language model whose batch
    has only tokens, and no labels or masks, is trained on all of them.

    Packs go to `collate_packed`, unless `data_collator` is a function of your own, which then gets
    all their arrays. For a bucketed source, the batch size is 1 and the collator gets one bucket.
    """

    def __init__(
        self,
        *args: Any,
        shuffle: Shuffle | None = None,
        check_data: CheckData = True,
        **kwargs: Any,
    ) -> None:
        self._check_data = check_data
        self._shuffle = None if shuffle is None else checked_shuffle(shuffle)
        if not hasattr(transformers.Trainer, "_init_training_state"):
            raise ConfigError(
                f"The Trainer of transformers {transformers.__version__} lacks a hook that exact"
                " resuming needs. Release 5.27 has it: pip install 'transformers==5.27.*'"
            )
        super().__init__(*args, **kwargs)
        self.add_callback(ShardwirePosition())
        self._resumed: tuple[int, dict[str, Any]] | None = None
        self._first_epoch = self._batches_done = 0

    def get_train_dataloader(self) -> Any:
        """Makes a `shardwire.torch.DataLoader` from `args`. Override it for other settings."""
        args, source = self.args, self.train_dataset
        if not isinstance(source, Source):
            raise ConfigError(
                f"train_dataset must be a shardwire Source, but is {type(source).__name__}."
            )
        step_size = self._train_batch_size * args.gradient_accumulation_steps
        if self.get_total_train_batch_size(args) != step_size * args.world_size:
            raise ConfigError(
                "Some ranks share their batches, as in tensor parallelism. Override"
                " get_train_dataloader, and give the loader the data-parallel group."
            )
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ConfigError(
                f"train_sampling_strategy is {args.train_sampling_strategy!r}, but shardwire's"
                " loader reads in 'random' or 'sequential' order."
            )
        shuffle = (
            args.train_sampling_strategy == "random" if self._shuffle is None else self._shuffle
        )
        return DataLoader(
            source,
            batch_size=self._train_batch_size,
            shuffle=shuffle,
            check_data=self._check_data,
            seed=args.seed if args.data_seed is None else args.data_seed,
            tail="drop" if args.dataloader_drop_last else "pad",
            rank=args.process_index,
            world_size=args.world_size,
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, "Training"),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def _get_collator_with_removed_columns(
        self, data_collator: Callable[..., Any], description: str | None = None
    ) -> Callable[..., Any]:
        is_plain = data_collator is transformers.default_data_collator
        padding = partial(collate_uneven, data_collator) if is_plain else data_collator
        collate = super()._get_collator_with_removed_columns(padding, description)
        if not self._takes("label_mask"):
            sees_masks = not self.args.remove_unused_columns
            needs_labels = description == "Training" and self._needs_labels
            collate = MaskingCollator(collate, sees_masks, self._takes("labels"), needs_labels)
        is_stock = is_plain or type(data_collator) is transformers.DataCollatorWithPadding
        known = hasattr(self.model, "can_generate") and self._takes("input_ids")  # not a wrapper
        ignores_positions = known and not self._takes("position_ids")
        return ShapedCollator(collate, data_collator, is_stock, ignores_positions)

    @property
    def _needs_labels(self) -> bool:
        """Whether the loss is a causal language model's own, for which a batch must have labels."""
        model: Any = self.model
        own_loss = not self.compute_loss_func and all(
            getattr(type(self), name) is getattr(transformers.Trainer, name)
            for name in ("compute_loss", "training_step")
        )
        generates = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
        return bool(own_loss and generates and self._takes("labels"))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._takes("labels") and not self._takes("label_mask"):  # for a loader of the user's
            epoch_iterator = map(apply_batched_mask, epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def _takes(self, column: str) -> bool:
        self._set_signature_columns_if_needed()
        return column in (self._signature_columns or ())

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        folder = resume_from_checkpoint
        if folder is True and not (folder := last_checkpoint(self.args.output_dir or ".")):
            raise ConfigError(f"{self.args.output_dir} has no whole checkpoint to resume from.")
        self._resumed = _read_checkpoint(Path(folder)) if folder else None
        return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Moves the loader to the saved position, and counts the rest of the run from there."""
        if isinstance(dataloader, DataLoader):
            dataloader._position.use_for("epochs")
        values = super().set_initial_training_values(args, dataloader)
        self._first_epoch = self._batches_done = 0
        if self._resumed is None:
            return values
        epochs, steps_per_epoch, *unchanged, max_steps = values
        global_step, position = self._resumed
        dataloader.load_state_dict(position)

        accumulation = args.gradient_accumulation_steps
        left = dataloader.batches_left
        self._first_epoch = dataloader.epoch
        # The trainer cuts an epoch into steps from its start, so it must resume between two.
        # Rounding down is harmless: it lets the loader run out early.
        self._batches_done = (len(dataloader) - left) // accumulation * accumulation
        steps_done = steps_per_epoch - math.ceil(left / accumulation)

        # How many more steps the run has taken than it would have with the present settings.
        surplus = global_step - (self._first_epoch * steps_per_epoch + steps_done)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / steps_per_epoch)
        else:
            max_steps += surplus
        if max_steps <= global_step:
            epochs = self._first_epoch  # the trainer looks at max_steps only after a step
        return epochs, steps_per_epoch, *unchanged, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        return self._first_epoch, self._batches_done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skips nothing, since the loader is in its place already."""
        return dataloader


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """Returns the newest whole checkpoint in a `Trainer`'s output folder, which need not exist.

    Unlike `get_last_checkpoint` of transformers, it passes over one that a kill has cut short.
    """
    steps = (path.name.removeprefix("checkpoint-") for path in Path(folder).glob("checkpoint-*"))
    for step in sorted(filter(str.isdecimal, steps), key=int, reverse=True):
        checkpoint = Path(folder, f"checkpoint-{step}")
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            json.loads((checkpoint / "trainer_state.json").read_bytes())  # which is written last
            return str(checkpoint)
    return None


def saved_state(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the loader's state in a `Trainer`'s checkpoint folder, for `shardwire.explain`."""
    return _read_checkpoint(Path(checkpoint))[1]


def _read_checkpoint(folder: Path) -> tuple[int, dict[str, Any]]:
    """Returns the number of steps taken, and the loader's position after them."""
    state = json.loads((folder / "trainer_state.json").read_text(encoding="utf-8"))
    saved = state.get("stateful_callbacks", {}).get(ShardwirePosition.__name__)
    if saved is None:
        raise ConfigError(
            f"{folder} holds no position of a shardwire loader. To start a new run from its"
            " weights, load the model with from_pretrained instead of resuming."
        )
    return state["global_step"], saved["args"]["position"]
