"""Resolves a server's host, reserves its ports before gRPC binds them, and listens on them."""

import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Iterator, Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.serving.connections import address

# How often to draw a port again that is free on a host's first address but not on another.
_DRAWS = 16
# Elsewhere a port that is bound cannot be bound again, so a reservation must end before its use.
BINDS_BESIDE_RESERVED = sys.platform == "linux"


def resolve(host: str) -> tuple[str, ...]:
    """Returns the IP addresses to listen on. Either wildcard means both IPv4 and IPv6."""
    with _explained(host):
        found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
        numeric = (socket.getnameinfo(each[4], socket.NI_NUMERICHOST)[0] for each in found)
        ips = dict.fromkeys(ip.removeprefix("::ffff:") for ip in numeric)
        if any(ipaddress.ip_address(ip).is_unspecified for ip in ips):
            return ("::",) if socket.has_dualstack_ipv6() else ("0.0.0.0",)
        usable, failures = [], []
        for ip in ips:
            try:
                _bound(ip, 0).close()
                usable.append(ip)
            except OSError as error:  # such as localhost's ::1, where IPv6 is turned off
                failures.append(error)
        if not usable:
            raise failures[0]
        return tuple(usable)


def reserve(
    ips: Sequence[str], port: int, shared: bool = False, setting: str = "port"
) -> list[socket.socket]:
    """Binds one port on each address without listening, so that the system gives it to nobody.

    If `shared`, only this server's workers can bind it while the sockets stay open. The error for
    a busy port has the reason `<setting>_in_use`.
    """
    if shared and sys.platform != "linux":
        raise ConfigError(
            "Only Linux spreads a port's connections over several workers; use one worker, or "
            "start several servers."
        )
    if not port:
        for draws_left in reversed(range(_DRAWS)):
            # Bound again by its number: a port that the system picked is lost at a shutdown.
            with _explained(ips[0]), _bound(ips[0], 0) as drawn:
                number = drawn.getsockname()[1]
                if not BINDS_BESIDE_RESERVED:
                    drawn.close()
                try:
                    return reserve(ips, number, shared, setting)
                except ConfigError:
                    if not draws_left:
                        raise
    with contextlib.ExitStack() as on_failure:
        sockets = []
        for ip in ips:
            with _explained(address(ip, port), setting):
                sockets.append(reserved := on_failure.enter_context(_bound(ip, port)))
                if shared:  # only after the bind, which must fail beside another server's workers
                    reserved.listen()  # or Linux lets the next SO_REUSEADDR bind through unchecked
                    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
                    reserved.shutdown(socket.SHUT_RD)  # connections are for the workers
        on_failure.pop_all()
        return sockets


def listen(ips: Sequence[str], port: int, shared: bool, setting: str) -> list[socket.socket]:
    """Listens on a port that has been reserved, with a socket for each address."""
    listeners = []
    for ip in ips:
        with _explained(address(ip, port), setting):
            listeners.append(_bound(ip, port, shared))
            listeners[-1].listen(socket.SOMAXCONN)
    return listeners


def _bound(ip: str, port: int, shared: bool = False) -> socket.socket:
    family, *_, target = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)[0]
    with contextlib.ExitStack() as on_failure:
        bound = on_failure.enter_context(socket.socket(family))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind(target)
        on_failure.pop_all()
        return bound


@contextlib.contextmanager
def _explained(where: str, setting: str = "port") -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ConfigError(f"Cannot listen on {where}: that is not a host name.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            busy = f"{where} is already in use; choose another port."
            raise ConfigError(busy, reason=f"{setting}_in_use") from None
        raise ConfigError(f"Cannot listen on {where}: {error.strerror}.") from None
