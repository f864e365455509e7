"""Encodes batches of texts on this machine's cores, or on a Ray cluster's.

Workers get texts and return ids. They see no files, so they need no paths or credentials.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import LifoQueue
from typing import Any

from shardwire_core.child_calls import Child
from shardwire_core.cores import usable_cores
from shardwire_core.errors import ConfigError
from shardwire_core.tokenizing import Encoded, Setup, encode

_AHEAD = 4  # batches for each core, so that one long document leaves no core idle


class WorkerError(Exception):
    """A worker ended without an answer."""


@dataclass(frozen=True)
class Pool:
    # Starts on a batch, and returns the function that waits for its result.
    submit: Callable[[list[str]], Callable[[], Encoded]]
    capacity: Callable[[], int]  # how many batches to have under way


@contextmanager
def on_processes(setup: Setup, count: int | None) -> Iterator[Pool]:
    """Threads would do for a few cores, but `tokenizers` 0 holds the GIL as it lists ids."""
    cores = count or usable_cores()
    children = [Child(encode, [path for path in sys.path if path]) for _ in range(cores)]
    idle = LifoQueue[tuple[Child, Setup | None]]()  # so that little work starts few processes
    for child in children:
        idle.put((child, setup))

    def call(texts: list[str]) -> Encoded:
        child, needed = idle.get()
        try:
            encoded: Encoded = child.call(needed, texts)
        except (OSError, EOFError, ValueError):
            idle.put((child, setup))
            raise WorkerError("it may have run out of memory") from None
        idle.put((child, None))
        return encoded

    threads = ThreadPoolExecutor(cores)
    try:
        yield Pool(lambda texts: threads.submit(call, texts).result, lambda: _AHEAD * cores)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.close()


@contextmanager
def on_ray(setup: Setup) -> Iterator[Pool]:
    import ray

    try:  # without an address Ray would start a cluster, which anyone could send code to
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        raise ConfigError("--ray found no cluster; start one, or set RAY_ADDRESS.") from None

    def result(reference: "ray.ObjectRef[Encoded]") -> Encoded:
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1].rstrip(".")
            raise WorkerError(f"Ray says: {cause}") from None

    try:
        task: Any = ray.remote(encode)
        shared = ray.put(setup)
        yield Pool(
            lambda texts: partial(result, task.remote(shared, texts)),
            lambda: _AHEAD * max(1, int(ray.cluster_resources().get("CPU", 0))),
        )
    finally:
        ray.shutdown()
