"""Servers that die, freeze, stop, return or are merely slow."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwire
from support.cluster import Node, endpoints, frozen, running
from support.lanes import lane_is_on
from support.reading import Reading, counted
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("transport")

# Goes before a server's command, and makes each of its reads take that many seconds.
_SLOW_STORE = """
import sys, time
from shardwire.cli import main
from shardwire_server.catalog.dataset import Dataset

select = Dataset.select
Dataset.select = lambda *arguments: time.sleep({}) or select(*arguments)
sys.argv = sys.argv[3:]
main()
"""


def slow_node(paths, seconds):
    return Node(f"train={paths}", prefix=(sys.executable, "-c", _SLOW_STORE.format(seconds)))


def test_a_stream_is_unchanged_when_a_replica_is_killed(trio, records):
    with shardwire.connect(endpoints(trio)) as source, Reading(source, records) as reading:
        reading.until_used(*trio)
        trio[0].kill()
        reading.until(lambda: counted(source, "retries", trio[0]))
        reading.take(100)
        assert source.stats()["retries"] <= 3  # one for each fetch that was under way
        trio[0].start()
        reading.until_used(trio[0])


def test_a_frozen_replica_is_hedged_and_then_avoided(trio, records):
    with shardwire.connect(endpoints(trio)) as source, Reading(source, records) as reading:
        reading.until_used(*trio)
        with frozen(trio[1]):
            reading.until_more("hedges", trio[1])
            reading.take(100)
            assert counted(source, "hedges", trio[1]) <= 6
            reading.until(lambda: counted(source, "retries", trio[1]))
        reading.until_used(trio[1])


def test_a_stream_goes_on_when_the_only_server_restarts(pair, records):
    with (
        ThreadPoolExecutor() as threads,
        shardwire.connect(pair[0].endpoint) as source,
        Reading(source, records) as reading,
    ):
        reading.take()
        pair[0].kill()
        taking = threads.submit(reading.take, 100)
        eventually(lambda: source.stats()["retries"])
        pair[0].start()
        taking.result(60)


def test_a_server_that_stays_away_is_named_and_the_source_works_later(pair, records):
    node = pair[0]
    with shardwire.connect(node.endpoint, timeout=2) as source, Reading(source, records) as reading:
        reading.take()
        node.kill()
        with pytest.raises(shardwire.UnavailableError, match=f"'train' for 2 s.*{node.endpoint}"):
            reading.take(100)
        node.start()
        assert list(source) == records


def test_a_server_that_stays_frozen_is_named_and_the_source_works_later(pair, records):
    with shardwire.connect(pair[1].endpoint, timeout=1) as source:
        with frozen(pair[1]), pytest.raises(shardwire.UnavailableError, match=pair[1].endpoint):
            source[0]
        assert source[0] == records[0]


def test_shards_whose_holders_are_up_are_read_while_others_are_named(trio, records):
    # A server that has just returned may be in gRPC's backoff for longer than the timeout below.
    with shardwire.connect(endpoints(trio)) as patient, Reading(patient, records) as reading:
        reading.until_used(*trio)
    with shardwire.connect(endpoints(trio), timeout=0.3) as source:
        trio[0].kill()
        trio[1].kill()
        errors = {}
        for name, index in zip(source.shard_map.names, range(0, 5000, 1250), strict=True):
            try:
                assert source[index] == records[index]
            except shardwire.UnavailableError as error:
                errors[name] = str(error)
    assert len(errors) in (1, 2)
    for name, text in errors.items():
        assert all(part in text for part in (name, trio[0].endpoint, trio[1].endpoint))


def test_closing_a_stream_ends_its_retries(pair, records):
    def fetchers():
        return {thread for thread in threading.enumerate() if thread.name == "shardwire-fetch"}

    earlier = fetchers()
    with shardwire.connect(pair[0].endpoint) as source:
        pair[0].kill()
        with Reading(source, records):
            eventually(lambda: source.stats()["retries"])
            assert fetchers() - earlier
        eventually(lambda: not fetchers() - earlier)


def test_sigterm_is_no_error_to_a_stream(trio, records):
    with shardwire.connect(endpoints(trio)) as source, Reading(source, records) as reading:
        reading.until_used(*trio)
        trio[2].process.terminate()
        reading.until(lambda: trio[2].process.poll() is not None)
        reading.take(100)
    assert trio[2].process.returncode == 0


def test_a_server_that_returns_with_other_data_is_an_error(train_paths, other_paths, records):
    with (
        running(Node(f"train={train_paths}")) as [node],
        shardwire.connect(node.endpoint) as source,
        Reading(source, records) as reading,
    ):
        reading.take()
        node.kill()
        node.start(f"train={other_paths}")
        with pytest.raises(shardwire.DatasetChangedError, match=f"{node.endpoint}.*train-0000"):
            reading.take(100)
        node.kill()
        node.start(f"renamed={train_paths}")
        with pytest.raises(shardwire.DatasetChangedError, match=f"{node.endpoint}.*'train'"):
            source[0]
        node.kill()
        node.start(f"train={train_paths}")
        assert list(source) == records


def test_a_replica_that_returns_with_other_data_is_passed_over(
    pair, train_paths, other_paths, records, caplog
):
    good = pair[1]
    with (
        running(Node(f"train={train_paths}")) as [node],
        shardwire.connect(endpoints([node, good])) as source,
        ThreadPoolExecutor() as threads,
    ):
        with Reading(source, records) as reading:
            node.kill()
            node.launch(f"train={other_paths}")
            reading.until(lambda: "other data" in caplog.text)
            node.await_ready()
            reading.take(100)
        assert node.endpoint in caplog.text

        good.kill()  # a read now waits for it, or for the other to be mended
        refused = counted(source, "retries", node)
        read = threads.submit(source.get_batch, [7])
        eventually(lambda: counted(source, "retries", node) > refused)
        node.kill()
        node.start(f"train={train_paths}")
        assert read.result(30) == [records[7]]


def test_servers_that_swap_their_parts_are_followed(train_paths, records):
    halves = [(f"train={train_paths}", "--part", f"{part}/2") for part in range(2)]
    with (
        running(*(Node(*half) for half in halves)) as nodes,
        shardwire.connect(endpoints(nodes), timeout=20) as source,
    ):
        for node, half in zip(nodes, reversed(halves), strict=True):
            node.kill()
            node.launch(*half)
        for node in nodes:
            node.await_ready()
        assert list(source) == records


def test_a_slow_store_is_not_taken_for_a_dead_server(train_paths, records):
    with (
        running(slow_node(train_paths, 3.5)) as [slow],
        shardwire.connect(slow.endpoint, timeout=0.5, connect_timeout=5) as source,
    ):
        assert [source[7], source[8]] == records[7:9]
        assert (source.stats()["retries"], source.stats()["direct_fetches"]) == (0, lane_is_on())


def test_a_replica_whose_store_hangs_is_hedged(pair, train_paths, records):
    with (
        running(slow_node(train_paths, 1000)) as [stuck],
        shardwire.connect(endpoints([stuck, pair[1]])) as source,
        Reading(source, records) as reading,
    ):
        reading.until(lambda: counted(source, "hedges", stuck))
        reading.take(200)
        assert counted(source, "hedges", stuck) <= 6
        assert source.stats()["retries"] == 0
