import itertools
import json
import subprocess
import sys
from pathlib import Path

import grain
import pytest

import shardwire
from shardwire import ConfigError, Plan
from shardwire.grain import dataset, plan_state
from support.shards import index_of
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("workers_without_jax")

TWO_WORKERS = grain.MultiprocessingOptions(num_workers=2)


def indices(batch):
    return [index_of(record) for record in batch]


def planned(plan):
    return [batch.tolist() for batch in plan]


def take(batches, count):
    return list(itertools.islice(batches, count))


def saved(batches):
    return json.loads(json.dumps(batches.get_state()))


def reading(source, plan, state=None, workers=None):
    pipeline = dataset(source, plan).map(indices)
    batches = iter(pipeline.mp_prefetch(workers) if workers else pipeline)
    if state is not None:
        batches.set_state(state)
    return batches


def test_every_pass_gives_the_planned_records(source, records):
    plan = Plan(source, batch_size=300, epochs=2, rank=1, world_size=3)
    batches = dataset(source, plan)
    assert isinstance(batches, grain.IterDataset)
    assert list(batches) == list(batches) == [[records[i] for i in batch] for batch in plan]


def test_state_counts_batches_returned_and_not_those_fetched_ahead(remote):
    plan = Plan(remote, batch_size=10)
    batches = reading(remote, plan)
    batches.start_prefetch()
    eventually(lambda: remote.stats()["records"] > 100)
    assert batches.get_state() == plan.state(0)
    take(batches, 3)
    assert batches.get_state() == plan_state(batches.get_state()) == plan.state(3)


def test_resuming_after_every_batch_changes_nothing(source):
    plan = Plan(source, batch_size=1200, epochs=3)
    seen, state = [], None
    while batch := take(batches := reading(source, plan, state), 1):
        seen += batch
        state = saved(batches)
    assert seen == planned(plan)


def test_an_exhausted_iterator_can_be_set_back(remote):
    plan = Plan(remote, batch_size=1000)
    batches = reading(remote, plan)
    assert list(batches) == planned(plan)
    batches.set_state(plan.state(2))
    assert list(batches) == planned(plan[2:])


def test_state_restores_on_another_world_size_and_server(remote, train_paths):
    seen = []
    for rank in range(2):
        batches = reading(remote, Plan(remote, 100, rank=rank, world_size=2))
        seen += take(batches, 7)
    with (
        shardwire.serve({"moved": train_paths}) as other,
        shardwire.connect(other.endpoint) as moved,
    ):
        for rank in range(3):
            plan = Plan(moved, 64, rank=rank, world_size=3, tail="exact")
            seen += reading(moved, plan, saved(batches))
    assert sorted(itertools.chain(*seen)) == list(range(len(remote)))


@pytest.mark.parametrize("epochs", [None, 10**12])
def test_a_late_state_restores_without_replay(remote, epochs):
    plan = Plan(remote, 100, epochs=epochs)
    assert next(reading(remote, plan, plan.state(10**12))) == plan[10**12].tolist()


@pytest.mark.parametrize("epochs", [None, 3])
@pytest.mark.parametrize("stop", [4, 5, 8])
def test_a_sliced_plan_keeps_its_end_after_a_restore(remote, epochs, stop):
    plan = Plan(remote, 1100, epochs=epochs)
    for start in 2, stop, stop + 6:
        assert list(reading(remote, plan[:stop], plan.state(start))) == planned(plan[start:stop])


def test_a_failed_batch_is_tried_again_and_not_skipped(remote):
    plan = Plan(remote, 1000)
    broken = {int(plan[1][0])}

    def check(record):
        if index_of(record) in broken:
            raise OSError("not yet")
        return record

    batches = reading(remote.map(check), plan)
    next(batches)
    for _ in range(2):
        with pytest.raises(Exception, match="not yet"):
            next(batches)
    assert batches.get_state() == plan.state(1)
    broken.clear()
    assert list(batches) == planned(plan[1:])


