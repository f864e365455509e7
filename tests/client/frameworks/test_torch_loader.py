"""shardwire.torch.DataLoader on one rank: order, resuming, workers and torch's arguments."""

import functools
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import shardwire
from shardwire import ConfigError, Plan
from shardwire.torch import DataLoader
from shardwire.transport.grpc.link import GrpcLink
from support.parquet_files import numbered, write
from support.ports import held_port
from support.programs import run_python, start_python
from support.shards import index_of, make_records, write_shards
from support.waiting import eventually, settled

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

INLINE = {}
WORKERS = {"num_workers": 2}
THREADS = {"num_threads": 3}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
every_mode = pytest.mark.parametrize(
    "mode",
    [INLINE, THREADS, WORKERS, PERSISTENT],
    ids=["inline", "threads", "workers", "persistent"],
)


@pytest.fixture
def numbers(remote):
    """A hundred served records, each of which reads as its index."""
    return remote[:100].map(index_of)


def planned(source, batch_size, epoch=0, **options):
    plan = Plan(source, batch_size, epochs=epoch + 1, **options).at_epoch(epoch)
    return [batch.tolist() for batch in plan]


def read(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def children():
    return {child.pid for child in multiprocessing.active_children()}


def draw(record, rng):
    return int(rng.integers(2**62))


def test_batches_are_the_planned_records_as_bytes(source, records):
    expected = [[records[index] for index in batch] for batch in Plan(source, 256, seed=3)]
    assert list(DataLoader(source, seed=3)) == expected
    assert list(DataLoader(source, seed=3, num_workers=2)) == expected


@every_mode
def test_each_pass_is_the_next_epoch_with_every_record_once(numbers, mode):
    with DataLoader(numbers, 8, **mode) as loader:
        for epoch in range(3):
            assert (loader.epoch, len(loader)) == (epoch, 13)
            assert read(loader) == planned(numbers, 8, epoch)


def test_more_workers_than_batches_is_fine(numbers):
    with DataLoader(numbers, 64, num_workers=3, persistent_workers=True) as loader:
        assert read(loader) + read(loader) == planned(numbers, 64) + planned(numbers, 64, 1)


@every_mode
def test_state_counts_batches_handed_out_and_not_those_fetched(numbers, mode):
    with DataLoader(numbers, 8, **mode) as loader:
        for count, _ in enumerate(loader, start=1):
            assert loader.state_dict() == Plan(numbers, 8).state(count)


def test_resumes_again_and_again_with_other_workers_and_batch_sizes(numbers):
    seen, state = [], None
    for batch_size, workers, steps in (8, 2, 5), (7, 0, 11), (3, 3, 4), (16, 1, 6), (5, 2, 3):
        with DataLoader(numbers, batch_size, num_workers=workers) as loader:
            if state:
                loader.load_state_dict(state)
            seen += flat(read(itertools.chain(loader, loader), steps))
            state = saved(loader)
    assert state["epoch"] == 2
    assert seen == flat(Plan(numbers, 100, epochs=3))[: state["records_seen"]]


def test_a_resume_in_the_second_epoch_follows_the_second_order(numbers):
    loader = DataLoader(numbers, 8)
    loader.load_state_dict(Plan(numbers, 8, epochs=2).state(13 + 4))
    loader.set_epoch(1)
    assert (len(loader), loader.batches_left) == (13, 9)
    assert read(loader) == planned(numbers, 8, 1)[4:] != planned(numbers, 8, 0)[4:]


def test_a_resume_late_in_the_run_reads_nothing_that_came_before(remote):
    plan = Plan(remote, 10, epochs=None)
    steps = 500 * 10**9 + 400
    loader = DataLoader(remote, 10)
    loader.load_state_dict(plan.state(steps))
    batches = iter(loader)
    assert list(map(index_of, next(batches))) == plan[steps].tolist()
    eventually(lambda: remote.stats()["records"] >= 1000)
    assert settled(lambda: remote.stats()["records"]) == 1000


def test_a_state_from_an_epochs_last_batch_resumes_into_the_next_epoch(numbers):
    first = DataLoader(numbers, 8)
    states = [saved(first) for _ in first]
    assert states[-1] == saved(first)
    second = DataLoader(numbers, 8)
    second.load_state_dict(states[-1])
    assert read(second) == planned(numbers, 8, 1)


def test_a_loop_that_reenters_the_finished_epoch_does_not_repeat_it(numbers):
    loader = DataLoader(numbers, 8)
    loader.load_state_dict(Plan(numbers, 8).state(13))
    seen = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        seen += read(loader)
    assert seen == planned(numbers, 8, 1)


def test_a_resume_with_only_dropped_records_left_goes_on_to_the_next_epoch(numbers):
    loader = DataLoader(numbers, 32, drop_last=True)
    loader.load_state_dict(Plan(numbers, 8).state(11))
    assert loader.epoch == 1
    assert read(loader) == planned(numbers, 32, 1, tail="drop")


def test_an_epoch_without_batches_is_an_empty_pass(numbers):
    for loader in DataLoader(numbers, 101, drop_last=True), DataLoader(numbers[:0], **WORKERS):
        assert (len(loader), list(loader), loader.epoch) == (0, [], 1)


@every_mode
def test_one_loader_follows_breaks_set_epoch_and_load_state_dict(numbers, mode):
    with DataLoader(numbers, 8, **mode) as loader:
        assert read(loader, 3) == planned(numbers, 8)[:3]
        state = saved(loader)
        loader.set_epoch(0)
        assert read(loader) == planned(numbers, 8)[3:]
        loader.set_epoch(5)
        assert read(loader, 12) == planned(numbers, 8, 5)[:12]
        loader.load_state_dict(state)
        assert read(loader) == planned(numbers, 8)[3:]
        loader.set_epoch(0)
        assert read(loader) == planned(numbers, 8)


def test_rewind_starts_an_abandoned_epoch_over(numbers):
    loader = DataLoader(numbers, 8, shuffle=False, rewind=True)
    assert read(loader, 2) == planned(numbers, 8, shuffle=False)[:2]
    assert flat(read(loader)) == list(range(100))


@every_mode
def test_an_unshuffled_loader_starts_again_after_a_peek(numbers, mode):
    with DataLoader(numbers, 8, shuffle=False, **mode) as loader:
        kept = iter(loader)
        assert read(kept, 1) + read(loader, 1) == [list(range(8))] * 2
        assert flat(read(loader)) == flat(read(loader)) == list(range(100))


def test_a_restored_state_holds_for_an_unshuffled_loader_even_after_a_peek(numbers):
    first, second = (DataLoader(numbers, 8, shuffle=False) for _ in range(2))
    read(first, 3)
    read(second, 1)
    second.load_state_dict(saved(first))
    assert read(second, 1) == [list(range(24, 32))]
    assert flat(read(second)) == list(range(24, 100))
    assert flat(read(second)) == list(range(100))


def test_a_mix_and_rewind_false_go_on_after_a_break(numbers):
    mixed = shardwire.mix([numbers[:50], numbers[50:]]).map(int)
    for source, options in (mixed, {}), (numbers, {"rewind": False}):
        loader = DataLoader(source, 8, shuffle=False, **options)
        assert flat(read(loader, 3) + read(loader)) == list(source)


def test_starting_again_after_more_than_a_few_batches_warns_once(numbers):
    loader = DataLoader(numbers, 8, shuffle=False)
    with pytest.warns(UserWarning, match="after a pass of 9 batches.*rewind=False") as caught:
        for count in 2, 9, 10, 1:
            assert flat(read(loader, count)) == list(range(8 * count))
    assert len(caught) == 1


def on_each_rank(source, batch_size, world_size, state=None, **options):
    ranks = []
    for rank in range(world_size):
        with DataLoader(source, batch_size, rank=rank, world_size=world_size, **options) as loader:
            if state:
                loader.load_state_dict(state)
            count = loader.batches_left
            ranks.append(read(loader))
            assert len(ranks[-1]) == count
    return ranks


@pytest.mark.parametrize(
    ("length", "mode"), [(n, INLINE) for n in (3, 4, 12, 13, 14, 16, 26)] + [(25, PERSISTENT)]
)
def test_an_unshuffled_loader_gives_each_record_once_in_even_batches(numbers, length, mode):
    ranks = on_each_rank(numbers[:length], 4, 3, shuffle=False, **mode)
    assert sorted(flat(flat(ranks))) == list(range(length))
    assert len(set(map(len, ranks))) == 1
    assert all(1 <= len(batch) <= 4 for batch in flat(ranks))


def test_an_evaluation_resumes_between_its_two_spread_steps(numbers):
    ranks = [DataLoader(numbers[:13], 4, shuffle=False, rank=r, world_size=3) for r in range(3)]
    seen = flat(flat(read(loader, 1) for loader in ranks))
    seen += flat(flat(on_each_rank(numbers[:13], 4, 3, saved(ranks[0]), shuffle=False)))
    assert sorted(seen) == list(range(13))


@pytest.mark.parametrize(("length", "batch_size"), [(2, 4), (7, 1)])
def test_an_evaluation_that_cannot_be_even_is_refused_but_runs_padded(numbers, length, batch_size):
    source, options = numbers[:length], {"shuffle": False, "rank": 0, "world_size": 3}
    with pytest.raises(ConfigError, match=r"with_info=True.*tail"):
        next(iter(DataLoader(source, batch_size, **options)))
    padded = planned(source, batch_size, **options)
    assert read(DataLoader(source, batch_size, tail="pad", **options)) == padded
    informed = DataLoader(source, batch_size, with_info=True, **options)
    assert read(batch for batch, _, _ in informed) == padded


@every_mode
def test_each_epoch_of_a_mix_goes_on_where_the_last_ended(numbers, mode):
    parts = [numbers[:50], numbers[50:]]
    mixed, whole = shardwire.mix(parts, [3, 1], 20).map(int), list(shardwire.mix(parts, [3, 1], 80))
    with DataLoader(mixed, 8, **mode) as loader:
        assert flat(read(loader) + read(loader, 1)) == whole[:28]
        state = saved(loader)
        loader.set_epoch(3)
        assert flat(read(loader)) == whole[60:]
        loader.load_state_dict(state)
        assert flat(read(loader) + read(loader)) == whole[28:60]
    mode = INLINE if mode is THREADS else mode
    stock = torch.utils.data.DataLoader(mixed, batch_sampler=Plan(mixed, 8, epochs=4), **mode)
    assert flat(read(stock)) == whole


def test_a_mix_goes_on_in_the_shuffled_order_that_its_state_names(numbers):
    mixed = shardwire.mix([numbers[:50], numbers[50:]], length=20)
    old = Plan(20, 8, epochs=3)
    with DataLoader(mixed, 8, **PERSISTENT) as loader:
        loader.load_state_dict(old.state(1))
        seen = read(loader)
        loader.set_epoch(2)
        assert seen + read(loader) == [mixed.get_batch(batch) for batch in (*old[1:3], *old[6:])]


def test_an_iterator_that_is_never_advanced_changes_nothing(numbers):
    loader = DataLoader(numbers, 8)
    early = iter(loader)
    loader.load_state_dict(Plan(numbers, 8).state(5))
    iter(loader)
    assert read(early) == planned(numbers, 8)[5:]


@every_mode
def test_an_overtaken_pass_raises_and_leaves_the_new_one_alone(numbers, mode):
    with DataLoader(numbers, 8, **mode) as loader:
        old, new = iter(loader), iter(loader)
        seen = read(old, 2) + read(new, 2)
        for _ in range(2):
            with pytest.raises(shardwire.ShardwireError, match="This pass is over"):
                next(old)
        assert seen + read(new) == planned(numbers, 8)


def test_a_foreign_state_is_refused_at_once_and_the_position_stays(remote):
    loader = DataLoader(remote[:100], 8)
    before, other = saved(loader), Plan(remote[100:200], 8).state(2)
    for state in other, Plan(remote[:100], 8, seed=1).state(2), {}, None:
        with pytest.raises(ConfigError):
            loader.load_state_dict(state)
    assert saved(loader) == before
    lenient = DataLoader(remote[:100], 8, check_data=False)
    lenient.load_state_dict(other)
    assert lenient.state_dict()["offset"] == 16


def test_a_pickled_loader_goes_on_from_the_same_place(numbers):
    with DataLoader(numbers, 8, **PERSISTENT) as loader:
        batches = iter(loader)
        read(batches, 3)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert read(copy) == read(batches) == planned(numbers, 8)[3:]


def test_the_next_epoch_is_fetched_before_its_pass_begins(remote):
    loader = DataLoader(remote[:200], 8)
    list(loader)
    assert eventually(lambda: remote.stats()["records"] == 400)
    batches = iter(loader)
    next(batches)
    assert settled(lambda: remote.stats()["records"]) == 400


def test_workers_fetch_their_own_batches_ahead_and_no_others(remote):
    def fetched(batch):
        return eventually(lambda: (count := remote.stats()["records"]) >= 2500 and count)

    assert set(DataLoader(remote, 50, num_workers=2, collate_fn=fetched)) == {2500}


def test_max_bytes_bounds_what_is_fetched_ahead(remote):
    batches = iter(DataLoader(remote, 8, max_bytes=50_000))
    next(batches)
    assert settled(lambda: remote.stats()["bytes"]) < 100_000


def test_a_source_closed_between_passes_is_opened_again(numbers):
    loader = DataLoader(numbers, 8)
    for epoch in range(2):
        with numbers:
            assert read(loader) == planned(numbers, 8, epoch)


def test_maps_augment_and_collation_run_in_the_workers(remote):
    loader = DataLoader(
        remote[:40].map(lambda record: [os.getpid()]),
        8,
        augment=lambda record, rng: [*record, os.getpid()],
        collate_fn=lambda batch: {*flat(batch), os.getpid()},
        num_workers=2,
    )
    batches = list(loader)
    assert {len(processes) for processes in batches} == {1}
    assert len(set(flat(batches)) - {os.getpid()}) == 2


def test_augmentation_depends_on_seed_epoch_and_index_alone(numbers):
    def draws(batch_size, state=None, **options):
        loader = DataLoader(numbers, batch_size, augment=draw, with_info=True, **options)
        if state:
            loader.load_state_dict(state)
        return {
            index: value
            for values, indices, _ in loader
            for index, value in zip(indices.tolist(), values.tolist(), strict=True)
        }

    whole, plan = draws(8), Plan(numbers, 8)
    assert draws(7, shuffle=False) == whole
    resumed = draws(5, plan.state(4), rank=1, world_size=2, num_workers=2)
    assert len(resumed) == 34 and resumed.items() <= whole.items()
    others = [*draws(8, plan.state(13)).values(), *draws(8, seed=1).values()]
    assert len({*whole.values(), *others}) == 300


def test_each_record_has_a_generator_of_its_own_that_can_spawn(numbers):
    def draws():
        (kept,) = DataLoader(numbers, 100, augment=lambda record, rng: rng, collate_fn=list)
        return [each.random() for rng in kept for each in (rng, *rng.spawn(2), *rng.spawn(1))]

    values = draws()
    assert values == draws() and len(set(values)) == 400
    assert 0.4 < np.mean(values) < 0.6


@every_mode
def test_iterating_leaves_torchs_global_generator_alone(numbers, mode):
    before = torch.get_rng_state()
    with DataLoader(numbers, 50, **mode) as loader:
        list(loader)
    assert torch.equal(torch.get_rng_state(), before)


def test_records_are_collated_as_torch_does(numbers):
    rows = numbers.map(lambda n: {"x": np.full(3, n, np.float32), "y": n, "name": str(n)})
    batch = next(iter(DataLoader(rows, 2, shuffle=False)))
    assert torch.equal(batch["x"], torch.tensor([[0.0] * 3, [1.0] * 3]))
    assert (batch["y"].tolist(), batch["name"]) == ([0, 1], ["0", "1"])


@every_mode
def test_an_empty_batch_is_an_empty_list(numbers, mode):
    options = {"tail": "exact", "rank": 2, "world_size": 3, "with_info": True, **mode}
    with DataLoader(numbers, 33, collate_fn=max, augment=draw, **options) as loader:
        _, (batch, indices, valid) = loader
    assert (batch, indices.shape, valid.shape) == ([], (0,), (0,))
    assert (indices.dtype, valid.dtype) == (torch.int64, torch.bool)


def test_persistent_workers_start_once_and_stop_on_close(numbers, tmp_path):
    before = children()
    loader = DataLoader(
        numbers,
        8,
        worker_init_fn=lambda worker: (tmp_path / f"{worker}-{os.getpid()}").touch(),
        prefetch_factor=4,
        **PERSISTENT,
    )
    seen = read(loader, 3) + read(loader) + read(loader)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["0", "1"]
    loader.close()
    assert children() == before
    assert seen + read(loader) == flat(planned(numbers, 8, epoch) for epoch in range(3))
    del loader
    assert children() == before


def test_an_abandoned_pass_leaves_no_worker_and_no_fetching(numbers):
    def threads():
        return {each for each in threading.enumerate() if each.name.endswith(("-fetch", "-worker"))}

    processes, fetchers = children(), threads()
    loaders = [DataLoader(numbers, 8, **mode) for mode in (INLINE, THREADS, WORKERS)]
    for loader in loaders:
        read(loader, 12)
    assert children() == processes
    assert eventually(lambda: threads() <= fetchers)


def test_spawned_workers_persist_and_resume(numbers):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    with DataLoader(numbers, 8, **options) as loader:
        loader.load_state_dict(Plan(numbers, 8).state(5))
        assert read(loader) + read(loader) == planned(numbers, 8)[5:] + planned(numbers, 8, 1)


@every_mode
def test_pin_memory_pins_where_there_is_an_accelerator(numbers, mode):
    with warnings.catch_warnings(), DataLoader(numbers, 8, pin_memory=True, **mode) as loader:
        warnings.filterwarnings("ignore", ".*pin_memory")
        batches = [*loader, *loader]
    assert read(batches) == planned(numbers, 8) + planned(numbers, 8, 1)
    assert batches[0].is_pinned() == torch.cuda.is_available()


def test_timeout_ends_the_wait_for_a_worker(numbers, tmp_path):
    def stuck(batch):
        eventually((tmp_path / "go").exists)

    release = threading.Timer(2, (tmp_path / "go").touch)
    release.start()
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(numbers, 100, num_workers=1, timeout=0.05, collate_fn=stuck))
    release.join()


