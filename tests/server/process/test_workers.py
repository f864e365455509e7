"""Several worker processes on one port."""

import os
import signal

import pytest

import shardwire
from shardwire_server.process import ports
from support.cluster import Node, running
from support.processes import children_of, has_ended
from support.waiting import eventually
from support.wire import Wire


@pytest.fixture(scope="module")
def pair(train_paths):
    with running(Node(f"train={train_paths}", "--workers", 2)) as [node]:
        yield node


def answers(endpoint):
    """Record 7 from each of many new connections, which the kernel spreads over the workers."""
    found = set()
    for _ in range(16):
        with Wire(endpoint) as wire:
            found.update(wire.get("train", [7]))
    return found


def test_a_killed_worker_is_replaced_on_the_same_port(pair, records):
    first, second = children_of(pair.process.pid)
    with shardwire.connect(pair.endpoint, timeout=30) as source:
        os.kill(first, signal.SIGKILL)
        assert list(source) == records
        os.kill(second, signal.SIGKILL)
        eventually(lambda: len(children_of(pair.process.pid) - {first, second}) == 2)
        assert list(source) == records
    assert answers(pair.endpoint) == {records[7]}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_server_is_refused_beside_workers(pair, train_paths, workers):
    with pytest.raises(shardwire.ConfigError, match="already in use"):
        shardwire.serve({"train": train_paths}, port=pair.port, workers=workers)


def test_workers_are_refused_beside_a_plain_server(server, train_paths):
    with pytest.raises(shardwire.ConfigError, match="already in use"):
        shardwire.serve({"train": train_paths}, port=int(server.endpoint.split(":")[1]), workers=2)


@pytest.mark.parametrize("shared", [False, True])
def test_the_port_is_taken_before_any_worker_listens(shared):
    [reserved] = ports.reserve(["127.0.0.1"], 0, shared=True)
    with reserved, pytest.raises(shardwire.ConfigError, match="already in use"):
        ports.reserve(["127.0.0.1"], reserved.getsockname()[1], shared)


def test_a_fault_in_the_data_stops_the_start(tmp_path):
    with pytest.raises(shardwire.ConfigError, match="does not exist"):
        shardwire.serve({"train": tmp_path / "none.bagz"}, workers=2)


def test_workers_end_with_a_killed_parent_and_leave_the_port_free(train_paths, records):
    with running(Node(f"train={train_paths}", "--workers", 2)) as [node]:
        workers = children_of(node.process.pid)
        assert len(workers) == 2
        with shardwire.connect(node.endpoint, timeout=30) as source:
            node.kill()
            eventually(lambda: all(map(has_ended, workers)))
            node.start()
            assert source[7] == records[7]