def test_a_foreign_state_is_refused_and_the_position_kept(remote):
    plan = Plan(remote, 100)
    batches = reading(remote, plan)
    next(batches)
    with pytest.raises(ConfigError, match="seed"):
        batches.set_state(Plan(remote, seed=1).state(0))
    assert next(batches) == plan[1].tolist()


def test_a_closed_iterator_reads_no_more(remote):
    batches = reading(remote, Plan(remote))
    next(batches)
    batches.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_wrong_arguments_are_named(remote):
    with pytest.raises(ConfigError, match=r"shardwire\.connect"):
        dataset([b"a"], Plan(1))
    with pytest.raises(ConfigError, match=r"shardwire\.Plan"):
        dataset(remote, [[0, 1]])
    with pytest.raises(ConfigError, match="for 7 records"):
        dataset(remote, Plan(7))
    with pytest.raises(ConfigError, match="step 2"):
        dataset(remote, Plan(remote)[::2])
    with pytest.raises(ConfigError, match="no plan state"):
        plan_state({"next_index": 3})
    with pytest.raises(ConfigError, match="several plans"):
        plan_state({"parents": [Plan(remote, seed=seed).state(0) for seed in (0, 1)]})


@pytest.mark.parametrize("workers", [2, 3, 16])
def test_a_checkpoint_of_workers_is_exact_at_every_batch(remote, workers):
    """Threads slice and checkpoint as `mp_prefetch` does, and start far sooner."""
    plan = Plan(remote, 1100, epochs=2)
    pipeline = dataset(remote, plan).map(indices)
    pipeline = grain.experimental.multithread_prefetch(pipeline, workers, buffer_size=1)
    state = saved(iter(pipeline))
    for k in range(len(plan) + 1):
        assert plan_state(state) == plan.state(k)
        batches = iter(pipeline)
        batches.set_state(state)
        first = take(batches, 1)
        state = saved(batches)
        assert first + list(batches) == planned(plan[k:])


def test_mp_prefetch_keeps_the_order_of_the_plan(source, records):
    plan = Plan(source, 1100)
    batches = dataset(source, plan).mp_prefetch(TWO_WORKERS)
    assert list(batches) == [[records[i] for i in batch] for batch in plan]


def test_mp_prefetch_after_a_map_resumes_again_and_again(remote):
    plan = Plan(remote, 700, epochs=2)
    batches = reading(remote, plan, workers=TWO_WORKERS)
    seen = take(batches, 1)
    state = saved(batches)
    batches.close()
    batches = reading(remote, plan, state, TWO_WORKERS)
    seen += take(batches, 8)
    state = saved(batches)
    take(batches, 3)
    batches.set_state(state)
    assert seen + list(batches) == planned(plan)
    assert plan_state(state) == plan.state(9)


def test_workers_refuse_a_checkpoint_of_another_world_size_and_say_what_to_do(remote):
    batches = reading(remote, Plan(remote, 100), workers=TWO_WORKERS)
    take(batches, 3)
    state = saved(batches)
    batches.close()
    batches = reading(remote, Plan(remote, 100, world_size=2), state, TWO_WORKERS)
    with pytest.raises(ConfigError, match="plan_state"):
        next(batches)
    batches.close()


def test_the_example_reads_each_record_once():
    example = Path(__file__).parents[3] / "examples" / "grain_batches.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=120)
    assert output == "320 records before the checkpoint, 680 after, 1000 distinct\n"


@pytest.mark.filterwarnings("ignore:The window holds")
def test_the_block_order_resumes_from_workers_on_another_batch_size(remote):
    shuffle = shardwire.Blocks("600KB")
    plan = Plan(remote, batch_size=500, shuffle=shuffle)
    batches = reading(remote, plan, workers=TWO_WORKERS)
    assert take(batches, 4) == planned(plan[:4])
    state = plan_state(saved(batches))
    batches.close()
    other = Plan(remote, batch_size=1000, shuffle=shuffle)
    assert list(reading(remote, other, state)) == planned(other[2:])