def test_stopped_workers_and_unfinished_passes_hold_up_neither_timeout_nor_exit(server):
    program = """
        import multiprocessing, os, signal, sys, warnings, numpy, shardwire.torch
        warnings.simplefilter("ignore")
        source = shardwire.connect(sys.argv[1]).map(lambda record: numpy.zeros(20_000))

        def begun(**options):
            before = set(multiprocessing.active_children())
            batches = iter(shardwire.torch.DataLoader(source, 1, **options))
            next(batches)
            for worker in set(multiprocessing.active_children()) - before:
                os.kill(worker.pid, signal.SIGSTOP)
            return batches

        try:
            list(begun(num_workers=2, timeout=3))
        except RuntimeError as error:
            print(error, multiprocessing.active_children())
        unfinished = begun(), begun(num_workers=1), begun(num_workers=1, persistent_workers=True)
    """
    output = run_python(program, server.endpoint)
    assert output == "DataLoader timed out after 3 seconds []\n"


def test_batches_of_many_tensors_hold_few_descriptors(numbers):
    def ragged(n):
        return {"small": np.full(n + 1, n, np.int16), "large": np.full(10_000 + n, n / 2)}

    def collate(records):
        batch = shardwire.torch.assembly.collate(records)
        return batch | {"odd": torch.arange(6).bfloat16().view(2, 3).T, "one": torch.tensor(True)}

    before = psutil.Process().num_fds()
    loader = DataLoader(numbers.map(ragged), 100, shuffle=False, collate_fn=collate, num_workers=1)
    (batch,) = loader
    for name in "small", "large":
        for n, tensor in enumerate(batch[name]):
            np.testing.assert_array_equal(tensor.numpy(), ragged(n)[name], strict=True)
    assert (batch["odd"].tolist(), batch["one"].item()) == ([[0, 3], [1, 4], [2, 5]], True)
    assert psutil.Process().num_fds() <= before + 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [1]}, "takes no sampler"),
        ({"batch_sampler": [[1]]}, "takes no batch_sampler"),
        ({"in_order": False}, "in_order"),
        ({"drop_last": True, "tail": "fill"}, "drop_last"),
        ({"batch_size": None}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor"),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"persistent_workers": True}, "persistent_workers"),
        ({"num_workers": 1, "multiprocessing_context": "spoon"}, "multiprocessing_context"),
        ({"num_threads": -1}, "num_threads"),
        ({"num_threads": 2, "num_workers": 2}, "num_workers and num_threads each say"),
        ({"num_threads": 2, "worker_init_fn": print}, "worker_init_fn is for worker processes"),
        ({"pool": 8}, "shardwire.ray.pool"),
        ({"num_workers": 1, "timeout": -1}, "timeout"),
        ({"num_workers": 1, "generator": 5}, "generator"),
        ({"timeout": 5}, "shardwire.connect"),
        ({"augment": 3}, "augment"),
        ({"max_bytes": 0}, "max_bytes"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"world_size": 0}, "world_size"),
    ],
)
def test_arguments_that_cannot_apply_are_refused_at_once(remote, options, message):
    with pytest.raises(ConfigError, match=message):
        DataLoader(remote, **options)


