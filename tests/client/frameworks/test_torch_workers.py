"""The loader's threads and processes: their batches, memory, deaths and randomness."""

import functools
import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch

from shardwire import Plan, ShardwireError
from shardwire.torch import DataLoader
from support.programs import start_python
from support.shards import index_of
from support.waiting import eventually, settled

LARGE = 20_000  # float32s, which travel in shared memory
both = pytest.mark.parametrize("mode", [{"num_threads": 2}, {"num_workers": 2}], ids=str)


@pytest.fixture
def numbers(remote):
    return remote[:100].map(index_of)


def in_order(source, batch_size, **options):
    return DataLoader(source, batch_size, shuffle=False, **options)


def flat(batches):
    return [int(value) for batch in batches for value in batch]


def large(n):
    return torch.full((LARGE,), float(n))


def slabs():
    with open("/proc/self/maps") as maps:
        return sum("memfd:shardwire-batch" in line for line in maps)


def varied(n, rng):
    image = torch.from_numpy(rng.random((3, 80, 80), np.float32))
    ids = np.frombuffer(rng.bytes(2 * LARGE), np.uint16)
    return {"image": image, "array": image.numpy(), "ids": ids, "label": n, "name": str(n)}


@pytest.mark.parametrize(
    "mode",
    [
        {"num_threads": 8},
        {"num_workers": 3},
        {"num_workers": 2, "max_bytes": 1},
        {"num_workers": 1, "multiprocessing_context": "forkserver"},
    ],
    ids=str,
)
def test_threads_and_processes_give_the_batches_of_no_workers(numbers, mode):
    expected = list(DataLoader(numbers, 3, augment=varied))
    batches = list(DataLoader(numbers, 3, augment=varied, **mode))
    assert [each.pop("name") for each in batches] == [each.pop("name") for each in expected]
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_tensors_and_arrays_of_every_kind_arrive_as_they_left(numbers):
    def oddities(_=None):
        image = torch.arange(4 * 3 * 64 * 64.0).view(4, 3, 64, 64)
        return {
            "channels_last": image.contiguous(memory_format=torch.channels_last),
            "gaps": image[:, :, ::2],
            "tail": image[2:],
            "expanded": torch.ones(1).expand(LARGE),
            "conjugate": torch.full((LARGE,), 1j).conj(),
            "empty": torch.empty(0, 3),
            "sparse": torch.eye(3).to_sparse(),
            "leaf": torch.ones(2, requires_grad=True),
            "promoted": torch.utils.data.default_collate([large(1), large(2).double()]),
            "fortran": np.asfortranarray(image.numpy()),
            "read_only": np.frombuffer(bytes(8 * LARGE)),
        }

    (batch,) = DataLoader(numbers, 100, num_workers=1, collate_fn=oddities)
    assert batch["channels_last"].is_contiguous(memory_format=torch.channels_last)
    assert batch["leaf"].requires_grad and batch["read_only"].flags.writeable
    expected = oddities()
    np.testing.assert_array_equal(batch.pop("read_only"), expected.pop("read_only"))
    torch.testing.assert_close(batch, expected)


@pytest.mark.parametrize(
    "keep",
    [lambda b: b, lambda b: b[0, 5:], lambda b: b.numpy()[:, ::2], lambda b: memoryview(b.numpy())],
    ids=["batch", "slice", "array", "memoryview"],
)
def test_memory_is_reused_but_never_while_any_part_of_its_batch_is_held(remote, keep):
    source, held, addresses = remote[:400].map(index_of).map(large), {}, set()
    for n, batch in enumerate(in_order(source, 1, num_workers=2, max_bytes=1 << 20)):
        addresses.add(batch.data_ptr())
        if n % 20 == 0:
            held[n] = keep(batch)
    assert all((np.array(each.tolist()) == n).all() for n, each in held.items())
    assert len(addresses) < 100


def test_a_batch_that_a_forked_child_holds_is_not_overwritten(numbers):
    def look(batch):
        go.wait()
        sys.exit(int(batch.numpy().any()))

    context = multiprocessing.get_context("fork")
    go, batches = context.Event(), iter(in_order(numbers.map(large), 1, num_workers=1, max_bytes=1))
    child = context.Process(target=look, args=(next(batches),))
    child.start()
    assert sum(1 for _ in batches) == 99
    go.set()
    child.join()
    assert child.exitcode == 0


