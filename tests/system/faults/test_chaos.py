"""Mixes the faults at random, two at a time, while streams must yield exactly their plans.

SHARDWIRE_TEST_CHAOS_ROUNDS makes it longer, and SHARDWIRE_TEST_SEED picks other faults.
"""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import shardwire
from shardwire_server.config.paths import shard_names
from support.cluster import Node, endpoints, frozen, running
from support.lanes import lane_is_on
from support.links import DOWN, UP, Proxy, direct_through
from support.reading import Reading, rotten
from support.waiting import eventually

ROUNDS = int(os.environ.get("SHARDWIRE_TEST_CHAOS_ROUNDS", 6))
SEED = int(os.environ.get("SHARDWIRE_TEST_SEED", 0))


@dataclass
class Victim:
    node: Node
    link: Proxy
    files: list[str]
    other_paths: str
    rng: random.Random

    @contextlib.contextmanager
    def killed(self):
        self.node.kill()
        yield
        self.node.start()

    @contextlib.contextmanager
    def terminated(self):
        assert self.node.terminate() == 0
        yield
        self.node.start()

    def frozen(self):
        return frozen(self.node)

    @contextlib.contextmanager
    def slowed(self):
        self.link.rate = 2e5
        yield
        self.link.rate = None

    @contextlib.contextmanager
    def garbled(self):
        for direction in (UP, DOWN) * 4:
            self.link.flip(direction, self.rng.randrange(50_000), self.rng.randrange(8))
        yield

    @contextlib.contextmanager
    def severed(self):
        self.link.sever()
        yield
        self.link.sever()

    @contextlib.contextmanager
    def other_data(self):
        dataset, *placement = self.node.arguments
        self.node.kill()
        self.node.start(f"train={self.other_paths}", *placement)
        yield
        self.node.kill()
        self.node.start(dataset, *placement)

    @contextlib.contextmanager
    def files_cut(self):
        contents = {path: Path(path).read_bytes() for path in self.rng.sample(self.files, 2)}
        for path, data in contents.items():
            os.truncate(path, self.rng.randrange(len(data)))
        yield
        self.node.kill()
        for path, data in contents.items():
            Path(path).write_bytes(data)
        self.node.start()

    @contextlib.contextmanager
    def records_rotten(self):
        with contextlib.ExitStack() as stack:
            for path in self.files:
                stack.enter_context(rotten(path, *self.rng.sample(range(400, 600), 3)))
            yield
        self.node.kill()  # it may have seen a file between a write and the reset of its time
        self.node.start()


OUTAGES = [Victim.killed, Victim.terminated, Victim.frozen]
NUISANCES = [Victim.slowed, Victim.garbled, Victim.severed]
BAD_DATA = [Victim.other_data, Victim.files_cut, Victim.records_rotten]


def shuffled_for_ever(faults, rng):
    while True:
        yield from rng.sample(faults, len(faults))


@pytest.mark.timeout(60 + 30 * ROUNDS)
def test_streams_yield_exactly_their_plans_through_mixed_faults(
    transport, copy_of_train, other_paths, records
):
    rng, over = random.Random(SEED), threading.Event()
    copies = [copy_of_train() for _ in range(3)]
    nodes = [
        Node(f"train={paths}", "--part", f"{part}/3", "--replicas", 2)
        for part, paths in enumerate(copies)
    ]

    def read(reading):
        while not over.wait(0.005):  # leaves the servers some time to start in
            reading.take(1)

    def every_stream_advances():
        goals = [reading.taken + 30 for reading in readings]
        eventually(
            lambda: (
                any(reader.done() for reader in readers)
                or all(each.taken > goal for each, goal in zip(readings, goals, strict=True))
            ),
            seconds=90,
        )
        for reader in readers:
            assert not reader.done(), reader.result()

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(*nodes))
        links = [stack.enter_context(Proxy(node.endpoint)) for node in nodes]
        victims = [
            Victim(node, link, shard_names(str(paths)), other_paths, rng)
            for node, link, paths in zip(nodes, links, copies, strict=True)
        ]
        threads = stack.enter_context(ThreadPoolExecutor())
        source = stack.enter_context(
            shardwire.connect(endpoints(links), direct=direct_through(*links))
        )
        stack.callback(over.set)
        readings = [stack.enter_context(Reading(source, records, seed)) for seed in range(2)]
        readers = [threads.submit(read, reading) for reading in readings]

        # Never bad data on two servers at once: that is rightly an error.
        firsts = shuffled_for_ever(BAD_DATA + OUTAGES, rng)
        seconds = shuffled_for_ever(NUISANCES + OUTAGES, rng)
        for _ in range(ROUNDS):
            one, another = rng.sample(victims, 2)
            first, second = next(firsts), next(seconds)
            print(first.__name__, "and", second.__name__)
            with first(one):
                every_stream_advances()
                with second(another):
                    time.sleep(rng.uniform(0.1, 0.8))
            every_stream_advances()
        assert source.stats()["retries"] > 0
        assert bool(source.stats()["direct_fetches"]) == lane_is_on()
