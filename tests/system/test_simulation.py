"""A share of the simulation, and proof that it notices bugs. `make simulate` runs all of it."""

import functools
import random
import subprocess
import sys
from unittest import mock

import pytest

from shardwire.prefetch.window import Window
from shardwire.transport import call
from shardwire.transport.cluster import retry, routing, status
from shardwire_server.catalog import dataset
from simulation import faults, world
from simulation.data import Data
from support.apart import Apart

apart = Apart()
process = apart.fixture()


@functools.cache
def data():
    return Data()


@apart
def test_every_kind_of_fault_leaves_the_plans_sequence_or_the_right_error():
    seen = set()
    for seed in range(50):
        result = world.run(seed, data())
        assert not result.failure, result.report()
        seen |= {word for pair in result.counts() for word in pair}
    assert seen >= {*faults.KINDS, "unharmed", "UnavailableError", "DatasetChangedError"}


# The faults of one replica and of the other: each as its kind, its start and its seconds.
HARD_CASES = {
    "hung, while the other was down at first": ([("hung store", 1, 30)], [("kill", -1, 8)]),
    "hung, while the other had other data": (
        [("hung store", 5, 30)],
        [("restart with other data", 1, 8)],
    ),
    "damaged, while the other was down at first": ([("damaged records", 9, 9)], [("kill", -1, 3)]),
    "damaged, while the other restarts": ([("damaged records", 1, 12)], [("kill", 2, 8)]),
    "without the dataset, while the other restarts": (
        [("restart without the dataset", 1, 12)],
        [("kill", 5, 6)],
    ),
}


@pytest.mark.parametrize("case", HARD_CASES)
@apart
def test_a_replica_that_returns_is_used_in_time_if_the_other_is(case):
    def draw(rng, now):
        pair = faults.calm_cluster(2, 2)
        for server, own in zip(pair, HARD_CASES[case], strict=True):
            for kind, start, seconds in own:
                server.suffer(faults.Fault(kind), now + start, seconds, rng)
        return faults.Scenario(pair, [], "bagz", True, False, timeout=60, forgives_damage=False)

    for seed in range(3):
        result = world.run(seed, data(), draw)
        assert not result.failure, result.failure
        assert not result.outcomes


def wrapping(owner, name, wrapper):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given, **named: wrapper(real, *given, **named))


# Each with the rule that it breaks, and a kind of fault that brings it out.
BUGS = {
    "the window fetches again in the wrong order": (
        "sequence",
        "restart with other data",
        wrapping(Window, "_fetch_again", lambda real, self, at, rest: real(self, at, rest[::-1])),
    ),
    "the window forgets to fetch again": (
        "hang",
        "restart with other data",
        mock.patch.object(Window, "_fetch_again", lambda *given: None),
    ),
    "the window holds too much": (
        "budget",
        "kill",
        wrapping(Window, "__init__", lambda real, self, max_bytes: real(self, 3 * max_bytes)),
    ),
    "routing never probes a replica that is down": (
        "error",
        "kill",
        mock.patch.object(status, "probes_due", lambda *given: ([], 0.5)),
    ),
    "a fetch gives up before its timeout": (
        "error",
        "kill",
        wrapping(retry.RetryTimer, "expired", lambda real, self, *_: real(self) or self.left < 5),
    ),
    "no fetch is hedged": (
        "stall",
        "hung store",
        mock.patch.object(routing.HedgeBudget, "spend", lambda *given: False),
    ),
    "a server ignores fingerprints": (
        "sequence",
        "restart with other data",
        mock.patch.object(dataset, "check_shards", lambda *given: None),
    ),
    "a client ignores checksums": (
        "sequence",
        "flipped bits",
        mock.patch.object(call, "check_seal", lambda *given: None),
    ),
}


def seeds_with(kind):
    scenarios = ((seed, faults.draw(random.Random(seed), 1)) for seed in range(1000))
    return [seed for seed, each in scenarios if sum(f.kind == kind for f in each.faults) > 1]


@pytest.mark.parametrize("bug", BUGS)
@apart
def test_a_planted_bug_is_caught_and_replays_from_its_seed(bug):
    rule, kind, planted = BUGS[bug]
    with planted:
        results = (world.run(seed, data()) for seed in seeds_with(kind))
        caught = next((each for each in results if each.failure and each.failure[0] == rule), None)
        assert caught
        again = world.run(caught.seed, data())
    assert f"--replay {caught.seed}" in caught.report()
    assert (again.failure, again.trace) == (caught.failure, caught.trace)
    assert not world.run(caught.seed, data()).failure


@apart
def test_a_seed_replays_call_for_call_in_another_process():
    trace = world.run(12, data()).trace
    command = [sys.executable, "-m", "simulation", "--replay", "12"]
    printed = subprocess.check_output(command, text=True).splitlines()
    assert len(trace) > 100 and printed[-len(trace) :] == trace
