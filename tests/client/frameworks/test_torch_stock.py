"""A Source, a Plan and an IterableDataset under torch's own DataLoader."""

import itertools

import pytest
from torch.utils.data import DataLoader, Subset

from shardwire import Blocks, ConfigError, Plan
from shardwire.torch import IterableDataset
from support.shards import index_of
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def test_a_batch_is_one_fetch(remote, records):
    assert flat(DataLoader(remote, batch_size=500)) == records
    assert remote.stats()["fetches"] == 10
    assert flat(DataLoader(Subset(remote, range(100, 300)), batch_size=100)) == records[100:300]
    assert remote.stats()["fetches"] == 12


def test_a_batch_is_one_fetch_in_a_worker_too(remote):
    loader = DataLoader(remote, 500, num_workers=2, collate_fn=lambda _: remote.stats()["fetches"])
    assert list(loader) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_read_after_the_parent_has(source, records, persistent):
    assert source[0] == records[0]
    loader = DataLoader(source, 500, shuffle=True, num_workers=2, persistent_workers=persistent)
    for _ in range(2):
        assert sorted(flat(loader), key=index_of) == records


def test_spawned_workers_read_a_source(remote, records):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(remote, 500, **options)
    assert flat(loader) == flat(loader) == records


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plan_is_a_batch_sampler(remote, records, workers):
    state = Plan(remote, 300).state(4)
    plan = Plan(remote, 200, epochs=2, rank=1, world_size=3, state=state)
    loader = DataLoader(remote, batch_sampler=plan, num_workers=workers)
    assert len(loader) == len(plan)
    assert list(loader) == [[records[index] for index in batch] for batch in plan]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_an_iterable_dataset_yields_each_record_once(source, records, workers):
    loader = DataLoader(IterableDataset(source), batch_size=100, num_workers=workers)
    assert sorted(flat(loader), key=index_of) == records


def test_records_are_dealt_to_ranks_and_then_to_workers(remote):
    dataset = IterableDataset(remote[:20].map(index_of), rank=1, world_size=3)
    loader = DataLoader(dataset, 20, num_workers=2, persistent_workers=True, collate_fn=list)
    assert list(loader) == list(loader) == [[1, 7, 13, 19], [4, 10, 16]]


def test_a_rank_beyond_the_last_record_yields_nothing(remote):
    assert list(IterableDataset(remote[:2], rank=2, world_size=3)) == []


def test_without_sharding_every_worker_yields_everything(remote, records):
    dataset = IterableDataset(remote[:20], enable_sharding=False, rank=1, world_size=3)
    assert list(DataLoader(dataset, 20, num_workers=2)) == [records[:20]] * 2


def test_an_iterable_dataset_fetches_ahead(remote, records):
    reading = iter(IterableDataset(remote))
    assert next(reading) == records[0]
    assert eventually(lambda: remote.stats()["records"] == len(records))


def test_an_iterable_dataset_needs_a_source():
    with pytest.raises(ConfigError, match="Expected a source"):
        IterableDataset([b"record"])


def test_a_shuffled_iterable_dataset_follows_its_epoch_in_persistent_workers(remote):
    shuffle, source = Blocks("600KB"), remote.map(index_of)
    with pytest.warns(UserWarning, match="poorly mixed"):
        dataset = IterableDataset(source, shuffle=shuffle, seed=3, rank=1, world_size=2)
    loader = DataLoader(dataset, 64, num_workers=2, persistent_workers=True, collate_fn=list)
    plan = Plan(source, 64, 3, shuffle, epochs=2, rank=1, world_size=2, tail="exact")
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert list(loader) == [batch.tolist() for batch in plan.at_epoch(epoch).rest_of_epoch()]
