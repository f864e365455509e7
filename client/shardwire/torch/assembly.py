"""Turns a list of records into the batch that a trainer gets: augments, then collates."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from torch.utils.data import default_collate

from shardwire.plan import Plan

Augment: TypeAlias = Callable[[Any, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]


def collate(records: list[Any]) -> Any:
    """What a loader does without a `collate_fn`."""
    return default_collate(records)


@dataclass(frozen=True)
class Assembly:
    augment: Augment | None
    collate: Collate

    def __call__(self, records: list[Any], plan: Plan, k: int) -> Any:
        """Batch k of `plan`, from its records."""
        if not records:
            return []
        if augment := self.augment:
            augmented, epoch = [], plan.epoch(k)
            for record, index in zip(records, plan[k].tolist(), strict=True):
                seed: Any = _HashedSeed(f"{plan.seed}/{epoch}/{index}")
                try:
                    augmented.append(augment(record, np.random.Generator(np.random.PCG64(seed))))
                except Exception as error:
                    error.add_note(f"Raised by augment for record {index} in epoch {epoch}.")
                    raise
            records = augmented
        return self.collate(records)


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