def test_a_collate_fn_may_reuse_its_buffer_or_keep_its_batches(numbers):
    buffer, kept = torch.empty(LARGE), []

    def collate(records):
        kept.append(torch.utils.data.default_collate([large(records[0])]))
        return buffer.fill_(records[0]), kept[len(kept) // 2]

    for n, (reused, old) in enumerate(in_order(numbers, 1, num_workers=1, collate_fn=collate)):
        assert (reused == n).all() and (old == (n + 1) // 2).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_held_batches_cost_no_descriptors_and_their_memory_goes_with_them(remote):
    source, process = remote[:700].map(index_of).map(large), psutil.Process()
    before = slabs(), process.num_fds()
    batches = list(in_order(source, 1, num_workers=1))
    assert [int(batch[0, -1]) for batch in batches] == list(range(700))
    assert slabs() - before[0] == 512 and process.num_fds() <= before[1] + 2
    del batches[1:]
    assert slabs() - before[0] == 1


def test_batches_come_through_the_pipe_where_shared_memory_is_refused(numbers):
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    loader = in_order(numbers.map(large), 10, num_workers=1, worker_init_fn=limit)
    assert flat(batch[:, -1] for batch in loader) == list(range(100))


def test_memory_is_shared_also_without_memfd(numbers, monkeypatch):
    monkeypatch.setattr("shardwire.workers.slabs._HAS_MEMFD", False)
    loader = in_order(numbers.map(large), 10, num_workers=1)
    assert flat(batch[:, -1] for batch in loader) == list(range(100))


@both
def test_finished_batches_wait_within_max_bytes(remote, mode):
    made = multiprocessing.Value("i")

    def count(records):
        with made.get_lock():
            made.value += 1
        return bytes(100_000)

    with DataLoader(remote, 1, max_bytes=1_000_000, collate_fn=count, **mode) as loader:
        batches = iter(loader)
        next(batches)
        assert eventually(lambda: made.value >= 4) and settled(lambda: made.value) <= 11


@both
def test_the_next_epoch_is_not_transformed_before_its_pass(numbers, mode):
    offset = multiprocessing.Value("i")
    mode = {"persistent_workers": "num_workers" in mode, **mode}
    with in_order(numbers.map(lambda n: n + offset.value), 4, **mode) as loader:
        for offset.value in 0, 100, 200:
            assert flat(loader) == list(range(offset.value, offset.value + 100))


@both
def test_torch_uses_one_thread_in_a_worker_and_as_many_as_before_outside(numbers, mode):
    before = torch.get_num_threads()
    loader = DataLoader(numbers, 10, collate_fn=lambda _: torch.get_num_threads(), **mode)
    assert set(loader) == {1}
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert [torch.get_num_threads(), *later] == [before] * 2


def test_workers_take_turns_and_know_who_they_are(numbers):
    def who(_):
        info = torch.utils.data.get_worker_info()
        return info.id, info.num_workers, len(info.dataset)

    expected = [(k % 3, 3, 100) for k in range(100)]
    assert list(DataLoader(numbers, 1, num_workers=3, collate_fn=who)) == expected


@both
def test_substitutes_made_by_workers_count_in_the_trainers_stats(remote, mode):
    source = remote[:100].map(lambda record: 1 // (index_of(record) % 10), on_error=lambda *_: -1)
    loader = DataLoader(source, 3, **mode)
    assert flat(loader).count(-1) == source.stats()["substitutes"] == 10
    assert source.stats()["records"] >= 100 and loader.stats()["batches"] == 34


@both
def test_a_wait_for_slow_transforms_is_put_down_to_them(numbers, mode):
    loader = DataLoader(numbers, 10, collate_fn=lambda _: time.sleep(0.05), **mode)
    list(loader)
    waits = loader.stats()["waits"]
    assert waits["transform"] > max(waits["store"], waits["server"], 0.02)


def test_a_killed_worker_is_replaced_and_no_batch_changes(remote, caplog):
    source, seen = remote[:600].map(index_of), []
    options = {"collate_fn": lambda records: (records, os.getpid()), "max_bytes": 2000}
    with in_order(source, 3, num_workers=2, persistent_workers=True, **options) as loader:
        for k, (records, worker) in enumerate(itertools.chain(loader, loader)):
            seen += records
            if k in (0, 51, 120, 199):
                os.kill(worker, signal.SIGKILL)
    assert seen == 2 * list(range(600))
    assert "died (signal 9" in caplog.text


def die_at_42(n):
    if n == 42:
        os.kill(os.getpid(), signal.SIGKILL)
    return n


def test_a_record_that_kills_its_worker_is_named_and_can_be_skipped(numbers):
    loader = in_order(numbers.map(die_at_42), 4, num_workers=2)
    batches = iter(loader)
    assert flat(itertools.islice(batches, 10)) == list(range(40))
    with pytest.raises(ShardwireError, match=r"Record 42 of 'train' kills.*signal 9") as caught:
        next(batches)
    assert caught.value.index == 42
    loader.skip(1)
    assert flat(batches) == list(range(44, 100))


@pytest.mark.parametrize(
    ("init", "error", "message"),
    [
        (lambda _: os._exit(3), ShardwireError, r"dies each time that it starts \(exit code 3"),
        (lambda _: 1 / 0, ZeroDivisionError, "In the worker"),
    ],
)
def test_a_worker_that_cannot_start_is_an_error(numbers, init, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(numbers, num_workers=2, worker_init_fn=init))


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_in_two_parts(_):
    raise TwoPartError("this", "that")


@pytest.mark.parametrize(
    ("collate", "error", "message"),
    [
        (raise_in_two_parts, RuntimeError, "TwoPartError: this and that"),
        (lambda _: threading.Lock(), TypeError, "cannot pickle"),
        (lambda _: TwoPartError(1, 2), TypeError, "second"),
    ],
)
def test_what_does_not_survive_pickling_is_an_error_and_no_hang(numbers, collate, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(numbers, num_workers=1, collate_fn=collate))


def test_workers_leave_ctrl_c_to_the_trainer_and_end_with_it_even_if_stuck(server):
    program = """
        import multiprocessing, os, signal, sys, time, shardwire.torch
        from support.shards import index_of
        source = shardwire.connect(sys.argv[1]).map(index_of)
        source = source.map(lambda n: time.sleep(600) if n >= 40 else n)
        batches = iter(shardwire.torch.DataLoader(source, 2, False, num_workers=2, max_bytes=1))
        next(batches), next(batches)
        workers = {child.pid for child in multiprocessing.active_children()}
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(600)
        except KeyboardInterrupt:
            assert [next(batches)[0] for _ in range(18)] == list(range(4, 40, 2))
        assert workers == {child.pid for child in multiprocessing.active_children()}
        print(*workers, flush=True)
        time.sleep(600)
    """
    with start_python(program, server.endpoint, start_new_session=True) as job:
        workers = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        job.kill()

    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(workers) == 2 and eventually(lambda: all(map(has_ended, workers)))


def global_draws(*_):
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


def test_global_generators_in_workers_depend_on_seed_epoch_and_index_alone(numbers):
    def draws(batch_size, state=None, **options):
        source = numbers.map(lambda n: (n, global_draws()))
        options |= {"augment": lambda r, _: (r[0], r[1] + global_draws()), "collate_fn": list}
        loader = DataLoader(source, batch_size, **options)
        if state:
            loader.load_state_dict(state)
        return dict(itertools.chain.from_iterable(loader))

    whole, plan = draws(8, num_workers=2), Plan(numbers, 8)
    resumed = draws(5, plan.state(4), rank=1, world_size=2, num_workers=3)
    assert len(resumed) == 34 and resumed.items() <= whole.items()
    others = draws(8, plan.state(13), num_workers=1), draws(8, seed=1, num_workers=1)
    values = [value for each in (whole, *others) for six in each.values() for value in six]
    assert len(set(values)) == 1800 and 0.45 < np.mean(values) < 0.55


def test_collate_fn_draws_the_same_for_the_same_batch(numbers):
    loader = functools.partial(DataLoader, numbers, 10, collate_fn=global_draws)
    first, resumed = loader(num_workers=2), loader(num_workers=3)
    resumed.load_state_dict(Plan(numbers, 10).state(3))
    draws = [*first, *first, *loader(num_workers=1, rank=1, world_size=2, seed=1)]
    assert list(resumed) == draws[3:10] and len(set(draws)) == 25


def test_a_generator_seeds_workers_exactly_as_in_torch(numbers):
    def draws(loader):
        options = {"num_workers": 2, "generator": torch.Generator().manual_seed(5)}
        made = loader(numbers.map(global_draws), 7, shuffle=False, collate_fn=list, **options)
        return [*made, *made]

    assert draws(DataLoader) == draws(torch.utils.data.DataLoader)


def test_with_a_worker_init_fn_workers_are_seeded_once_by_epoch_and_rank(numbers):
    def draws(**options):
        source = numbers.map(lambda _: (random.random(), torch.initial_seed()))
        options |= {"num_workers": 1, "worker_init_fn": random.seed, "collate_fn": list}
        loader = DataLoader(source, 100, **options)
        return [*loader, *loader]

    own, batches = random.Random(0), draws()
    assert [value for value, _ in batches[0]] == [own.random() for _ in range(100)]
    assert batches == draws()
    assert len({seed for each in batches + draws(rank=1, world_size=2) for _, seed in each}) == 4


@pytest.mark.parametrize("mode", [{}, {"num_threads": 2}, {"num_workers": 2}], ids=str)
def test_the_trainers_own_generators_are_left_alone(numbers, mode):
    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return global_draws()

    loader = DataLoader(numbers, 10, augment=lambda n, rng: rng.random(), **mode)
    assert after(lambda: list(loader)) == after(lambda: None)


def test_a_program_may_end_while_threads_are_inside_torch(server):
    program = """
        import sys, threading, time, torch, shardwire.torch
        busy = threading.Event()
        def collate(records):
            if busy.is_set():
                return 0
            busy.set()
            end = time.monotonic() + 3
            while time.monotonic() < end:
                torch.ones(100, 100).sum()
            print("made", flush=True)
        source = shardwire.connect(sys.argv[1])
        loader = shardwire.torch.DataLoader(source, num_threads=1, collate_fn=collate, timeout=0.1)
        while not busy.is_set():
            try:
                next(iter(loader))
            except RuntimeError:
                pass
    """
    with start_python(program, server.endpoint) as job:
        assert (job.stdout.read().split(), job.wait()) == (["made"], 0)


def test_a_default_timeout_for_sockets_kills_no_worker(remote, caplog):
    source = remote[:300].map(index_of).map(lambda n: (large(n), bytes(60_000)))
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)
    try:
        values = [int(batch[0][0, 0]) for batch in in_order(source, 1, num_workers=1)]
    finally:
        socket.setdefaulttimeout(before)
    assert values == list(range(300)) and "died" not in caplog.text


@pytest.mark.parametrize("size", [1000, LARGE])
def test_views_outlive_the_sending_of_their_batch_to_another_process(numbers, size):
    source, views = numbers.map(lambda n: torch.full((size,), float(n))), []
    for batch in in_order(source, 1, num_workers=1, max_bytes=1):
        views.append(batch.numpy())
        batch.share_memory_()  # as a queue does, on a thread of its own
    assert all((view == n).all() for n, view in enumerate(views))


def test_tensors_from_workers_are_aligned_and_are_no_views(numbers):
    for batch in DataLoader(numbers.map(lambda n: (large(n), n)), 50, num_workers=1):
        for tensor in batch:
            assert tensor.data_ptr() % 64 == 0 and tensor.detach_().unsqueeze_(0).size(1) == 50


@pytest.mark.parametrize(
    "mode", [{}, {"num_threads": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_loader_goes_with_an_owner_whose_methods_it_calls(numbers, monkeypatch, mode):
    class Run:
        def __init__(self):
            self.loader = in_order(numbers.map(self.decode), 10, **mode)

        def decode(self, number):
            return number

    monkeypatch.setattr("shardwire.torch.workers._IDLE_SECONDS", 0.01)
    run, others = Run(), set(multiprocessing.active_children())
    for pause in 0, 0.005, 0.01, 0.1:
        assert flat(run.loader) == list(range(100))
        time.sleep(pause)
    run = weakref.ref(run)
    eventually(lambda: gc.collect() >= 0 and run() is None)
    eventually(lambda: set(multiprocessing.active_children()) <= others)


class NoFaults(Exception):
    def __len__(self):
        return 0


@both
def test_an_error_that_is_false_is_not_taken_for_a_batch(numbers, mode):
    def fail(number):
        raise NoFaults("all the same")

    with pytest.raises(RuntimeError, match="NoFaults: all the same"):
        list(in_order(numbers.map(fail), 10, **mode))
