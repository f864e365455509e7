"""`on_damage`: substitutes for damaged records, and for nothing else."""

import asyncio
import pickle

import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, DatasetChangedError, Plan, UnavailableError
from support.cluster import Node, endpoints, running
from support.parquet_files import damage_column, numbered, write
from support.record_files import json_lines, tfrecords

COUNT, DAMAGED = 600, {0, 17, 18, 19, 333, 599}
EXPECTED = [-at - 1 if at in DAMAGED else at for at in range(COUNT)]


def negative(error):
    return -error.index - 1


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / "numbers.jsonl"
    path.write_bytes(b"".join(b"{\n" if at in DAMAGED else b"%d\n" % at for at in range(COUNT)))
    return path


@pytest.fixture(scope="module")
def endpoint(path):
    with shardwire.serve({"numbers": path}) as server:
        yield server.endpoint


@pytest.fixture(params=["opened", "served"])
def forgiving(request, path):
    if request.param == "opened":
        return shardwire.open(path, on_damage=negative)
    return shardwire.connect(request.getfixturevalue("endpoint"), on_damage=negative)


def test_damage_is_an_error_by_default(path):
    with pytest.raises(CorruptDataError, match="Line 18 "):
        shardwire.open(path)[17]


def test_only_damaged_records_are_replaced_and_each_is_logged_and_counted(forgiving, caplog):
    assert list(forgiving) == EXPECTED
    assert forgiving.stats()["substitutes"] == len(DAMAGED)
    logged = [each.message for each in caplog.records if "substitute" in each.message]
    assert len(logged) == len(DAMAGED)
    assert "Line 334 of numbers.jsonl" in logged[4]


def test_every_way_of_reading_substitutes(forgiving):
    async def read():
        async with forgiving.astream([[17, 20]]) as batches:
            return [await forgiving.aget_batch([1, 0]), *[batch async for batch in batches]]

    assert forgiving[333] == -334
    assert pickle.loads(pickle.dumps(forgiving)).get_batch([18, 5, 18]) == [-19, 5, -19]
    assert asyncio.run(read()) == [[1, -1], [-18, 20]]


def test_a_substitute_goes_through_views_like_any_record(forgiving, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(EXPECTED))
    intact = shardwire.open(tmp_path / "a.jsonl")
    mixed = shardwire.mix([forgiving.map(str)[::-1], shardwire.concat([intact, forgiving])])
    plan = Plan(mixed, 100)
    expected = [EXPECTED[mixed.locate(at)[0].record] for batch in plan for at in batch]
    with mixed.stream(plan, max_bytes=2000) as batches:
        records = [record for batch in batches for record in batch]
    assert list(map(int, records)) == expected
    assert {"-18", -18} <= set(records)


def test_what_was_only_fetched_ahead_is_not_counted(forgiving):
    with forgiving.stream([[1, 2], [0, 17]]) as batches:
        assert next(batches) == [1, 2]
    assert forgiving.stats()["substitutes"] == 0


def test_the_function_may_refuse(path):
    def refuse(error):
        raise error

    with pytest.raises(CorruptDataError) as caught:
        list(shardwire.open(path, on_damage=refuse)[1:])
    assert (caught.value.index, caught.value.shard) == (17, "numbers.jsonl")
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(shardwire.open(path, on_damage=lambda error: next(iter(()))))
    with pytest.raises(ConfigError, match="must be a function"):
        shardwire.open(path, on_damage="skip")


def test_a_damaged_row_group_costs_its_own_rows(tmp_path):
    path = write(tmp_path / "rows.parquet", numbered(0, 300), row_group_size=100)
    damage_column(path, 1, 1)
    source = shardwire.open(path, on_damage=lambda error: None)
    assert [row and row["id"] for row in source] == [*range(100), *[None] * 100, *range(200, 300)]
    with pytest.raises(CorruptDataError):
        source.get_table([150])


def test_a_changed_dataset_is_still_an_error(tmp_path):
    path = write(tmp_path / "rows.parquet", numbered(0, 300), row_group_size=100)
    source = shardwire.open(path, on_damage=negative)
    elsewhere = pickle.loads(pickle.dumps(source))
    path.write_bytes(b"x" * path.stat().st_size)
    for each in source, elsewhere:
        with pytest.raises(DatasetChangedError):
            each[150]
        assert each.stats()["substitutes"] == 0


def test_other_replicas_come_first_and_an_outage_is_no_damage(tmp_path):
    records = [b"%04d" % at * 1000 for at in range(500)]
    data = tfrecords(records)
    for name, damaged in ("a", [101, 301]), ("b", [202, 301]):
        copy = bytearray(data)
        for at in damaged:
            copy[data.index(records[at]) + 2001] ^= 1
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.tfrecord").write_bytes(copy)
    nodes = [Node(f"train={tmp_path / name}") for name in "ab"]
    with running(*nodes):
        source = shardwire.connect(endpoints(nodes), timeout=0.5, on_damage=negative)
        assert source.get_batch([101, 202, 301, 5]) == [
            records[101],
            records[202],
            -302,
            records[5],
        ]
        nodes[1].kill()
        with pytest.raises(UnavailableError, match="intact"):
            source[101]
        nodes[0].kill()
        with pytest.raises(UnavailableError):
            source[5]
    assert source.stats()["substitutes"] == 1
