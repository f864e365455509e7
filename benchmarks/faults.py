"""How long a stream stalls when a server fails, and how much a slow replica is still asked.

The consumer takes batches as fast as they come, so nothing that was read ahead hides a stall.
"""

import contextlib
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import shardwire
from benchmarks import datasets, harness
from benchmarks.report import Row, spread
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from support.cluster import Node, endpoints, frozen, running
from support.lanes import offer
from support.links import Proxy, cut_off, direct_through, isolated, why_not_isolated

WARM_UP_SECONDS = 1.0
FAULT_SECONDS = 6.0  # long enough for pings to end the calls to a silent server
OUTAGE_SECONDS = 3.0  # long enough for every backoff to reach its longest pause
FAST_LINK = 40e6  # bytes a second, well below what the proxy can carry
LINK_MAX_BYTES = 8 << 20  # messages of 1 MiB, so that a few seconds of such a link hold many

Fault = Callable[[Node], AbstractContextManager[None]]


def run(settings: harness.Settings) -> Iterator[Row]:
    path, rounds = datasets.generate(datasets.MEDIUM, settings).path, settings.rounds
    with _replicas(path) as nodes:
        yield _stall_row("is killed", _stalls(nodes, _killed, rounds, seconds=2), under=1)
        yield _stall_row("gets SIGTERM", _stalls(nodes, _terminated, rounds, seconds=3), under=1)
        yield _stall_row("freezes", _stalls(nodes, frozen, rounds), under=3)
        waits = [_wait_after_restart(nodes[0]) for _ in range(rounds)]
        yield Row("the only server restarts: from its return to a batch", "", waits, " s", under=2)
        shares, rates = zip(*(_slow_share(nodes) for _ in range(rounds)), strict=True)
        figures = spread(rates, "% of the fast link's rate")
        yield Row("one of two replicas is ten times slower: its records", figures, shares, "%")
    if reason := why_not_isolated():
        raise harness.MissingToolError(f"{reason}; it needs iproute2 and nftables")
    command = [*isolated(), sys.executable, "-m", "benchmarks.faults", str(path), str(rounds)]
    stalls = list(map(float, subprocess.check_output(command).split()))
    yield _stall_row("is cut off", stalls, under=3)


def _replicas(path: Path | str) -> AbstractContextManager[list[Node]]:
    return running(Node(f"bench={path}"), Node(f"bench={path}"))


def _stall_row(fault: str, stalls: list[float], under: float) -> Row:
    return Row(f"one of two replicas {fault}: longest stall", "", stalls, " s", under=under)


@contextlib.contextmanager
def _killed(node: Node) -> Iterator[None]:
    node.kill()
    yield
    node.start()


@contextlib.contextmanager
def _terminated(node: Node) -> Iterator[None]:
    node.process.terminate()
    yield
    node.process.wait()
    node.start()


@contextlib.contextmanager
def _arrivals(
    source: shardwire.Source, max_bytes: int = DEFAULT_MAX_BYTES
) -> Iterator[list[float]]:
    """Reads in the background, and lends out the times at which batches have arrived."""
    times: list[float] = []
    reading = True

    def read() -> None:
        plan = shardwire.Plan(source, datasets.MEDIUM.batch_size, epochs=None)
        with source.stream(plan, max_bytes) as batches:
            for _ in itertools.takewhile(lambda _: reading, batches):
                times.append(time.monotonic())

    with source, ThreadPoolExecutor() as threads:
        reader = threads.submit(read)
        try:
            time.sleep(WARM_UP_SECONDS)
            yield times
        finally:
            reading = False
        reader.result()


def _stalls(
    nodes: list[Node], fault: Fault, rounds: int, seconds: float = FAULT_SECONDS
) -> list[float]:
    def stall() -> float:
        with _arrivals(shardwire.connect(endpoints(nodes))) as times:
            first = len(times) - 1
            with fault(nodes[0]):
                time.sleep(seconds)
                seen = [*times[first:], time.monotonic()]
        return max(later - earlier for earlier, later in itertools.pairwise(seen))

    return [stall() for _ in range(rounds)]


def _wait_after_restart(node: Node) -> float:
    with _arrivals(shardwire.connect(node.endpoint)) as times:
        with _killed(node):
            time.sleep(OUTAGE_SECONDS)
            before = len(times)
        back = time.monotonic()
        while len(times) == before and time.monotonic() < back + FAULT_SECONDS:
            time.sleep(0.001)
        return time.monotonic() - back


def _slow_share(nodes: list[Node]) -> tuple[float, float]:
    """In per cent, from the moment at which one of two equal links becomes slow."""
    with Proxy(nodes[0].endpoint, FAST_LINK) as fast, Proxy(nodes[1].endpoint, FAST_LINK) as slow:
        source = shardwire.connect(endpoints([fast, slow]), direct=direct_through(fast, slow))

        def received() -> list[int]:
            counts = source.stats()["endpoints"]
            return [counts.get(link.endpoint, {}).get("bytes", 0) for link in (fast, slow)]

        with _arrivals(source, LINK_MAX_BYTES):
            slow.rate, before = FAST_LINK / 10, received()
            time.sleep(FAULT_SECONDS)
            by_fast, by_slow = (now - then for now, then in zip(received(), before, strict=True))
    total = by_fast + by_slow
    return 100 * by_slow / total, 100 * total / FAULT_SECONDS / FAST_LINK


if __name__ == "__main__":  # in a network of its own
    with _replicas(sys.argv[1]) as replicas:
        print(
            *_stalls(
                replicas,
                lambda node: cut_off(node.port, offer(node.endpoint).port),
                int(sys.argv[2]),
            )
        )
