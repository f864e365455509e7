"""Finds the servers behind endpoints: a name with several addresses stands for several servers."""

import contextlib
import socket
from collections.abc import Iterable
from dataclasses import replace

from shardwire.transport import directory
from shardwire.transport.call import NoAnswerError
from shardwire.transport.endpoints import Address, DirectoryName, is_name, split
from shardwire.transport.grpc import channels


def look_up(endpoint: str) -> list[Address]:
    """Returns the addresses of an endpoint, or raises NoAnswerError if it has none."""
    if isinstance(endpoint, DirectoryName):
        listed = (address for each in directory.ask(endpoint) for address in look_up(each))
        return [replace(address, directory=str(endpoint)) for address in listed]
    if not is_name(endpoint):
        return [Address(endpoint, endpoint)]
    host, port = split(endpoint)
    try:
        with channels.between_forks():  # a child would inherit the resolver's locks
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise NoAnswerError("its name does not resolve") from None
    hosts = sorted({str(entry[4][0]) for entry in found})
    return [Address(f"[{h}]:{port}" if ":" in h else f"{h}:{port}", endpoint) for h in hosts]


def listens(endpoint: str) -> bool:
    """Says whether anything accepts connections there."""
    with contextlib.suppress(NoAnswerError):
        for address in look_up(endpoint):
            with contextlib.suppress(OSError), directory.dial(address.numeric):
                return True
    return False


def without_other_families(silent: Iterable[Address], heard: Iterable[Address]) -> list[Address]:
    """Drops a name's silent IPv6 addresses if only its IPv4 ones are heard, and vice versa."""
    families = {(address.endpoint, address.ipv6) for address in heard}
    return [
        address
        for address in sorted(silent)
        if (address.endpoint, address.ipv6) in families
        or (address.endpoint, not address.ipv6) not in families
    ]
