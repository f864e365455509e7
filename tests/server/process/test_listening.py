"""Addresses and ports, also beyond loopback. These tests have a network of their own."""

import contextlib
import pickle
import select
import socket
from pathlib import Path

import pytest
import trustme

import shardwire
from shardwire import AuthError, ConfigError
from shardwire_server.process import ports
from support.apart import BEYOND, Apart
from support.commands import fails, succeeds
from support.lanes import settled_on_transport
from support.ports import held_port
from support.processes import SERVE, running
from support.scraping import metric

apart = Apart({"no_proxy": "*"}, only_loopback=True)
process = apart.fixture()

TOKEN = "right-s3cret"


@contextlib.contextmanager
def sysctl(name, value):
    """Sets one of this network's settings for a while."""
    file = Path("/proc/sys/net", name)
    before = file.read_text()
    file.write_text(value)
    try:
        yield
    finally:
        file.write_text(before)


def resolving(addresses):
    """A `getaddrinfo` to which data.example has these addresses, as they are at each call."""
    real = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        hosts = addresses if host == "data.example" else [host]
        return [found for each in hosts for found in real(each, *arguments, **options)]

    return getaddrinfo


def assert_all_answer(ip, endpoint, metrics, records):
    """That is gRPC, the lane and the metrics."""
    port, metrics_port = (each.rpartition(":")[2] for each in (endpoint, metrics))
    with shardwire.connect(f"{ip}:{port}") as source:
        assert settled_on_transport(source)[7] == records[7]
    assert metric(f"{ip}:{metrics_port}", "datasets") == 1


@apart
def test_a_server_beyond_loopback_does_not_start_without_credentials(train_paths):
    issued = trustme.CA().issue_cert(BEYOND)
    tls = {"tls_cert": issued.cert_chain_pems[0].bytes(), "tls_key": issued.private_key_pem.bytes()}
    for host, more in [("0.0.0.0", {}), ("::", {"workers": 2}), (BEYOND, tls)]:
        with pytest.raises(ConfigError, match="allow_anonymous=True") as caught:
            shardwire.serve({"train": train_paths}, host=host, **more)
        assert caught.value.reason == "open_listener"
    assert "--allow-anonymous" in fails(2, "serve", train_paths, "--host", BEYOND)
    with pytest.raises(ConfigError, match="True or False"):
        shardwire.serve({"train": train_paths}, host=BEYOND, allow_anonymous="no")


@apart
def test_certificates_suffice_beyond_loopback_and_tls_carries_a_token(train_paths, records):
    ca = trustme.CA()
    issued = ca.issue_cert(BEYOND)
    pems = ca.cert_pem.bytes(), issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()
    tls = dict(zip(("tls_client_ca", "tls_cert", "tls_key"), pems, strict=True))
    with shardwire.serve({"train": train_paths}, host=BEYOND, **tls) as server:
        source = shardwire.connect(server.endpoint, token=TOKEN, tls=shardwire.Tls(*pems))
        assert source[7] == records[7]


