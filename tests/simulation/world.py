"""Runs one seed: a few trainers read through one source while its servers fail."""

import logging
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import numpy as np

import shardwire
from shardwire.transport.cluster.servers import Servers
from simulation import faults, oracle, stand_ins
from simulation.data import LENGTH, NAME, RECORDS, SHARD_RECORDS, SIZES
from simulation.network import HOST, Network
from simulation.scheduler import Scheduler

# After the last fault, every reader and then every thread must end within this time.
_WIND_DOWN_SECONDS = 300
_CONNECT = shardwire.connect  # which imports the client, before its modules are changed


@dataclass
class Result:
    seed: int
    scenario: faults.Scenario
    failure: tuple[str, str] | None = None  # the rule that was broken, and how
    trace: list[str] = field(default_factory=list)
    batches: int = 0
    # For each fault that a call met, the first error that a reader got from a fetch during it.
    outcomes: dict[faults.Fault, str] = field(default_factory=dict)

    def counts(self):
        met = [fault for fault in self.scenario.faults if fault.met]
        return Counter((fault.kind, self.outcomes.get(fault, "unharmed")) for fault in met)

    def report(self):
        rule, text = self.failure
        replay = f'make simulate ARGS="--replay {self.seed}"'
        return f"Seed {self.seed} breaks the rule {rule!r}. {text}\nRepeat it with: {replay}"


@dataclass
class _Ledger:
    """The bytes that a stream has fetched and not yet handed out, counted from outside it."""

    max_bytes: int
    held: int = 0
    due: int = 0


def run(seed, data, draw=faults.draw):
    return _World(seed, data, draw).run()


