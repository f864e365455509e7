"""Runs the targets of `make fuzz` without atheris, so that they keep working."""

import contextlib
import random

import pytest

from fuzz.targets import NAMES, load
from shardwire import ShardwireError

MUTATIONS = 200
# Each of these inputs opens a file, or decodes all of one.
FEWER = {"carbon": 40, "indexes": 40}


def mutated(seed, rng):
    data = bytearray(seed)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        noise = rng.choice([rng.randbytes(1), b"\0", b"\xff" * 4, data[at // 2 : at // 2 + 8]])
        data[at : at + rng.choice([len(noise), len(noise), 0, 8])] = noise
    return bytes(data)


@pytest.mark.parametrize("name", NAMES)
def test_a_target_raises_only_our_own_errors(name):
    target, rng = load(name), random.Random(name)
    seeds, accepted = target.seeds(), 0
    for seed in seeds:
        with contextlib.suppress(ShardwireError):
            target.run(seed)
            accepted += 1
    assert accepted >= len(seeds) / 2
    for _ in range(FEWER.get(name, MUTATIONS)):
        with contextlib.suppress(ShardwireError):
            target.run(mutated(rng.choice(seeds), rng))
