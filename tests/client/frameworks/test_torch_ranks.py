"""The loader and the iterable dataset on real gloo ranks, each a forked process."""

import datetime
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwire.torch.accelerate
from shardwire import ConfigError, Plan
from shardwire.torch import DataLoader, IterableDataset
from support.shards import index_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTH = 47  # a prime, so that no world size divides it


@pytest.fixture
def numbers(remote):
    return remote[:LENGTH].map(index_of)


def on_ranks(world_size, work):
    """What `work()` returns on each rank of a new process group."""

    def main(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # the parent's thread pool does not survive the fork
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=60),
        )
        Path(folder, str(rank)).write_bytes(pickle.dumps(work()))
        dist.barrier()
        dist.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=main, args=(rank, folder)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(90)
            assert [process.exitcode for process in ranks] == [0] * world_size
        finally:
            for process in ranks:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def planned(source, batch_size, **options):
    return [batch.tolist() for batch in Plan(source, batch_size, **options)]


def test_all_ranks_take_the_same_number_of_steps_under_every_tail(numbers):
    def work():
        steps = {}
        for tail in "pad", "exact", "fill", "drop":
            loader, arrived = DataLoader(numbers, 5, tail=tail), []
            for _ in loader:
                dist.all_reduce(one := torch.ones(1))
                arrived.append(one.item())
            steps[tail] = len(loader), arrived
        return steps

    whole, dropped = (4, [3] * 4), (3, [3] * 3)
    assert on_ranks(3, work) == [{"pad": whole, "exact": whole, "fill": whole, "drop": dropped}] * 3


@pytest.mark.parametrize("tail", ["pad", "exact", "fill"])
def test_an_evaluation_counts_each_record_once(numbers, tail):
    def work():
        counts = torch.zeros(LENGTH, dtype=torch.int64)
        for batch, indices, valid in DataLoader(numbers, 5, tail=tail, with_info=True):
            assert list(batch) == indices.tolist()
            counts += torch.bincount(indices[valid], minlength=LENGTH)
        dist.all_reduce(counts)
        return counts.tolist()

    assert on_ranks(3, work) == [[1] * LENGTH] * 3


def test_a_run_resumed_on_other_world_sizes_sees_exactly_the_planned_records(numbers):
    def run(world_size, batch_size, workers, steps, state):
        def work():
            loader = DataLoader(numbers, batch_size, num_workers=workers, with_info=True)
            loader.load_state_dict(state)
            batches = itertools.islice(itertools.chain(loader, loader), steps)
            return [batch[valid].tolist() for batch, _, valid in batches], loader.state_dict()

        batches, states = zip(*on_ranks(world_size, work), strict=True)
        assert states == (states[0],) * world_size
        steps = zip(*batches, strict=True)
        return [index for step in steps for batch in step for index in batch], states[0]

    seen, state = [], Plan(numbers).state(0)
    for stage in (2, 4, 2, 3), (3, 3, 0, 5), (1, 6, 1, 2), (2, 5, 0, 2):
        indices, state = run(*stage, state)
        seen += indices
    assert (state["epoch"], state["offset"]) == (2, 0)
    assert [seen[:LENGTH], seen[LENGTH:]] == planned(numbers, LENGTH, epochs=2)


def test_a_loader_made_and_restored_before_the_process_group_uses_its_ranks(numbers):
    state = Plan(numbers, 4).state(3)
    loader = DataLoader(numbers, 4)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert (loader.state_dict(), len(loader), loader.epoch) == (state, 12, 0)
    loader = pickle.loads(pickle.dumps(loader))
    assert on_ranks(2, lambda: (len(loader), [batch.tolist() for batch in loader])) == [
        (6, planned(numbers, 4, rank=rank, world_size=2, state=state)) for rank in range(2)
    ]


def test_ranks_come_from_the_group_or_the_arguments_when_given(numbers):
    def work():
        groups = [dist.new_group([0, 2]), dist.new_group([1])]
        own, foreign = groups[dist.get_rank() % 2], groups[1 - dist.get_rank() % 2]
        with pytest.raises(ConfigError, match="not a member"):
            len(DataLoader(numbers, group=foreign))
        loader = pickle.loads(pickle.dumps(DataLoader(numbers, 4, group=own)))
        assert len(next(iter(DataLoader(numbers, world_size=1)))) == LENGTH
        return loader.rank, loader.world_size, [batch.tolist() for batch in loader]

    assert on_ranks(3, work) == [
        (rank, size, planned(numbers, 4, rank=rank, world_size=size))
        for rank, size in ((0, 2), (0, 1), (1, 2))
    ]


def test_an_iterable_dataset_deals_to_ranks_and_then_to_workers(numbers):
    dataset = IterableDataset(numbers)

    def work():
        return list(torch.utils.data.DataLoader(dataset, LENGTH, num_workers=2, collate_fn=list))

    assert on_ranks(2, work) == [
        [list(range(rank + 2 * worker, LENGTH, 4)) for worker in range(2)] for rank in range(2)
    ]


