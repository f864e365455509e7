"""Names the peers of gRPC calls, and ends their connections."""

import contextlib
import os
import socket
from collections.abc import Collection
from urllib.parse import unquote


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def grpc_peer(peer: str) -> tuple[str, int]:
    """Returns the address and port in gRPC's name for a peer, such as `ipv6:%5B::1%5D:5678`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port)


def hang_up(peers: Collection[str]) -> list[str]:
    """Shuts down the connections to gRPC peers, such as `ipv4:127.0.0.1:5678`, and lists them.

    That is the one way to make gRPC let go of replies that a live peer does not read.
    """
    wanted = {unquote(peer).partition(":")[2] for peer in peers}
    dropped = []
    for descriptor in map(int, os.listdir("/dev/fd") if wanted else ()):
        with contextlib.suppress(OSError):
            duplicate = os.dup(descriptor)  # so that the number cannot come to mean another socket
            try:
                connection = socket.socket(fileno=duplicate)
            except OSError:
                os.close(duplicate)
                continue
            with connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    host, port = connection.getpeername()[:2]
                    if (peer := address(host.removeprefix("::ffff:"), port)) in wanted:
                        connection.shutdown(socket.SHUT_RDWR)
                        dropped.append(peer)
    return dropped