@apart
def test_a_token_leaves_loopback_in_clear_text_only_on_purpose(train_paths, records):
    with (
        shardwire.serve({"a": train_paths}, host="0.0.0.0", token=TOKEN) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        far, env = server.endpoint.replace("0.0.0.0", BEYOND), {"SHARDWIRE_TOKEN": TOKEN}
        assert shardwire.connect(server.endpoint, token=TOKEN)[7] == records[7]
        with pytest.raises(AuthError, match=f"{far} in clear text"):
            shardwire.connect(far, token=TOKEN)
        allowed = settled_on_transport(shardwire.connect(far, token=TOKEN, tls=False))
        assert pickle.loads(pickle.dumps(allowed))[7] == records[7]

        patch.setenv("SHARDWIRE_TLS", "0")
        pickled = pickle.dumps(shardwire.connect(far, token=TOKEN))
        assert pickle.loads(pickled)[7] == records[7]
        patch.delenv("SHARDWIRE_TLS")
        with pytest.raises(AuthError, match="in clear text"):
            pickle.loads(pickled)[7]

        for command in (["ls", far], ["get", far, 0], ["top", far], ["bench", far]):
            assert "--no-tls" in fails(1, *command, env=env)
        succeeds("get", far, 0, "--no-tls", env=env | {"SHARDWIRE_TLS_SERVER_NAME": "a"})
        succeeds("get", far, 0, env=env | {"SHARDWIRE_TLS": "0"})
        assert succeeds("health", far, env=env) == "serving\n"


@apart
def test_a_name_that_moves_off_loopback_does_not_take_the_token_along(train_paths):
    addresses = ["127.0.0.1"]
    with (
        socket.create_server((BEYOND, 7470)) as other,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(socket, "getaddrinfo", resolving(addresses))
        with shardwire.serve({"a": train_paths}, port=7470, token=TOKEN):
            careful, allowed = (
                shardwire.connect("data.example", token=TOKEN, tls=tls, timeout=1)
                for tls in (None, False)
            )
        addresses[:] = [BEYOND]
        for source, dialled in [(careful, []), (allowed, [other])]:
            with pytest.raises(shardwire.UnavailableError):
                source[7]
            assert select.select([other], [], [], 0)[0] == dialled


@apart
def test_either_wildcard_means_ipv4_and_ipv6_for_every_port(train_paths, records):
    for host, workers in [("0.0.0.0", 1), ("::", 2)]:
        arguments = {"host": host, "workers": workers, "metrics_port": 0, "allow_anonymous": True}
        with sysctl("ipv6/bindv6only", "1"), shardwire.serve({"a": train_paths}, **arguments) as s:
            for ip in (BEYOND, "[::1]"):
                assert_all_answer(ip, s.endpoint, s.metrics_endpoint, records)


@apart
def test_a_name_means_all_its_addresses_for_every_port(train_paths, records):
    code = (
        "import socket\nfrom server.process import test_listening\n"
        "socket.getaddrinfo = test_listening.resolving(['::1', '127.0.0.1', '127.0.0.2'])\n"
        "SETTINGS = {'host': 'data.example', 'metrics_port': 9470}"
    )
    with running(code + SERVE, train_paths) as (_, endpoint):
        for ip in ("127.0.0.1", "127.0.0.2", "[::1]"):
            assert_all_answer(ip, endpoint, ":9470", records)


@apart
def test_a_host_without_ipv6_is_served_over_ipv4(train_paths, records):
    with sysctl("ipv6/conf/lo/disable_ipv6", "1"), pytest.MonkeyPatch.context() as patch:
        arguments = {"host": "0.0.0.0", "metrics_port": 0, "allow_anonymous": True}
        with shardwire.serve({"a": train_paths}, **arguments) as server:
            assert_all_answer(BEYOND, server.endpoint, server.metrics_endpoint, records)
        patch.setattr(socket, "getaddrinfo", resolving(["::1", "127.0.0.1"]))
        assert ports.resolve("data.example") == ("127.0.0.1",)


@apart
def test_a_held_port_is_given_to_nobody_who_asks_for_any():
    with sysctl("ipv4/ip_local_port_range", "20000 20003"), contextlib.ExitStack() as stack:
        held = [held_port(stack)]
        for shared in (False, True):
            [reserved] = ports.reserve(["127.0.0.1"], 0, shared)
            held.append(stack.enter_context(reserved).getsockname()[1])
        last = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
        assert sorted([*held, last[1]]) == [20000, 20001, 20002, 20003]
        with pytest.raises(OSError, match="already in use"):
            socket.create_server(("127.0.0.1", 0))
        with pytest.raises(OSError, match="Cannot assign"):
            socket.create_connection(last)


@apart
def test_a_server_holds_its_ports_while_it_opens_its_datasets(train_paths):
    probe = """
import socket
from shardwire_server.process import main
from shardwire_server.config.access import Guard

def open_dataset(*arguments, real=main.open_dataset):
    try:
        socket.create_server(("127.0.0.1", 0))
    except OSError:
        return real(*arguments)
    raise SystemExit("a port was free")

main.open_dataset = open_dataset
SETTINGS = {"metrics_port": 21000, "health_port": 21001, "guard": Guard(allow_anonymous=True)}
"""
    with (
        sysctl("ipv4/ip_local_port_range", "21000 21003"),
        running(probe + SERVE, train_paths) as (_, endpoint),
    ):
        assert endpoint in ("127.0.0.1:21002", "127.0.0.1:21003")


@apart
def test_the_error_for_a_busy_port_says_which_setting_has_it(train_paths):
    with socket.create_server(("127.0.0.1", 7470)):
        for name in ("port", "direct_port", "metrics_port"):
            with pytest.raises(ConfigError, match="7470 is already in use") as caught:
                shardwire.serve({"a": train_paths}, **{name: 7470})
            assert caught.value.reason == f"{name}_in_use"
