"""The schedule, with imaginary workers and an imaginary clock."""

import random

import numpy as np
import pytest

from shardwire import ShardwireError
from shardwire.prefetch.waits import Spent
from shardwire.workers.schedule import Schedule
from shardwire.workers.tasks import Outcome, Result, Ticket


class World:
    """Workers that answer in a random order. A batch is the list of its indices."""

    def __init__(self, seed=0, batches=200, workers=3, max_bytes=10_000, **options):
        self.schedule = Schedule("train", max_bytes, **options)
        self.random, self.now, self.batches, self.fed = random.Random(seed), 0.0, batches, 0
        self.held = {worker: [] for worker in range(workers)}
        self.tasks, self.taken, self.deaths, self.most_bytes = [], [], 0, 0
        self.kills = self.stalls = lambda task: False
        self.size = lambda ticket: 10
        self.frozen = set()
        for worker in self.held:
            self.schedule.join(worker)

    def assign(self):
        for _ in range(min(self.schedule.wanted, self.batches - self.fed)):
            self.schedule.feed(Ticket(self.fed, 0, 4 * self.fed + np.arange(4)))
            self.fed += 1
        if self.fed == self.batches:
            self.schedule.end()
        for worker, task in self.schedule.assign(self.now):
            self.held[worker].append(task)
            self.tasks.append((worker, task))

    def kill(self, worker, cause="killed by SIGSEGV"):
        self.deaths += 1
        self.held[worker] = []
        self.schedule.lose(worker, cause)
        self.schedule.join(worker)

    def work(self):
        self.now += 0.001
        worker = self.random.choice(list(self.held))
        if not self.held[worker] or worker in self.frozen or self.stalls(self.held[worker][0]):
            return
        task, outcomes = self.held[worker].pop(0), []
        if self.kills(task):
            return self.kill(worker)
        for ticket in task.tickets:
            outcomes.append(Outcome(ticket.indices.tolist(), None, self.size(ticket)))
            if sum(outcome.size for outcome in outcomes) >= task.max_bytes:
                break
        spent = Spent(transform=1e-3 * len(outcomes))
        self.schedule.deliver(worker, Result(task.id, outcomes, spent), self.now)
        self.most_bytes = max(self.most_bytes, self.schedule.done_bytes)

    def run(self, each_step=lambda: None, appetite=0.5):
        for _ in range(100_000):
            self.assign()
            self.work()
            each_step()
            try:
                while self.random.random() < appetite and (done := self.schedule.take()):
                    self.taken += done[0].batch
            except StopIteration:
                return self.taken
        raise AssertionError("The schedule is stuck.")


MODES = [{}, {"turns": 3}, {"turns": 3, "ahead": 2}, {"hedge": True}]


@pytest.mark.parametrize("options", MODES, ids=str)
def test_batches_come_in_order_whichever_workers_are_lost(options):
    for seed in range(20):
        world = World(seed, **options)
        world.size = lambda ticket, world=world: world.random.choice([1, 10, 3000])

        def trouble(world=world):
            if world.random.random() < 0.03:
                worker = world.random.randrange(3)
                innocent = any(task.suspect for task in world.held[worker])
                world.kill(worker, None if innocent else "killed by SIGKILL")

        assert world.run(trouble) == list(range(800))


def test_small_batches_are_merged_up_to_20_ms_but_the_first_go_alone():
    world = World(batches=2000)
    world.run()
    counts = [len(task.tickets) for _, task in world.tasks]
    assert counts[:6] == [1] * 6 and max(counts) in (19, 20) and len(counts) < 200


def test_workers_with_turns_get_their_own_batches_in_order():
    world = World(turns=3)
    world.run()
    for worker in range(3):
        own = [t.number for each, task in world.tasks if each == worker for t in task.tickets]
        assert own == list(range(worker, 200, 3))


@pytest.mark.parametrize(("size", "most"), [(100, 10_000), (1000, 10_000), (50_000, 300_000)])
def test_finished_batches_stay_within_max_bytes_or_two_a_worker(size, most):
    world = World(batches=500)
    world.size = lambda ticket: size
    world.run(appetite=0.05)
    assert most / 2 <= world.most_bytes <= most


@pytest.mark.parametrize("options", MODES, ids=str)
def test_a_record_that_kills_its_worker_is_named_after_the_batches_before_it(options):
    for seed in range(10):
        world = World(seed, **options)
        world.kills = lambda task: any(402 in ticket.indices for ticket in task.tickets)
        with pytest.raises(ShardwireError, match=r"Record 402 of 'train'.*SIGSEGV") as caught:
            world.run()
        assert (caught.value.index, caught.value.reason) == (402, "worker")
        assert world.taken == list(range(400)) and world.deaths <= 5


def test_a_batch_that_kills_its_worker_only_when_whole_is_named():
    world = World()
    world.kills = lambda task: not task.trial and any(t.number == 9 for t in task.tickets)
    with pytest.raises(ShardwireError, match=r"records 36, 37, 38, 39 .*collate_fn"):
        world.run()
    assert world.taken == list(range(36))


def test_the_tasks_of_a_frozen_worker_are_hedged():
    world = World(batches=5000, hedge=True)

    def freeze():
        if len(world.taken) > 100:
            world.frozen.add(1)

    assert world.run(freeze) == list(range(20_000))
    assert 1 <= len(world.tasks) - len({task.id for _, task in world.tasks}) <= 2


def test_a_record_that_kills_more_slowly_than_a_hedge_starts_is_named():
    world, dying = World(workers=8, hedge=True), {}

    def is_fatal(task):
        return any(402 in ticket.indices for ticket in task.tickets)

    def die_after_a_second():
        for worker, tasks in world.held.items():
            if tasks and is_fatal(tasks[0]) and world.now > dying.setdefault(worker, world.now) + 1:
                del dying[worker]
                world.kill(worker)

    world.stalls = is_fatal
    with pytest.raises(ShardwireError, match="Record 402"):
        world.run(die_after_a_second)
    assert world.taken == list(range(400)) and world.deaths < 20
