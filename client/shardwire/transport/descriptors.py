"""Passes a file descriptor to another process of this host, over a two-way pipe."""

import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds


def send_descriptor(connection: Connection, descriptor: int) -> None:
    with _socket_of(connection) as carrier:
        sendfds(carrier, [descriptor])


def receive_descriptor(connection: Connection) -> int:
    with _socket_of(connection) as carrier:
        return recvfds(carrier, 1)[0]


def _socket_of(connection: Connection) -> socket.socket:
    carrier = socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    carrier.setblocking(True)  # a default timeout has just made the connection non-blocking too
    return carrier