def test_a_dataset_that_is_no_source_is_refused(remote):
    with pytest.raises(ConfigError, match=r"source\.select"):
        DataLoader(torch.utils.data.Subset(remote, [1, 2]))


def fail_once(marker, error, record, rng):
    if record == 20 and not marker.exists():
        marker.touch()
        raise error
    return record


@every_mode
def test_an_error_names_its_record_and_skips_nothing(numbers, mode, tmp_path):
    augment = functools.partial(fail_once, tmp_path / "failed", ZeroDivisionError("no luck"))
    with DataLoader(numbers, 8, shuffle=False, augment=augment, **mode) as loader:
        batches = iter(loader)
        seen = read(batches, 2)
        with pytest.raises(ZeroDivisionError, match=r"(?s)no luck.*record 20 in epoch 0"):
            next(batches)
        assert loader.state_dict()["offset"] == 16
        assert flat(seen + read(batches)) == list(range(100))


@every_mode
def test_a_stray_stop_iteration_does_not_end_the_epoch(numbers, mode, tmp_path):
    augment = functools.partial(fail_once, tmp_path / "failed", StopIteration())
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(numbers, 8, augment=augment, **mode))


def test_shardwires_errors_keep_their_class_through_workers(tmp_path):
    path = write_shards(tmp_path / "train@1.bagz", make_records(50))
    with shardwire.serve({"train": path}, port=held_port()) as server:
        source = shardwire.connect(server.endpoint, timeout=0.2)
    with pytest.raises(shardwire.UnavailableError, match=server.endpoint):
        list(DataLoader(source, num_workers=1))


