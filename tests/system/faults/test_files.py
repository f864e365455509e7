"""Files that change or rot while they are served.

Rotten records lie outside the samples, where the server would notice the write that makes them so.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwire
from shardwire_server.config.paths import shard_names
from support.cluster import Node, endpoints, running
from support.lanes import settled_on_transport
from support.reading import Reading, counted, rotten
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("transport")

SHARD_RECORDS = 1250


@pytest.fixture(scope="module")
def _copies(copy_of_train):
    copies = copy_of_train(), copy_of_train()
    with running(*(Node(f"train={paths}") for paths in copies)) as nodes:
        for node, paths in zip(nodes, copies, strict=True):
            node.files = shard_names(str(paths))
        yield nodes


@pytest.fixture
def both(_copies, transport):
    with shardwire.connect(endpoints(_copies)) as source:
        yield settled_on_transport(source), *_copies


def cut(path, other):
    os.truncate(path, 1000)


def overwrite(path, other):
    shutil.copyfile(other, path)


def replace(path, other):
    os.replace(shutil.copyfile(other, f"{path}.new"), path)


@pytest.mark.parametrize("change", [cut, overwrite, replace])
def test_a_changed_file_gives_the_old_records_or_a_named_error(
    change, server, copy_of_train, other_paths, records
):
    paths = copy_of_train()
    with (
        running(Node(f"train={paths}")) as [node],
        shardwire.connect(node.endpoint) as alone,
        shardwire.connect([node.endpoint, server.endpoint]) as replicated,
        Reading(replicated, records) as reading,
    ):
        reading.until_used(node)
        change(shard_names(str(paths))[1], shard_names(other_paths)[1])
        reading.take(100)
        reading.until_used(node)
        assert counted(replicated, "retries", node) <= 6  # it is not asked for that file again

        if change is replace:
            assert list(alone) == records
            return
        arrived = []
        with pytest.raises(shardwire.DatasetChangedError, match=f"{node.endpoint}.*train-00001"):
            for batch in alone.stream([index] for index in range(5000)):
                arrived += batch
        assert arrived == records[:SHARD_RECORDS]
        assert list(alone[2 * SHARD_RECORDS :]) == records[2 * SHARD_RECORDS :]


def test_a_record_that_does_not_decode_comes_from_another_replica(both, records):
    source, first, second = both
    with rotten(first.files[1], 117), Reading(source, records) as reading:
        reading.until(lambda: counted(source, "retries", first))
        reading.take(100)
    assert counted(source, "retries", second) == 0


def test_a_record_that_decodes_nowhere_is_named_after_the_batches_before_it(both, records):
    source, first, second = both
    arrived = []
    with (
        rotten(first.files[1], 117),
        rotten(second.files[1], 117),
        pytest.raises(shardwire.CorruptDataError, match="Record 117 of train-00001"),
    ):
        for batch in source.stream(range(start, start + 10) for start in range(0, 5000, 10)):
            arrived += batch
    assert arrived == records[: SHARD_RECORDS + 110]
    assert counted(source, "retries", first) and counted(source, "retries", second)


def test_replicas_with_different_bad_records_make_up_for_each_other(both, records):
    source, first, second = both
    with rotten(first.files[2], 100, 500, 502), rotten(second.files[2], 101, 501, 1100):
        assert source.get_batch(range(5000)) == records
        assert list(source) == records


def test_a_bad_record_waits_for_a_good_replica_that_is_restarting(both, records):
    source, first, second = both
    with rotten(first.files[0], 107), ThreadPoolExecutor() as threads:
        second.kill()
        read = threads.submit(source.get_batch, [107])
        try:
            eventually(lambda: read.done() or counted(source, "retries", first))
        finally:
            second.start()
        assert read.result(60) == [records[107]]


def test_a_bad_record_is_named_when_the_good_replica_stays_away(_copies):
    first, second = _copies
    with shardwire.connect(endpoints(_copies), timeout=1) as source, rotten(first.files[0], 107):
        second.kill()
        with pytest.raises(shardwire.CorruptDataError, match=f"{first.endpoint}: Record 107 of"):
            source.get_batch(range(200))
    second.start()
