"""Takes the tokens that `label_mask` hides out of a Hugging Face model's loss.

Such a model knows no mask: it ignores the labels that are -100. Collators make labels anew from the
ids, and pad or flatten them, so the mask is applied to the finished batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwire.records.packs import IGNORED_LABEL
from shardwire.workers.tasks import Collate
from shardwire_core.errors import ConfigError

_TOKEN_KEYS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}


@dataclass(frozen=True)
class MaskingCollator:
    """Wraps a trainer's collator, for a model that takes no `label_mask`."""

    collate: Collate
    sees_masks: bool  # whether label_mask gets through to the collator
    takes_labels: bool  # whether the model does
    needs_labels: bool  # whether it predicts its own tokens, and nothing else would give it labels

    def __call__(self, records: list[Any]) -> Any:
        tokens = all(isinstance(record, Mapping) and "input_ids" in record for record in records)
        if not tokens:
            return self.collate(records)
        # A mix may have masks in only one part, and so in only some batches or records.
        if not any("label_mask" in record for record in records):
            return self._unmasked(records)
        records = [{"label_mask": np.ones(len(r["input_ids"]), np.bool_), **r} for r in records]
        masks = [torch.from_numpy(np.array(r["label_mask"], np.bool_)) for r in records]
        lengths = [len(mask) for mask in masks]
        batch = self.collate(records)
        places = _places(batch, records, lengths)
        if (
            places is not None
            and _has_plain_labels(batch)
            and (self.takes_labels or "labels" in batch)
        ):
            wanted = torch.full_like(places, "labels" in batch)  # or padding would be learned
            wanted[places] = torch.cat(masks)
            return _with_masked_labels(batch, wanted)
        if self.sees_masks:
            return batch
        raise ConfigError(
            "The records have a label_mask, but the batch has no label in the place of each of"
            " their tokens, so it cannot be applied. Apply it in your data_collator, with"
            " remove_unused_columns=False, or drop it with source.map."
        )

    def _unmasked(self, records: list[Any]) -> Any:
        batch = self.collate(records)
        if not (self.needs_labels and isinstance(batch, Mapping) and batch.keys() <= _TOKEN_KEYS):
            return batch
        if any("mask" in str(key) for record in records for key in record.keys() - _TOKEN_KEYS):
            return batch  # such as a completion_mask, which the user meant a collator to apply
        places = _places(batch, records, [len(record["input_ids"]) for record in records])
        return batch if places is None else _with_masked_labels(batch, places)


def apply_batched_mask(batch: Any) -> Any:
    """Masks the labels of a batch that still has its `label_mask`, as the loader leaves it."""
    mask = batch.get("label_mask") if isinstance(batch, Mapping) else None
    if not (isinstance(mask, torch.Tensor) and _has_plain_labels(batch)):
        return batch
    return (
        _with_masked_labels(batch, mask.bool()) if mask.shape == batch["input_ids"].shape else batch
    )


def _with_masked_labels(batch: Any, wanted: torch.Tensor) -> Any:
    batch["input_ids"] = batch["input_ids"].long()  # embeddings refuse the types that files hold
    labels = batch.get("labels", batch["input_ids"]).long()
    attended = batch.get("attention_mask")  # which shows padding that the records came with
    if "labels" not in batch and getattr(attended, "shape", None) == wanted.shape:
        wanted = wanted & torch.as_tensor(attended).bool()
    batch["labels"] = labels.masked_fill(~wanted, IGNORED_LABEL)
    return batch


def _has_plain_labels(batch: Any) -> bool:
    """Says whether each label stands where its token does."""
    ids, labels = batch.get("input_ids"), batch.get("labels", batch.get("input_ids"))
    if not (isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    if ids.shape != labels.shape:
        return False
    ids, labels = ids.long(), labels.long()
    counted = labels != IGNORED_LABEL
    if not (counted & (labels != ids)).any():
        return True
    return bool((counted[..., :-1] & (labels[..., :-1] != ids[..., 1:])).any())  # or else shifted


def _places(batch: Any, records: list[Any], lengths: list[int]) -> torch.Tensor | None:
    """Marks where the batch holds the records' tokens and not padding, if it holds them all."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor):
        return None
    if ids.numel() == sum(lengths):
        return torch.ones_like(ids, dtype=torch.bool)
    if ids.ndim != 2 or len(ids) != len(lengths) or ids.shape[1] < max(lengths):
        return None
    attended = batch.get("attention_mask")
    if getattr(attended, "shape", None) == ids.shape and attended.sum(1).tolist() == lengths:
        return torch.as_tensor(attended).bool()
    padded_right = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    tokens = np.concatenate([np.asarray(record["input_ids"], np.int64) for record in records])
    for places in padded_right, padded_right.flip(1):
        if np.array_equal(ids.long()[places].numpy(), tokens):
            return places
    return None
