import dataclasses
import itertools

import grain
import pytest
from array_record.python.array_record_data_source import FileInstruction
from array_record.python.array_record_module import ArrayRecordWriter

import shardwire
from support.ports import held_port
from support.shards import index_of, write_shards

pytestmark = pytest.mark.usefixtures("workers_without_jax")

FEW = 200  # records: Grain reads them one by one


@dataclasses.dataclass
class Instruction(FileInstruction):
    """Grain defines only the protocol."""

    filename: str
    skip: int
    take: int
    examples_in_shard: int


def loader(source, workers):
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=1, seed=0)
    batch = grain.transforms.Batch(10, batch_fn=list)
    return grain.DataLoader(
        data_source=source, sampler=sampler, operations=[batch], worker_count=workers
    )


def shuffled(source):
    return grain.MapDataset.source(source).shuffle(seed=0)[:FEW]


def test_a_source_reads_like_a_list(source, records):
    assert list(shuffled(source)) == list(shuffled(records))


def test_mp_prefetch_gives_each_record_once(source, records):
    options = grain.MultiprocessingOptions(num_workers=2)
    assert list(shuffled(source).to_iter_dataset().mp_prefetch(options)) == list(shuffled(records))


def test_a_loader_with_workers_restores_against_another_server(source, train_paths, records):
    batches = iter(loader(source, workers=2))
    before = list(itertools.islice(batches, 3))
    state = batches.get_state()
    expected = list(itertools.islice(batches, 5))
    del batches
    served = shardwire.serve({source.name: train_paths})
    with served as other, shardwire.connect(other.endpoint) as moved:
        batches = iter(loader(moved, workers=2))
        batches.set_state(state)
        assert list(itertools.islice(batches, 5)) == expected
        del batches
    seen = list(itertools.chain(*before, *expected))
    assert len(set(seen)) == 80
    assert seen == [records[index_of(record)] for record in seen]


def elastic(source, count, hosts):
    numbers = grain.MapDataset.source(source)[:count].map(index_of)
    return [
        grain.experimental.ElasticIterator(numbers, 12, grain.sharding.ShardOptions(host, hosts))
        for host in range(hosts)
    ]


def test_an_elastic_iterator_resumes_on_more_hosts(source):
    before = elastic(source, 48, hosts=2)
    seen = [next(host) for host in before]
    for host in elastic(source, 48, hosts=3):
        host.set_state(before[0].get_state())
        seen += host
    assert sorted(itertools.chain(*seen)) == list(range(48))


def test_a_plan_is_even_where_an_elastic_iterator_is_not(remote):
    assert [len(list(host)) for host in elastic(remote, 47, hosts=3)] == [4, 4, 3]
    assert [len(shardwire.Plan(47, 4, rank=rank, world_size=3)) for rank in range(3)] == [4, 4, 4]


def test_get_batch_reads_batches_in_grains_order(remote, records):
    order = grain.MapDataset.range(len(remote)).shuffle(0).batch(256)
    assert order.map(remote.get_batch)[3] == [records[index] for index in order[3]]


def test_batch_fn_list_keeps_the_trailing_zeros_that_the_default_strips(tmp_path):
    records = [b"a\0\0", b"bc\0"]
    source = grain.MapDataset.source(shardwire.open(write_shards(tmp_path / "a.bagz", records)))
    assert source.batch(2, batch_fn=list)[0] == records
    assert source.batch(2)[0].tolist() == [b"a", b"bc"]


def test_a_lost_server_is_an_error_from_a_worker_and_len_needs_none(train_paths):
    with shardwire.serve({"train": train_paths}, port=held_port()) as server:
        source = shardwire.connect(server.endpoint, timeout=1)
    assert len(grain.MapDataset.source(source)) == 5000
    batches = shuffled(source).to_iter_dataset(grain.ReadOptions(0, 0))
    with pytest.raises(shardwire.UnavailableError):
        next(iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))))


def test_file_instructions_choose_the_records_that_grain_chooses(tmp_path, records):
    for name, part in ("a", records[:20]), ("b", records[20:40]):
        write_shards(tmp_path / f"{name}.bagz", part)
        writer = ArrayRecordWriter(str(tmp_path / f"{name}.array_record"), "group_size:1")
        for record in part:
            writer.write(record)
        writer.close()

    def instructions(suffix):
        parts = ("b", 5, 10), ("a", 0, 3), ("b", 18, 2)
        return [Instruction(f"{tmp_path}/{name}.{suffix}", *span, 20) for name, *span in parts]

    theirs = grain.sources.ArrayRecordDataSource(instructions("array_record"))
    ours = shardwire.open(instructions("bagz"))
    assert list(grain.MapDataset.source(ours)) == list(grain.MapDataset.source(theirs))
    assert len(ours) == 15
