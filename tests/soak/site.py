"""Starts all that the soak needs: a store behind a proxy, two replicas, Ray and two trainers."""

import contextlib
import multiprocessing
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from soak.trainer import TOKENS, Controls, train
from support import ray_cluster, stores
from support.cluster import Node, endpoints, running
from support.store_proxy import Proxy

_FILES, _FILE_TOKENS, _DOCUMENT_TOKENS = 8, 4 << 20, 120
_CACHE_SIZE = "32MiB"  # of 64 MiB, so that blocks are evicted and loaded again all the time


@dataclass
class Site:
    proxy: Proxy
    replicas: list[Node]
    caches: list[Path]
    trainers: dict[str, tuple[multiprocessing.Process, Controls]]


@contextlib.contextmanager
def started(seed):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwire-soak-")))
        files = _write_tokens(folder, seed)
        store = stack.enter_context(stores.seaweed())
        bucket = store.bucket({file.name: file.read_bytes() for file in files})
        proxy = stack.enter_context(Proxy(store))
        os.environ.update(stores.environment(proxy.endpoint), SHARDWIRE_CACHE_DIR=f"{folder}/own")
        options = [f"--option={key}={value}" for key, value in (TOKENS | proxy.options).items()]
        serve = [f"train=s3://{bucket}/*.npy", *options, "--cache-size", _CACHE_SIZE]
        caches = [folder / "cache-0", folder / "cache-1"]
        nodes = (Node(*serve, "--cache-dir", cache, "--log-level", "error") for cache in caches)
        replicas = stack.enter_context(running(*nodes))
        cluster = ray_cluster.start({"num_cpus": 2, "object_store_memory": 100 << 20})
        context, trainers = multiprocessing.get_context("spawn"), {}
        for name, address in {"loader": None, "pool": cluster.address}.items():
            controls = Controls.make(context)
            arguments = endpoints(replicas), files, address, 2 * seed + len(trainers), controls
            process = context.Process(target=train, args=arguments)
            process.start()
            stack.callback(process.kill)
            trainers[name] = process, controls
        yield Site(proxy, replicas, caches, trainers)


def _write_tokens(folder, seed):
    rng, end = np.random.default_rng(seed), TOKENS["eos_token_id"]
    files = [folder / f"part-{number}.npy" for number in range(_FILES)]
    for file in files:
        tokens = rng.integers(end, size=_FILE_TOKENS, dtype=np.uint16)
        tokens[rng.integers(_FILE_TOKENS, size=_FILE_TOKENS // _DOCUMENT_TOKENS)] = tokens[-1] = end
        np.save(file, tokens)
    return files
