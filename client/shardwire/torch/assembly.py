"""Turns a list of records into the batch that a trainer gets: augments, then collates."""

import hashlib
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.random.bit_generator import ISpawnableSeedSequence
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from shardwire.order.plan import Plan
from shardwire.records.objects import Object
from shardwire.torch.rows import collate_column, shared_keys
from shardwire_core.errors import ConfigError

Augment: TypeAlias = Callable[[Any, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]

# Objects stay a list, as bytes do, however deep in a record. This is torch's way to add a type.
default_collate_fn_map[Object] = lambda objects, **_: list(objects)


def collate(records: list[Any]) -> Any:
    """Batches records, for a loader that has no `collate_fn`."""
    if all(isinstance(record, dict) and _are_ids(record.get("input_ids")) for record in records):
        return _collate_tokens(records)
    if all(type(record) is dict for record in records):
        return collate_column(records)
    return default_collate(records)


def _are_ids(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def _collate_tokens(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Widens ids to int64: torch's embeddings and losses refuse the types that files hold."""
    lengths = {len(record["input_ids"]) for record in records}
    if len(lengths) > 1:
        raise ConfigError(
            f"This batch has documents of {min(lengths):,} to {max(lengths):,} tokens, but a "
            "tensor needs one length. Read source.windows(length), or pass a collate_fn that pads."
        )
    if any("label_mask" in record for record in records):  # a mix may have masks in only one part
        unmasked = {"label_mask": np.ones(lengths.pop(), np.bool_)}
        records = [record if "label_mask" in record else record | unmasked for record in records]
    keys = shared_keys(records)
    return {key: _collate_field(key, [record[key] for record in records]) for key in keys}


def _collate_field(key: str, values: list[Any]) -> Any:
    if key in ("input_ids", "labels") and all(map(_are_ids, values)):
        return torch.from_numpy(np.stack(values, dtype=np.int64))
    if key == "label_mask":
        return torch.from_numpy(np.stack(values))  # torch would warn of a read-only array
    return collate_column(values)


def assemble(
    augment: Augment | None, collate: Collate, records: list[Any], plan: Plan, k: int
) -> Any:
    """Makes batch k of `plan` from its records."""
    if not records:
        return []
    if augment:
        augmented, epoch = [], plan.epoch(k)
        for record, index in zip(records, plan[k].tolist(), strict=True):
            seed: Any = _HashedSeed(f"{plan.seed}/{epoch}/{index}")
            try:
                augmented.append(augment(record, np.random.Generator(np.random.PCG64(seed))))
            except Exception as error:
                error.add_note(f"Raised by augment for record {index} in epoch {epoch}.")
                raise
        records = augmented
    return collate(records)


class _HashedSeed(ISpawnableSeedSequence):
    """Seeds a generator with a hash of `key`, in a fraction of the time of a SeedSequence."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._children = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self._key.encode()).digest(size), dtype)

    def spawn(self, n_children: int) -> list[Self]:
        first, self._children = self._children, self._children + n_children
        return [type(self)(f"{self._key}/{child}") for child in range(first, self._children)]
