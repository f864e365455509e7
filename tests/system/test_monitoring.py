import json
import os
import signal
import socket
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire.cli.top import quantile, rates
from shardwire_core.text import one_line
from shardwire_protos.v1 import shardwire_pb2 as pb
from support.cluster import Node, endpoints, running
from support.commands import endpoint_of, fails, started, succeeds
from support.processes import children_of
from support.scraping import metric, metrics_text
from support.waiting import eventually
from support.wire import Wire

FORGED = "x \n2026-01-01T00:00:00.000Z error forged \r\x1b[2J\x9b\u2028\u202e"


def test_metrics_are_summed_over_workers_and_outlive_them(train_paths, records):
    with shardwire.serve({"train": train_paths}, workers=2, metrics_port=0) as server:

        def sent():
            return metric(server.metrics_endpoint, "records_total", dataset="train")

        assert sent() == 0
        for _ in range(20):  # each connection goes to either worker
            with Wire(server.endpoint) as wire:
                wire.get("train", [1, 2, 3])
        eventually(lambda: sent() == 60)
        assert metric(server.metrics_endpoint, "bytes_total") == 20 * sum(map(len, records[1:4]))
        assert metric(server.metrics_endpoint, "request_seconds_count", method="Get") == 20
        for worker in children_of(server.pid):
            os.kill(worker, signal.SIGKILL)
        assert list(shardwire.connect(server.endpoint, connect_timeout=60)) == records
        eventually(lambda: sent() == 5060)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    table = tmp_path_factory.mktemp("watched") / "a.parquet"
    pq.write_table(pa.table({"n": range(100)}), table)
    with shardwire.serve({"a": table}, metrics_port=0) as server:
        yield server


def test_a_request_makes_no_label(watched):
    with Wire(watched.endpoint) as wire:
        wire.refusal("Get", pb.GetRequest(dataset="made-up", indices=[0]))
        wire.refusal("Get", pb.GetRequest(indices=[10**9]))
    assert "made-up" not in metrics_text(watched.metrics_endpoint)
    for kind in ("ConfigError", "IndexError"):
        assert metric(watched.metrics_endpoint, "errors_total", kind=kind) == 1


def test_pages_that_are_read_again_are_cache_hits(watched):
    source = shardwire.connect(watched.endpoint)
    assert [source[at] for at in range(3)] == [{"n": 0}, {"n": 1}, {"n": 2}]
    for name, count in (("cache_misses_total", 1), ("cache_hits_total", 2)):
        assert metric(watched.metrics_endpoint, name, cache="pages") == count


def test_a_metrics_port_that_is_taken_is_named(train_paths):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        sentence = fails(2, "serve", train_paths, "--port=0", "--metrics-port", port)
    assert f"{port} is already in use" in sentence


def test_top_shows_the_rates_of_each_server_and_who_is_down(server, remote, dead):
    stop = threading.Event()

    def keep_reading():
        while not stop.is_set():
            remote.get_batch(range(100))

    reader = threading.Thread(target=keep_reading)
    reader.start()
    try:
        both = f"{server.endpoint},{dead}"
        lines = succeeds("top", both, "--json", "--count=2", "--interval=0.3").splitlines()
        table = succeeds("top", both, "--interval=0.1")
    finally:
        stop.set()
        reader.join()
    shown = {each["endpoint"]: each for each in json.loads(lines[1])["servers"]}
    down, up = shown[dead], shown[server.endpoint]
    assert down == {"endpoint": dead, "down": "connection refused"}
    assert up["records_per_second"] == pytest.approx(100 * up["calls_per_second"], rel=0.5)
    assert 0 < up["median_seconds"] <= up["p99_seconds"] and up["cache_hit_share"] is None
    assert "RECORDS/S" in table and f"{dead} is down" in table and "\x1b" not in table
    assert "connection refused" in fails(1, "top", dead)


def test_rates_start_over_when_a_server_has_restarted():
    before = pb.StatsResponse(uptime_seconds=100, records=5000, cache_hits=9)
    after = pb.StatsResponse(uptime_seconds=2, records=50, cache_hits=3, cache_misses=1)
    assert (rates(before, after).records_per_second, rates(before, after).cache_hit_share) == (
        25,
        0.75,
    )


def test_quantiles_are_interpolated_within_their_bucket():
    buckets = [(1.0, 0), (2.0, 10), (float("inf"), 11)]
    assert [quantile(buckets, share) for share in (5 / 11, 0.99)] == [1.5, 2.0]
    assert quantile([(1.0, 0)], 0.5) is None


def test_a_wait_is_put_down_to_the_endpoint_that_caused_it(train_paths):
    with running(*(Node(train_paths, f"--part={part}/2") for part in range(2))) as nodes:
        source, plan = shardwire.connect(endpoints(nodes)), [range(0, 5000, 50)]
        nodes[1].freeze()
        threading.Timer(1, nodes[1].thaw).start()
        with source.stream(plan) as batches:
            next(batches)
        stats = source.stats()
    quick, slow = (stats["endpoints"][node.endpoint]["wait_seconds"] for node in nodes)
    assert (quick, slow) == (0, pytest.approx(stats["wait_seconds"])) and slow > 0.5


@pytest.mark.parametrize("format", ["plain", "json"])
def test_names_from_users_cannot_forge_a_line_or_steer_the_terminal(tmp_path, train_paths, format):
    (tmp_path / "data.toml").write_text(f"[datasets.a]\npaths = {json.dumps(FORGED)}")
    flags = "--config", tmp_path / "data.toml", "--keep-going", "--log-format", format
    with started("serve", train_paths, "--port=0", "--log-level=debug", *flags) as server:
        with Wire(endpoint_of(server)) as wire:
            wire.refusal("Get", pb.GetRequest(dataset=FORGED))
        server.terminate()
        log = server.stderr.read().decode()
    lines = log.splitlines()
    assert log.isascii() and all(line.isprintable() for line in lines)
    events = [json.loads(line) if format == "json" else line.split() for line in lines]
    levels = [event["level"] if format == "json" else event[1] for event in events]
    assert levels == ["error", "info", "debug", "info"] and log.count("forged") == 2


def test_a_server_is_silent_by_default(train_paths):
    with started("serve", "--port=0", env={"SHARDWIRE_DATASETS": f"'a={train_paths}'"}) as server:
        source = shardwire.connect(endpoint_of(server), "a")
        assert len(list(source)) == 5000
        server.terminate()
        assert server.communicate() == (b"", b"")


@given(st.text())
def test_any_text_stays_on_one_line(text):
    assert len(f"<{one_line(text)}>".splitlines()) == 1 and "\x1b" not in one_line(text)
