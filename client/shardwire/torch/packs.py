"""Makes packs into a batch in which a Hugging Face model keeps their documents apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwire.records.packs import IGNORED_LABEL, Bucket
from shardwire.torch.assembly import collate_padded, only_bucket
from shardwire.workers.tasks import Collate
from shardwire_core.errors import ConfigError

_KEYS = ("input_ids", "position_ids", "segment_ids", "label_mask")


def collate_packed(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins packs, or windows with boundaries, into one row that `model(**batch)` takes.

    The keys are those of `DataCollatorWithFlattening` with all its options on. Labels are -100
    where `label_mask` is false and at each document's first token. Padding counts as a document
    without labels, so every batch has one shape.

    The batch has no `attention_mask` and sets `use_cache=False`: with either a mask or a cache, a
    model without FlashAttention lets documents attend to each other. So does one whose `forward`
    takes no `position_ids`, such as BLOOM, MPT or Mamba, for which `Trainer` refuses packs.
    """
    for record in records:
        if not _is_pack(record):
            found = list(record) if isinstance(record, Mapping) else type(record).__name__
            raise ConfigError(
                f"collate_packed needs records with {', '.join(_KEYS)}, but got {found}. Read "
                "source.packed(length) or windows(length, boundaries=True), and give a stock "
                "Trainer remove_unused_columns=False."
            )
    ids, positions, _, mask = (
        np.concatenate([np.asarray(record[key], np.int64) for record in records]) for key in _KEYS
    )
    firsts = positions == 0
    borders = np.append(np.flatnonzero(firsts), len(ids)).astype(np.int32)
    longest = int(np.diff(borders).max())
    labels = np.where((mask != 0) & ~firsts, ids, IGNORED_LABEL)
    return {
        "input_ids": torch.from_numpy(ids[None]),
        "labels": torch.from_numpy(labels[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "seq_idx": torch.from_numpy(np.cumsum(firsts, dtype=np.int32)[None] - 1),
        "cu_seq_lens_q": torch.from_numpy(borders),
        "cu_seq_lens_k": torch.from_numpy(borders),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


def collate_uneven(collate: Collate, records: list[Any]) -> Any:
    """Pads tokens of several lengths, which `collate` cannot, and leaves it everything else."""
    tokens = all(isinstance(record, Mapping) and "input_ids" in record for record in records)
    uneven = tokens and len({len(record["input_ids"]) for record in records}) > 1
    return (collate_padded if uneven else collate)(records)


@dataclass(frozen=True)
class ShapedCollator:
    """Wraps a trainer's collator, which knows neither packs nor buckets."""

    wrapped: Collate  # which drops the columns that the model does not name
    given: Collate
    is_default: bool  # whether the trainer chose `given` for lack of another
    ignores_positions: bool  # whether the model is known to

    def __call__(self, records: list[Any]) -> Any:
        if any(isinstance(record, Bucket) for record in records):
            return self.wrapped(only_bucket(records))
        if not any(map(_is_pack, records)):
            return self.wrapped(records)
        if self.ignores_positions and (self.is_default or self.given is collate_packed):
            raise ConfigError(
                "The model takes no position_ids, so the documents of a pack would see each other. "
                "Read source.bucketed, or windows without boundaries if that is acceptable, or "
                "keep them apart in a data_collator of your own."
            )
        if self.is_default:
            return collate_packed(records)
        if type(self.given).__module__.startswith(("transformers.", "trl.")):
            raise ConfigError(
                f"{type(self.given).__name__} would let the documents of a pack attend to each "
                "other. Leave data_collator out, or pass shardwire.transformers.collate_packed."
            )
        return self.given(records)


def _is_pack(record: object) -> bool:
    return isinstance(record, Mapping) and all(key in record for key in _KEYS)
