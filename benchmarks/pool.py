"""How a Ray pool scales, what it costs, and how long a stream stalls when a node is lost.

The nodes share this machine, in a network of their own, and Ray has its default settings. The
transform sleeps, so that sixteen actors need not have sixteen cores. The consumer never pauses.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil

import shardwire
from benchmarks import datasets, harness
from benchmarks.report import Row, ratios, spread
from support import apart, ray_cluster
from support.waiting import eventually

SIZES = (1, 4, 16)
BATCH = 32
SLEEP_SECONDS = 0.005  # for each record; with much less, sixteen actors fill two cores
IMAGE = (3, 224, 224)
WARM_UP_SECONDS = 1.0
FAULTS = {"is killed": psutil.Process.kill, "freezes": psutil.Process.suspend}


def run(settings: harness.Settings) -> Iterator[Row | str]:
    if not (unshare := apart.unshare()):
        raise harness.MissingToolError("Ray needs a network namespace; allow `unshare --net`")
    path = datasets.generate(datasets.MEDIUM, settings).path
    arguments = str(path), str(settings.rounds), "1" if settings.quick else "3"
    command = [*unshare, sys.executable, "-m", "benchmarks.pool", *arguments]
    environment = os.environ | ray_cluster.ENVIRONMENT
    output = subprocess.check_output(command, env=environment, text=True)
    yield from (line for line in output.splitlines() if line.startswith("|"))  # Ray prints too


def _rows(path: str, rounds: int, seconds: float) -> Iterator[Row]:
    # Each loss has a resource of its own, or Ray would place actors on the node lost before.
    losses = [f"loss{number}" for number in range(rounds * len(FAULTS))]
    stays = {"num_cpus": sum(SIZES), "resources": dict.fromkeys(losses, 2)}
    roomy = {"object_store_memory": 1 << 30}
    cluster = ray_cluster.start({"num_cpus": 0} | roomy, stays | roomy)
    with harness.served(path) as source:
        yield from _scaling(source, rounds, seconds)
        for name, fault in FAULTS.items():
            stalls = [_stall(cluster, source, losses.pop(), fault) for _ in range(rounds)]
            yield Row(f"one of a pool's two nodes {name}: longest stall", "", stalls, " s", under=5)


def _sleep(record: bytes, seconds: float = SLEEP_SECONDS) -> bytes:
    time.sleep(seconds)
    return record


def _image(record: bytes) -> np.ndarray:
    return np.full(IMAGE, record[0], np.uint8)


def _full_pool(size: int, **arguments: Any) -> Any:
    pool = shardwire.ray.pool(size, **arguments)
    eventually(lambda: pool.running == size, ray_cluster.PATIENCE)
    return pool


@contextlib.contextmanager
def _warm(source: shardwire.Source, pool: Any) -> Iterator[Iterator[list[Any]]]:
    with source.stream(shardwire.Plan(source, BATCH, epochs=None), pool=pool) as stream:
        next(stream)
        sum(1 for _ in _during(WARM_UP_SECONDS, stream))
        yield stream


def _during(seconds: float, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield next(batches)


def _timed(source: shardwire.Source, pool: Any, seconds: float) -> harness.Timing:
    with _warm(source, pool) as stream:
        return harness.time_batches(_during(seconds, stream))


def _scaling(source: shardwire.Source, rounds: int, seconds: float) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pools = {size: stack.enter_context(_full_pool(size)) for size in SIZES}
        timed = {str(n): partial(_timed, source.map(_sleep), pools[n], seconds) for n in SIZES}
        brief = source.map(partial(_sleep, seconds=0.002))
        timed["brief"] = partial(_timed, brief, pools[16], seconds)
        timed["images"] = partial(_timed, source.map(_image), pools[4], seconds)
        timings = harness.alternate(timed, rounds)
    one = harness.rates(timings["1"])
    yield Row("1 actor, sleeping 5 ms a record", spread(one, " records/s"))
    for size in SIZES[1:]:
        rates = harness.rates(timings[str(size)])
        share = ratios(rates, [size * rate for rate in one])
        yield Row(f"{size} actors", spread(rates, " records/s"), share, " of linear", at_least=0.85)
    yield Row("16 actors, sleeping 2 ms a record", _costs(timings["brief"]))
    yield Row("4 actors that only make 150 KB images", _costs(timings["images"]))


def _costs(timings: list[harness.Timing]) -> str:
    """The other processes are the actors, Ray's own and the server."""
    here = statistics.median(1e6 * each.client_cpu / each.records for each in timings)
    others = statistics.median(1e6 * each.server_cpu / each.records for each in timings)
    rate = spread(harness.rates(timings), " records/s")
    return f"{rate}; CPU µs a record: trainer {here:.0f}, all others {others:.0f}"


def _stall(
    cluster: Any, source: shardwire.Source, resource: str, fault: Callable[[psutil.Process], None]
) -> float:
    node = ray_cluster.add_node(cluster, num_cpus=2, resources={resource: 2})
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    with (
        _full_pool(4, resources={resource: 1}) as pool,
        _warm(source.map(_sleep), pool) as stream,
        ThreadPoolExecutor() as threads,
    ):
        processes = [raylet, *raylet.children(recursive=True)]
        times = [time.monotonic()]
        reader = threads.submit(lambda: [time.monotonic() for _ in _during(6, stream)])
        try:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    fault(process)
            times += reader.result()
        finally:
            ray_cluster.end(processes)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


if __name__ == "__main__":  # in a network of its own
    apart.set_up_loopback()
    for row in _rows(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])):
        print(row, flush=True)
