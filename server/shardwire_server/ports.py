"""A server's own hand on sockets: ports before gRPC binds them, the lane's, and connections."""

import contextlib
import errno
import os
import socket
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from shardwire_protos.errors import ConfigError


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def reserve(host: str, port: int, shared: bool = False) -> socket.socket:
    """Binds the address without listening, since gRPC does not say why it cannot.

    If `shared`, only this server's workers can bind it while the socket stays open.
    """
    if shared and not port:  # a port that the system picked would be lost at the shutdown below
        with reserve(host, 0) as free:
            return reserve(host, free.getsockname()[1], shared)
    try:
        family, target = _resolve(host, port)
        with contextlib.ExitStack() as on_failure:
            reserved = on_failure.enter_context(socket.socket(family))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(target)
            if shared:  # only after the bind, which must fail beside another server's workers
                reserved.listen()  # or Linux lets the next SO_REUSEADDR bind through unchecked
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
                reserved.shutdown(socket.SHUT_RD)  # connections are for the workers
            on_failure.pop_all()
            return reserved
    except UnicodeError:
        reason = "that is not a host name"
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            busy = f"{address(host, port)} is already in use; choose another port."
            raise ConfigError(busy) from None
        reason = str(error.strerror)
    raise ConfigError(f"Cannot listen on {address(host, port)}: {reason}.")


def listen(host: str, port: int, shared: bool) -> socket.socket:
    """A socket that listens and does not block. If `shared`, a supervisor has reserved the port."""
    if shared:
        family, target = _resolve(host, port)
        listener = socket.socket(family)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            listener.setsockopt(socket.SOL_SOCKET, option, 1)
        listener.bind(target)
    else:
        listener = reserve(host, port)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """One address of a name: IPv4 if it has both kinds, since IPv6 is often turned off."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, target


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
