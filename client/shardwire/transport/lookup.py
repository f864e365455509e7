"""Finds the servers behind endpoints: a name with several addresses stands for several servers."""

import ipaddress
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from shardwire.transport.failures import NoAnswerError
from shardwire.transport.grpc import channels


@dataclass(frozen=True, order=True)
class Address:
    """`numeric` is the IP:PORT that is dialled, and `endpoint` what the user wrote."""

    numeric: str
    endpoint: str

    def __str__(self) -> str:
        return (
            self.numeric if self.numeric == self.endpoint else f"{self.endpoint} at {self.numeric}"
        )

    @property
    def host(self) -> str:
        """As the user wrote it."""
        return _host(self.endpoint)

    @property
    def ipv6(self) -> bool:
        return self.numeric.startswith("[")


def is_name(endpoint: str) -> bool:
    try:
        ipaddress.ip_address(_host(endpoint))
    except ValueError:
        return True
    return False


def look_up(endpoint: str) -> list[Address]:
    """Raises NoAnswerError if the name has no address."""
    if not is_name(endpoint):
        return [Address(endpoint, endpoint)]
    port = endpoint.rpartition(":")[2]
    try:
        with channels.between_forks():  # a child would inherit the resolver's locks
            found = socket.getaddrinfo(_host(endpoint), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise NoAnswerError("its name does not resolve") from None
    hosts = sorted({str(entry[4][0]) for entry in found})
    return [Address(f"[{h}]:{port}" if ":" in h else f"{h}:{port}", endpoint) for h in hosts]


def without_other_families(silent: Iterable[Address], heard: Iterable[Address]) -> list[Address]:
    """The silent ones, less a name's IPv6 addresses if only IPv4 ones are heard, or vice versa."""
    families = {(address.endpoint, address.ipv6) for address in heard}
    return [
        address
        for address in sorted(silent)
        if (address.endpoint, address.ipv6) in families
        or (address.endpoint, not address.ipv6) not in families
    ]


def _host(endpoint: str) -> str:
    return endpoint.rpartition(":")[0].strip("[]")