def test_a_run_outlives_a_restart_of_its_server(train_paths):
    port = held_port()
    with shardwire.serve({"train": train_paths}, port=port) as server:
        source = shardwire.connect(server.endpoint, timeout=60)[:400].map(index_of)
        batches = iter(DataLoader(source, 20, num_workers=2, max_bytes=10_000))
        seen = read(batches, 3)
        os.kill(server.pid, signal.SIGKILL)
    with shardwire.serve({"train": train_paths}, port=port):
        assert seen + read(batches) == planned(source, 20)


def test_workers_fork_while_the_parent_is_in_the_middle_of_a_stream(remote, numbers):
    with remote.stream(Plan(remote, 8, epochs=None), max_bytes=100_000) as stream:
        for step, batch in zip(range(3), DataLoader(numbers, 8), strict=False):
            next(stream)
            assert batch.tolist() == planned(numbers, 8)[step]
            assert read(DataLoader(numbers, 8, **WORKERS)) == planned(numbers, 8)


def test_a_killed_job_leaves_nothing_in_the_way_of_the_next(server, remote, tmp_path):
    program = """
        import json, sys, time, shardwire.torch
        from support.shards import index_of
        source = shardwire.connect(sys.argv[1]).map(index_of)
        loader = shardwire.torch.DataLoader(source, 500, num_workers=2, persistent_workers=True)
        for step, batch in enumerate(loader, start=1):
            if step == 3:
                print(json.dumps(loader.state_dict()), flush=True)
                time.sleep(600)
    """
    folders = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    with start_python(program, server.endpoint, env=folders, start_new_session=True) as job:
        try:
            state = json.loads(job.stdout.readline())
            tasks = Path(f"/proc/{job.pid}/task/{job.pid}/children")
            processes = [job.pid, *tasks.read_text().split()] if tasks.exists() else [job.pid]
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert [path for pid in processes for path in Path("/dev/shm").glob(f"*_{pid}_*")] == []
    loader = DataLoader(remote.map(index_of), 500, **WORKERS)
    loader.load_state_dict(state)
    assert read(loader) == planned(remote, 500)[3:]


