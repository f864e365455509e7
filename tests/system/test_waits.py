"""Each real cause of a wait is the one that `stats()` names, and advice comes only when due."""

import asyncio
import contextlib
import logging
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire.prefetch import waits
from shardwire.transport.stats import HAND_OVER, Spent, divided
from support.cluster import Node, frozen, running
from support.lanes import settled_on_transport
from support.links import Proxy, direct_through
from support.scraping import metric
from support.web_servers import WebServer

on_both = pytest.mark.usefixtures("transport")


def cause_of(read, source):
    """Calls `read`, and returns the largest part of the wait that this adds."""
    before, started = source.stats()["waits"], time.perf_counter()
    read()
    seconds, stats = time.perf_counter() - started, source.stats()
    parts = {name: part - before[name] for name, part in stats["waits"].items()}
    assert sum(stats["waits"].values()) == pytest.approx(stats["wait_seconds"])
    assert 0 < sum(parts.values()) <= seconds
    return max(parts, key=parts.get)


def slowly(record):
    time.sleep(0.01)
    return record


@on_both
def test_a_slow_link_is_the_network(server):
    with Proxy(server.endpoint) as proxy:
        source = shardwire.connect(proxy.endpoint, "train", direct=direct_through(proxy))
        proxy.rate = sum(map(len, settled_on_transport(source).get_batch(range(100))))
        assert cause_of(lambda: list(source.stream([range(100)])), source) == "network"


@on_both
def test_a_server_that_gets_no_cpu_is_the_server(train_paths):
    def read():
        with frozen(node):
            threading.Timer(1.5, node.thaw).start()
            list(source.stream([range(100)]))

    with running(Node(train_paths)) as [node]:
        source = settled_on_transport(shardwire.connect(node.endpoint))
        source[0]
        assert cause_of(read, source) == "server"


@pytest.mark.parametrize("served", [False, True])
def test_a_slow_store_is_the_store(served, tmp_path):
    table = pa.table({"data": [np.random.default_rng(n).bytes(20_000) for n in range(300)]})
    pq.write_table(table, sink := pa.BufferOutputStream(), row_group_size=100)
    with (
        WebServer({"a.parquet": sink.getvalue().to_pybytes()}) as web,
        contextlib.ExitStack() as stack,
    ):
        url, options = f"{web.url}/a.parquet", {"cache_dir": tmp_path, "cache_size": 0}
        if served:
            server = stack.enter_context(shardwire.serve({"a": url}, metrics_port=0, **options))
        source = shardwire.connect(server.endpoint) if served else shardwire.open(url, **options)
        web.before = lambda request: time.sleep(0.7)
        plan = shardwire.Plan(source, 100, shuffle=False)
        assert cause_of(lambda: list(source.stream(plan)), source) == "store"
        if served:
            assert metric(server.metrics_endpoint, "fetch_seconds_total", part="store") > 0.3


def test_a_slow_map_is_a_transform_however_it_is_read(source):
    mapped = source.map(slowly)

    async def read():
        return [batch async for batch in mapped.astream([range(30)])]

    source[0]
    assert cause_of(lambda: list(mapped.stream([range(30)])), mapped) == "transform"
    assert cause_of(lambda: asyncio.run(read()), mapped) == "transform"
    assert cause_of(lambda: mapped.get_batch(range(30)), mapped) == "transform"


def test_a_slow_plan_is_hand_over(remote):
    remote[0]
    plan = (time.sleep(0.3) or [index] for index in range(2))
    assert cause_of(lambda: list(remote.stream(plan)), remote) == "hand_over"


@pytest.fixture
def advice(monkeypatch, caplog):
    monkeypatch.setattr(waits, "_PERIOD_SECONDS", 0.04)
    caplog.set_level(logging.WARNING, "shardwire")
    return lambda: [text for text in caplog.messages if "waiting for batches" in text]


def test_a_trainer_that_keeps_waiting_is_told_once_what_helps(remote, advice):
    mapped = remote.map(slowly)
    for _ in range(2):
        for _ in mapped.stream([[0, 1, 2]] * 12):
            time.sleep(0.002)
    [text] = advice()
    assert "transforms" in text and "num_workers" in text


def test_a_scan_gets_no_advice(remote, advice):
    for _ in remote[:20].map(slowly):
        time.sleep(0.002)
    remote[:20].filter(slowly)
    assert not advice()


@pytest.mark.parametrize(
    "steps",
    [[(0.0001, 0.01)] * 99, [(0.01, 0.0004)] * 99, ([(0.01, 5.0)] + [(0.01, 0.0)] * 9) * 9],
    ids=["no work", "a short wait", "single stalls"],
)
def test_there_is_no_advice_for(remote, advice, steps):
    adviser = waits.Adviser(remote._view)
    for worked, waited in steps:
        adviser.note(worked, waited)
    assert not advice()


seconds = st.integers(0, 10_000).map(lambda count: count / 1000)


@given(seconds, st.lists(st.tuples(seconds, st.builds(Spent, *[seconds] * 5)), max_size=6))
def test_the_parts_add_up_to_the_wait(wait, replies):
    parts = divided(1.0, 1.0 + wait, replies, HAND_OVER)
    assert min(parts) >= 0 and sum(parts) == pytest.approx(wait, abs=1e-9)
