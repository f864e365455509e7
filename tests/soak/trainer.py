"""A trainer that holds every batch against the plan, and keeps resuming from saved states."""

import contextlib
import itertools
import json
import logging
import random
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

TOKENS = {"vocab_size": 50_000, "eos_token_id": 49_999}
_PACK_TOKENS, _BATCH_SIZE = 2048, 4
_WINDOW, _MAX_BYTES = "10MiB", 1 << 20  # little is read ahead, so that every fault is felt
_RESUME_SECONDS = (20, 60)
_BATCHES_LOST = 30  # at most, between a checkpoint and the resume from it


@dataclass
class Controls:
    """Values in shared memory. The soak sets the first two, and the trainer the others."""

    pause: Any
    over: Any
    batches: Any
    resumes: Any
    longest_wait: Any

    @classmethod
    def make(cls, context):
        return cls(*(context.RawValue(kind) for kind in "dbqqd"))


def train(endpoints, files, ray_address, seed, controls):
    """Reads through two actors of that Ray cluster, or without one through two processes."""
    import shardwire.torch

    logging.getLogger("shardwire").setLevel(logging.ERROR)
    order = {"batch_size": _BATCH_SIZE, "seed": seed, "shuffle": shardwire.Blocks(_WINDOW)}
    local = shardwire.open(files, **TOKENS).packed(_PACK_TOKENS)
    plan = shardwire.Plan(local, **order, tail="drop", epochs=None)
    make_loader = partial(shardwire.torch.DataLoader, **order, tail="drop", max_bytes=_MAX_BYTES)
    rng, state, step = random.Random(seed), None, 0
    with _workers(ray_address) as workers:
        while not controls.over.value:
            with (
                shardwire.connect(endpoints, connect_timeout=300) as source,
                make_loader(source.packed(_PACK_TOKENS), **workers) as loader,
            ):
                if state:
                    loader.load_state_dict(json.loads(state))
                    controls.resumes.value += 1
                steps = _checked(loader, local, plan, step, controls)
                save_at = time.monotonic() + rng.uniform(*_RESUME_SECONDS)
                step = next(at for at in steps if time.monotonic() > save_at or controls.over.value)
                state = json.dumps(loader.state_dict())
                for _ in range(rng.randrange(_BATCHES_LOST) * (not controls.over.value)):
                    next(steps)


@contextlib.contextmanager
def _workers(ray_address):
    if ray_address is None:
        yield {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        return
    import ray

    import shardwire.ray
    from support.ray_cluster import HEAD

    with (
        ray.init(ray_address, log_to_driver=False, logging_level="error", _node_ip_address=HEAD),
        shardwire.ray.pool(workers=2) as pool,
    ):
        yield {"pool": pool}


def _checked(loader, local, plan, first, controls):
    """Takes batch after batch, through the epochs, and yields the number of the next."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in itertools.count(first):
        started = time.monotonic()
        batch = next(batches)
        if controls.batches.value:  # the first waits for imports
            waited = time.monotonic() - started
            controls.longest_wait.value = max(controls.longest_wait.value, waited)
        packs = local.get_batch(plan[step])
        for key in packs[0]:
            expected = np.stack([pack[key] for pack in packs])
            assert np.array_equal(batch[key].numpy(), expected), f"{key} of batch {step} is wrong"
        controls.batches.value += 1
        time.sleep(controls.pause.value)
        yield step + 1