@pytest.mark.parametrize("mode", [INLINE, WORKERS], ids=["inline", "workers"])
def test_the_block_order_warns_once_and_resumes_with_another_batch_size(remote, mode):
    source, shuffle = remote.map(index_of), shardwire.Blocks("600KB")
    with pytest.warns(UserWarning, match="the 200 records") as caught:
        first = DataLoader(source, 100, shuffle, rank=0, world_size=2, **mode)
        assert read(first, 3) == planned(source, 100, shuffle=shuffle, world_size=2)[:3]
        second = DataLoader(source, 70, shuffle, **mode)
        second.load_state_dict(saved(first))
        assert flat(read(second)) == flat(planned(source, 600, shuffle=shuffle)[1:])
    assert sum("poorly mixed" in str(each.message) for each in caught) == 1


def test_workers_hint_the_blocks_of_a_served_table(tmp_path, monkeypatch):
    arrived, send = [], GrpcLink.hint
    monkeypatch.setattr(GrpcLink, "hint", lambda *arguments: arrived.append(send(*arguments)))
    path = write(tmp_path / "a.parquet", numbered(0, 100), row_group_size=10)
    with shardwire.serve({"train": path}) as server, shardwire.connect(server.endpoint) as source:
        options = {"collate_fn": lambda _: eventually(lambda: arrived)[0], **WORKERS}
        assert list(DataLoader(source, 50, "blocks", **options)) == [True, True]
