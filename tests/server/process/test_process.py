"""A server as a process: its port, its descriptors, its event loop and its end."""

import os
import signal
import socket

import pytest

import shardwire
from support.processes import SERVE, SLOW_DISK, has_ended, running
from support.shards import make_records, write_shards
from support.waiting import eventually
from support.wire import Wire

FEW_DESCRIPTORS = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
"""
NO_MAPPINGS = """
from shardwire_server.storage.local import mapping
mapping._most_mappings = lambda: 0
"""


def test_a_slow_read_is_still_loading_holds_up_nobody_and_is_done_once(tmp_path):
    write_shards(tmp_path / "a.bag", [b"a", b"b"])
    with (
        running(SLOW_DISK + SERVE, "slow=a.bag", "quick=a.bag", cwd=tmp_path) as (server, endpoint),
        Wire(endpoint) as wire,
    ):
        request = wire.fetch_request("slow", [(0, 1)])
        assert wire.fetch(request) == []
        assert wire.get("quick", [0]) == [b"a"]
        assert wire.fetch(request) == []
        (tmp_path / "go").touch()
        assert eventually(lambda: wire.fetch(request)) == [b"b"]
        server.terminate()
        assert server.communicate() == ("reading\n", "")
        assert server.returncode == 0


@pytest.mark.parametrize("reads", ["", NO_MAPPINGS], ids=["mapped", "plain"])
def test_300_shards_need_fewer_than_128_descriptors(tmp_path, reads):
    records = make_records(900)
    paths = write_shards(tmp_path / "many@300.bag", records)
    with (
        running(FEW_DESCRIPTORS + reads + SERVE, paths) as (_, endpoint),
        shardwire.connect(endpoint, timeout=30) as source,
    ):
        assert len(source.shard_map) == 300
        assert source.get_batch(range(900)[::-1]) == records[::-1]


def test_a_busy_port_is_named_also_where_a_server_of_ours_has_it(server, train_paths):
    with socket.create_server(("127.0.0.1", 0)) as other:
        for port in (other.getsockname()[1], int(server.endpoint.rpartition(":")[2])):
            with pytest.raises(shardwire.ConfigError, match=f"127.0.0.1:{port} is already in use"):
                shardwire.serve({"train": train_paths}, port=port)


@pytest.mark.parametrize("port", [65536, "0"])
def test_a_value_that_is_no_port_is_named(train_paths, port):
    with pytest.raises(shardwire.ConfigError, match=f"from 0 to 65535, not {port!r}"):
        shardwire.serve({"train": train_paths}, port=port)


def test_a_served_child_ends_when_it_is_closed(train_paths):
    with shardwire.serve({"train": train_paths}) as server:
        assert not has_ended(server.pid)
    assert has_ended(server.pid)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_served_child_ends_with_its_parent(train_paths, number):
    parent = """
        import signal, sys, time, shardwire
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(shardwire.serve({"train": sys.argv[1]}).pid, flush=True)
        time.sleep(600)
    """
    with running(parent, train_paths) as (process, child):
        try:
            assert not has_ended(child)
            process.send_signal(number)
            assert eventually(lambda: has_ended(child))
        finally:
            if not has_ended(child):
                os.kill(int(child), signal.SIGKILL)