class _World:
    def __init__(self, seed, data, draw):
        self._rng = rng = random.Random(seed)
        self._scheduler = scheduler = Scheduler(rng)
        self._scenario = draw(rng, scheduler.now)
        self._network = Network(scheduler, rng, self._scenario, data, self._note)
        self._result = Result(seed, self._scenario)
        self._allowed = {}  # each error that the oracle has passed, with its fetch
        self._readers = rng.choice([1, 1, 1, 2, 2, 3])

    def run(self):
        scheduler, real_fetch = self._scheduler, Servers.fetch
        logging.disable()
        with (
            stand_ins.installed(scheduler, self._rng),
            self._network.installed(),
            mock.patch.object(Servers, "fetch", lambda *given: self._watch(real_fetch, *given)),
        ):
            scheduler.start(self._connect, "main")
            scheduler.run(until=self._scenario.calm_from + _WIND_DOWN_SECONDS)
        logging.disable(logging.NOTSET)
        self._result.failure = scheduler.failure
        return self._result

    def _note(self, text):
        if not self._scheduler.stopped:
            self._result.trace.append(f"{self._scheduler.now:.6f} {text}")

    def _connect(self):
        scenario = self._scenario
        addresses = [server.phases[0].address for server in scenario.servers]
        source = _CONNECT(
            HOST if scenario.by_name else addresses,
            NAME,
            timeout=scenario.timeout,
            direct=scenario.direct,
            on_damage=(lambda error: error) if scenario.forgives_damage else None,
        )
        for number in range(self._readers):
            self._scheduler.start(partial(self._train, source), f"trainer {number}")

    def _train(self, source):
        """Reads to the end of a plan. After an error it goes on from the same batch."""
        rng, scheduler = self._rng, self._scheduler
        size, step = rng.choice([1, 4, 16, 50]), rng.choice([0.3, 0.6, 1])
        order = np.random.default_rng(rng.getrandbits(32)).permutation(LENGTH)
        if rng.random() < 0.3:
            order = np.roll(np.arange(LENGTH), rng.randrange(LENGTH))
        count = int((self._scenario.calm_from - scheduler.now) / step) + 10
        plan = [order.take(range(at * size, (at + 1) * size), mode="wrap") for at in range(count)]
        max_bytes = rng.choice([1, 4 << 10, 16 << 10, 64 << 10]) if rng.random() < 0.8 else None
        while plan:
            try:
                self._read(source, plan, max_bytes, step)
            except Exception as error:
                self._check_error(error, plan[0].tolist())
                scheduler.sleep(rng.uniform(0.2, 2))
        self._readers -= 1
        if not self._readers:
            source.close()

    def _read(self, source, plan, max_bytes, step):
        """Takes batches off `plan`: from a stream, or without `max_bytes` call by call."""
        rng, scheduler = self._rng, self._scheduler
        ledger = scheduler.current().owner = max_bytes and _Ledger(max_bytes)
        batches = source.stream(list(plan), max_bytes) if ledger else map(source.get_batch, plan[:])
        try:
            while plan:
                if ledger:  # the next is due, too, before this thread has noted the first
                    ledger.due = sum(SIZES[batch].sum() for batch in plan[:2])
                self._check_batch(next(batches, None), plan[0].tolist())
                if ledger:
                    ledger.held -= SIZES[plan[0]].sum()
                del plan[0]
                if scheduler.now < self._scenario.calm_from + 2:
                    evaluates = rng.random() < step / 40
                    scheduler.sleep(rng.uniform(0, 30 if evaluates else 2 * step))
                elif rng.random() < 0.2:  # leaves the rest, with fetches under way
                    plan.clear()
                    return
            if next(batches, None) is not None:
                scheduler.fail("sequence", "A batch came after the plan's end.")
        finally:
            if ledger:
                batches.close()

    def _check_batch(self, batch, indices):
        self._note(f"{self._scheduler.current().name} takes {indices[:4]}")
        self._result.batches += 1
        if batch is None or len(batch) != len(indices):
            return self._scheduler.fail("sequence", f"Records are missing from {indices}.")
        for index, record in zip(indices, batch, strict=True):
            if isinstance(record, shardwire.CorruptDataError):
                self._check_substitute(index)
            elif record != RECORDS[index]:
                self._scheduler.fail("sequence", f"Record {index} is not the plan's.")

    def _check_substitute(self, index):
        for error, fetched in self._allowed.items():
            if isinstance(error, shardwire.CorruptDataError) and fetched.indices == [index]:
                return self._blame(fetched, "substitute")
        self._scheduler.fail("sequence", f"Record {index} was replaced, but is not damaged.")

    def _check_error(self, error, indices):
        self._note(f"{self._scheduler.current().name} gets {error!r}")
        if not (fetched := self._allowed.get(error)):
            raise error
        # An error of one record comes in place of its batch. Any other may stop an earlier one.
        if isinstance(error, shardwire.CorruptDataError | shardwire.DatasetChangedError) and not (
            fetched.indices[0] in indices and error.index in (None, fetched.indices[0])
        ):
            self._scheduler.fail("error", f"{error!r} is not about the batch {indices}.")
        self._blame(fetched, type(error).__name__)

    def _blame(self, fetched, outcome):
        for server in self._scenario.servers:
            for phase in server.troubles(fetched.start, fetched.end):
                self._result.outcomes.setdefault(phase.fault, outcome)

    def _watch(self, real_fetch, servers, fetch):
        """Holds each fetch to the oracle, and each stream to its budget."""
        scheduler, start = self._scheduler, self._scheduler.now
        indices, error = fetch.shards * SHARD_RECORDS + fetch.indices, None
        try:
            records = real_fetch(servers, fetch)
        except Exception as raised:
            error = raised
        if not fetch.cancelled.is_set():
            fetched = oracle.Fetched(start, scheduler.now, indices.tolist(), error)
            if objection := oracle.objection(self._scenario, fetched):
                what = f"The fetch of {start:.3f} for {len(indices)} records from {indices[0]}"
                scheduler.fail(objection[0], f"{what} gave {error!r}, but {objection[1]}.")
            if error:
                self._allowed[error] = fetched
        if error:
            raise error
        if ledger := scheduler.current().owner:
            ledger.held += SIZES[indices[: len(records.values)]].sum()
            if ledger.held > ledger.max_bytes + ledger.due + 3 * SIZES.max():
                scheduler.fail("budget", f"A stream holds too much: {ledger}.")
        return records