def test_spawned_workers_know_their_parents_rank(numbers):
    dataset = IterableDataset(numbers)

    def work():
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        if dist.get_rank() == 0:  # whose share a worker could guess, so it is spared the spawn
            options = {}
        stock = torch.utils.data.DataLoader(dataset, LENGTH, collate_fn=list, **options)
        return list(stock), list(DataLoader(numbers, 4, collate_fn=list, **options))

    assert on_ranks(2, work) == [
        ([list(range(rank, LENGTH, 2))], planned(numbers, 4, rank=rank, world_size=2))
        for rank in range(2)
    ]


@pytest.mark.parametrize("kind", [DataLoader, IterableDataset])
def test_ranks_that_cannot_be_known_are_not_guessed_in_silence(numbers, kind, monkeypatch):
    for half in {"rank": 1}, {"world_size": 2}:
        with pytest.raises(ConfigError, match="pass both"):
            list(kind(numbers, **half))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ConfigError, match="RANK is not set"):
        list(kind(numbers))
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ConfigError, match="RANK the smaller"):
        list(kind(numbers))


def test_without_a_process_group_the_launchers_variables_give_the_ranks(numbers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    loader = DataLoader(numbers, 4, collate_fn=list)
    assert (len(loader), list(loader)) == (4, planned(numbers, 4, rank=1, world_size=3))
    assert list(IterableDataset(numbers)) == list(range(1, LENGTH, 3))
    assert list(IterableDataset(numbers, world_size=1)) == list(range(LENGTH))
    assert list(DataLoader(numbers, LENGTH, world_size=1, collate_fn=len)) == [LENGTH]


@pytest.mark.parametrize("workers", [0, 2])
def test_accelerate_deals_each_record_of_an_iterable_dataset_once(numbers, workers):
    from accelerate.data_loader import prepare_data_loader

    def work():
        accelerator, dataset = join_accelerate(), IterableDataset(numbers[:40])
        stock = torch.utils.data.DataLoader(dataset, 5, num_workers=workers)
        sharded = prepare_data_loader(stock, dispatch_batches=False)
        return [
            torch.cat(list(each)).tolist() for each in (accelerator.prepare(stock), sharded, stock)
        ]

    for first, second in zip(*on_ranks(2, work), strict=True):
        assert sorted(first + second) == list(range(40))


def join_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    AcceleratorState._reset_state(reset_partial_state=True)  # another test's, from the parent
    return Accelerator(cpu=True)


def scheduled(accelerator, source, horizon, once=False, by_epoch=False, peek=False, **options):
    """How much of its schedule a prepared scheduler covers in two epochs, or the refusal."""
    shardwire.torch.accelerate._length_asked = None  # as in a new process
    shardwire.torch.accelerate.checking.clear()
    loader = DataLoader(source, 4, **options)
    epochs = [iter(loader), loader]
    if peek:
        next(epochs[0])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, horizon(loader))
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, schedule)
    gc.freeze()  # as programs that fork workers do, which hides objects from the collector
    if once:
        scheduler.split_batches = True
    try:
        for batches in epochs:
            for _ in batches:
                list(DataLoader(source[:2], shuffle=False))  # an evaluation, which also calls len
                optimizer.step()
                if not by_epoch:
                    scheduler.step()
            if by_epoch:
                scheduler.step()
    except ConfigError as error:
        assert schedule.last_epoch == 0
        return str(error)
    return schedule.last_epoch / schedule.T_max


def test_a_prepared_scheduler_ends_with_the_run_or_is_refused_before_its_first_step(numbers):
    import accelerate  # noqa: F401 (once, and not in each rank)

    def work():
        run = functools.partial(scheduled, join_accelerate(), numbers)
        unknown = [
            run(lambda loader: 2 * len(loader)),
            run(lambda loader: 2 * len(loader) * 2),
            run(lambda loader: 2 * len(loader) - 2),
            run(lambda loader: 2 * loader.batches_left),
            run(lambda _: 2 * len(DataLoader(numbers, 4))),
            run(lambda loader: 2 * len(loader), peek=True),
        ]
        known = [
            run(lambda loader: 2 * len(loader), once=True),
            run(lambda loader: 2 * len(loader) * 2, check_scheduler=False),
            run(lambda _: 2 * len(Plan(numbers, 4))),
            run(lambda loader: len(loader) and 2 * 2, by_epoch=True),
        ]
        return unknown, known

    for unknown, known in on_ranks(2, work):
        assert known == [1] * 4
        for refusal in unknown:
            assert re.search("each rank.*split_batches = True.*check_scheduler=False", str(refusal))


def test_a_length_read_before_accelerate_is_imported_counts_too(numbers):
    import accelerate  # noqa: F401

    def early_length(loader):
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "accelerate.scheduler")
            return 2 * len(loader)

    for refusal in on_ranks(2, lambda: scheduled(join_accelerate(), numbers, early_length)):
        assert "check_scheduler=False" in refusal


def test_a_prepared_scheduler_is_left_alone_on_one_rank(numbers):
    def work():
        return scheduled(join_accelerate(), numbers, lambda loader: 2 * len(loader))

    assert on_ranks(1, work) == [1]
