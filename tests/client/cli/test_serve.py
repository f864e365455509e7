import json
import signal
import socket

import pytest

from support.commands import endpoint_of, fails, serving, started, succeeds
from support.shards import write_bag


@pytest.fixture
def bag(tmp_path):
    return write_bag(tmp_path / "é [x] y.bagz", [b"a", b"b"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_quietly(bag, number):
    with started("serve", f"train={bag}", env={"SHARDWIRE_PORT": "0"}) as server:
        assert succeeds("get", endpoint_of(server), 1) == "b\n"
        server.send_signal(number)
        assert server.communicate() == (b"", b"")
        assert server.returncode == 0


def test_datasets_come_from_arguments_and_a_config_file(bag, tmp_path):
    config = tmp_path / "data.toml"
    config.write_text(f'[datasets.filed]\npaths = "{bag.name}"\n', encoding="utf-8")
    with serving(f"given={bag}", env={"SHARDWIRE_CONFIG": str(config)}) as endpoint:
        listed = json.loads(succeeds("ls", endpoint, "--json"))
    assert {dataset["name"] for dataset in listed["datasets"]} == {"filed", "given"}


def test_options_reach_the_format(tmp_path):
    path = write_bag(tmp_path / "data.bin", [b"a"])
    with serving(f"train={path}", "--option", "format=bagz") as endpoint:
        assert succeeds("get", endpoint, 0) == "a\n"


def test_the_port_variable_that_kubernetes_sets_is_no_error():
    variables = {"SHARDWIRE_PORT": "tcp://127.0.0.1:7470"}
    assert "nothing to serve" in fails(2, "serve", env=variables)


def test_a_busy_port_is_named(bag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert str(port) in fails(2, "serve", f"train={bag}", "--port", port)


def test_a_cut_file_is_named(bag):
    bag.write_bytes(bag.read_bytes()[:-3])
    assert bag.name in fails(1, "serve", f"train={bag}", "--port", 0)


def test_nothing_to_serve_is_a_wrong_call():
    assert "dataset" in fails(2, "serve", "--port", 0)
