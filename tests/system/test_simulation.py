"""A share of the simulation, and proof that it notices bugs. `make simulate` runs all of it."""

import functools
import random
import subprocess
import sys
from unittest import mock

import pytest

from shardwire.prefetch.window import Window
from shardwire.transport import call
from shardwire.transport.cluster import routing, servers, status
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
    "a retry does not wait for the replica with the right data": (
        "error",
        "restart without the dataset",
        wrapping(servers, "next_step", lambda real, *given: real(*given[:3], False)),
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
