"""Keys random draws by seed, epoch and index, so that they are the same on any worker."""

import hashlib
import random
import sys
from typing import Any, Self

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


def generator_for(key: str) -> np.random.Generator:
    seed: Any = _HashedSeed(key)
    return np.random.Generator(np.random.PCG64(seed))


def key_globals(key: bytes) -> None:
    """Seeds the global generators of `random`, NumPy and, if it has been imported, torch's CPU."""
    # Each gets other bits: all three are Mersenne Twisters, and would draw alike from one seed.
    bits = int.from_bytes(hashlib.blake2s(key, digest_size=20).digest(), "little")
    random.seed(bits >> 96)
    np.random.seed(bits & 0xFFFF_FFFF)
    # torch.manual_seed would also visit every kind of accelerator.
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(bits >> 32 & (1 << 63) - 1)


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
