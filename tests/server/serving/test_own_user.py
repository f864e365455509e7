"""A server on loopback that has no credentials admits only its own user and root."""

import contextlib
import os
import socket
import struct

import pytest

import shardwire
from shardwire_server.serving import peers
from support.cluster import Node
from support.cluster import running as running_nodes
from support.lanes import offer
from support.processes import SERVE, running
from support.programs import run_python

NOBODY, OTHER = 65534, 65533
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# The other user may not be able to read Python's files, so a first read imports all it needs.
_READER = """
import os, sys, grpc, shardwire
from support.lanes import HELLO, dial, frame, offer, receive
from support.wire import Wire

user, endpoint = int(sys.argv[1]), sys.argv[2]
with shardwire.connect(endpoint, direct=False) as source:
    first = source[0]
lane = offer(endpoint)
dial(lane.port).close()
os.setuid(user)
try:
    print(shardwire.connect(endpoint, direct=False)[0] == first)
except shardwire.AuthError as error:
    print("only its own user and root" in str(error) and "refused")
print(receive(dial(lane.port, frame(HELLO, lane.ticket))) is not None)
with Wire(endpoint) as wire:
    for method in (
        "/shardwire.v1.Shardwire/Stats",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "/grpc.health.v1.Health/Check",
    ):
        try:
            wire.channel.unary_unary(method)(b"", timeout=30)
            print("OK")
        except grpc.RpcError as error:
            print(error.code().name)
"""
ADMITTED = ["True", "True", "OK", "OK", "OK"]
REFUSED = ["refused", "False", "UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]


def read_as(user, endpoint):
    """What comes of a record, of the lane with root's ticket, and of stats, reflection, health."""
    return run_python(_READER, user, endpoint).split()


@contextlib.contextmanager
def being(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


@as_root
def test_another_user_gets_only_health(server):
    assert read_as(NOBODY, server.endpoint) == REFUSED


@as_root
def test_allow_anonymous_admits_another_user(train_paths):
    with running_nodes(Node(train_paths, "--allow-anonymous")) as [server]:
        assert read_as(NOBODY, server.endpoint) == ADMITTED


@as_root
def test_workers_refuse_another_user_too(train_paths):
    with running_nodes(Node(train_paths, "--workers=2")) as [server]:
        assert read_as(NOBODY, server.endpoint) == REFUSED


@as_root
def test_each_connection_from_a_reused_port_is_judged_by_its_own_user(monkeypatch):
    monkeypatch.setattr(peers.os, "geteuid", lambda: OTHER)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        ends = held.getsockname(), [listener.getsockname()]
        for user, admitted in [(0, True), (NOBODY, False), (OTHER, True), (NOBODY, False)]:
            with being(user):
                client = socket.socket()
            with client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.bind(ends[0])
                client.connect(listener.getsockname())
                listener.accept()[0].close()
                assert peers.is_own_user_or_root(*ends) == admitted


def test_neither_a_closed_socket_nor_a_listener_passes_for_a_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = [listener.getsockname()]
        with socket.create_connection(ours[0]) as client:
            peer = client.getsockname()
            assert peers.is_own_user_or_root(peer, ours)
        assert not peers.is_own_user_or_root(peer, ours)
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert not peers.is_own_user_or_root(other.getsockname(), ours)


def test_a_system_that_cannot_name_users_is_served_with_a_warning(train_paths, records):
    sandbox = "from shardwire_server.serving import peers\npeers._NETLINK_SOCK_DIAG = 99\n"
    with running(sandbox + SERVE, train_paths) as (process, endpoint):
        assert shardwire.connect(endpoint)[2] == records[2] and offer(endpoint).port
        assert "every user of this host can read" in process.stderr.readline()
