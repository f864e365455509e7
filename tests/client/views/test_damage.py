"""`on_damage`: substitutes for damaged records, and for nothing else."""

import asyncio
import os
import pickle
from collections import Counter

import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, DatasetChangedError, Plan, UnavailableError
from support.cluster import Node, endpoints, running
from support.parquet_files import damage_column, numbered, write
from support.record_files import json_lines, tfrecords
from support.web_servers import WebServer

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


def test_finding_a_damaged_record_takes_few_fetches(forgiving):
    assert forgiving.get_batch(range(20, 599)) == EXPECTED[20:599]
    assert forgiving.stats()["fetches"] <= 20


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


@pytest.mark.parametrize("count", [0, 2, 9])
@pytest.mark.parametrize("cut", [False, True])
def test_a_substitute_of_any_length_fits_a_pack(path, count, cut):
    source = shardwire.open(path, on_damage=lambda error: None)
    documents = source.map(lambda at: {"input_ids": [999] * count if at is None else [at] * 4})
    packs = documents.packed(16, cut=cut, lengths=[4] * COUNT)
    assert {len(array) for pack in packs for array in pack.values()} == {16}
    tokens = Counter(t for pack in packs for t in pack["input_ids"][pack["label_mask"]].tolist())
    intact = dict.fromkeys(set(range(COUNT)) - DAMAGED, 4)
    assert tokens == Counter({**intact, 999: min(count, 4) * len(DAMAGED)})


def test_substitutes_reach_buckets_and_filters(path):
    source = shardwire.open(path, on_damage=lambda error: None)
    documents = source.map(lambda at: {"input_ids": [-1] if at is None else [at] * 4})
    buckets = documents.bucketed(max_tokens=40, lengths=[4] * COUNT)
    firsts = sorted(record["input_ids"][0] for bucket in buckets for record in bucket)
    intact = sorted(set(range(COUNT)) - DAMAGED)
    assert firsts == [-1] * len(DAMAGED) + intact
    assert list(source.filter(lambda record: record is not None)) == intact


def four_tokens(at):
    if at in DAMAGED or at < 0:
        raise ValueError(at)
    return {"input_ids": [at] * 4}


@pytest.mark.parametrize("count", [0, 2, 50])
def test_a_maps_substitute_fits_a_pack_and_excuses_no_other_record(path, count):
    source = shardwire.open(path, on_damage=negative).map(lambda at: 0 if at == 7 else at)
    mapped = source.map(four_tokens, on_error=lambda *_: {"input_ids": [999] * count})
    documents = shardwire.concat([mapped[300:], mapped[:300]])[::-1].map(dict)
    packs = documents.packed(16, lengths=[4] * COUNT)
    tokens = Counter(t for pack in packs for t in pack["input_ids"][pack["label_mask"]].tolist())
    intact = dict.fromkeys(set(range(COUNT)) - DAMAGED - {7}, 4)
    assert tokens == Counter({**intact, 999: min(count, 4) * (len(DAMAGED) + 1)})
    with pytest.raises(ConfigError, match=r"Record 1 .* gives it 3"):
        mapped[7:9].packed(16, lengths=[4, 3])[0]


@pytest.mark.parametrize("cause", ["on_damage", "on_error"])
def test_a_long_substitute_keeps_a_bucket_within_its_budget(path, tmp_path, cause):
    long = {"input_ids": [999] * 50, "labels": [-100] * 50, "id": "blank"}
    if cause == "on_damage":
        source = shardwire.open(path, on_damage=lambda error: None)
        documents = source.map(lambda at: long if at is None else four_tokens(at))
    else:
        (tmp_path / "a.jsonl").write_bytes(json_lines(EXPECTED))
        documents = shardwire.open(tmp_path / "a.jsonl").map(four_tokens, lambda *_: long)
    buckets = documents.bucketed(max_tokens=40, lengths=[4] * COUNT)
    substitutes = [record for bucket in buckets for record in bucket if "id" in record]
    cut = {"input_ids": [999] * 4, "labels": [-100] * 4, "id": "blank"}
    assert substitutes == [cut] * len(DAMAGED)
    assert len(long["input_ids"]) == 50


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


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer() as server:
        yield server


def test_a_store_that_is_down_is_no_damage(web, tmp_path):
    table = write(tmp_path / "rows.parquet", numbered(0, 90_000), row_group_size=1000)
    web.files["rows.parquet"] = table.read_bytes()
    address = f"{web.url}/rows.parquet"
    source = shardwire.open(address, cache_size=0, timeout=0, on_damage=negative)
    web.before = lambda request: (503, {}, b"")
    with pytest.raises(UnavailableError):
        source[45_000]


def test_other_replicas_come_first_and_an_outage_is_no_damage(web, tmp_path):
    records = [b"%04d" % at * 1000 for at in range(500)]
    data, nodes = tfrecords(records), []
    for name, damaged in ("a", [101, 301]), ("b", [202, 301]):
        copy = bytearray(data)
        for at in damaged:
            copy[data.index(records[at]) + 2001] ^= 1
        # In a store, since copies on a disk are hashed whole, and would not pass for replicas.
        web.files[f"{name}/train.tfrecord"] = bytes(copy)
        address = f"train={web.url}/{name}/train.tfrecord"
        nodes.append(Node(address, "--cache-dir", tmp_path / name))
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
