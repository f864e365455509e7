"""Puts a test's sources on one transport, and speaks the lane's frames from the docs alone."""

import os
import socket
import struct

import xxhash

from shardwire_protos.v1 import shardwire_pb2 as pb
from support.waiting import eventually
from support.wire import Wire

HELLO, REQUEST, WAIT, REPLY, DECLINED = range(1, 6)


def lane_is_on():
    """See the fixture `transport`."""
    return not os.environ.get("SHARDWIRE_NO_DIRECT")


def settled_on_transport(source):
    """Reads until fetches take the lane, unless that is off."""
    before = source.stats()["direct_fetches"]
    if lane_is_on():
        eventually(lambda: source.get_batch([0]) and source.stats()["direct_fetches"] > before)
    return source


def offer(endpoint):
    with Wire(endpoint) as wire:
        return wire.call("Describe", pb.DescribeRequest(lane_only=True)).lane


def frame(kind, body=b"", size=None):
    fields = struct.pack("<3sBII", b"sw1", kind, len(body) if size is None else size, 0)
    return fields + xxhash.xxh3_64_digest(fields)[:4] + body


def dial(port, *frames):
    connection = socket.create_connection(("127.0.0.1", port), 30)
    connection.sendall(b"".join(frames))
    return connection


def receive(connection):
    """The next frame's kind and body, or None if the connection has ended."""

    def exactly(size):
        data = b""
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
        return data

    try:
        if not (header := exactly(16)):
            return None
        _, kind, size, _ = struct.unpack_from("<3sBII", header)
        return kind, exactly(size)
    except ConnectionResetError:
        return None
