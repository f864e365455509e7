"""Asks servers what they hold, how they are, and when each dataset was last read."""

import contextlib
import math
from collections.abc import Iterable
from functools import partial

from shardwire.cli.ls.summary import Server
from shardwire.transport.cluster.discover import SILENT, Discovery
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address
from shardwire.transport.grpc.link import GrpcLink
from shardwire_core.errors import UnavailableError
from shardwire_core.threads import in_thread


def all_heard(found: Discovery) -> bool:
    """Says whether to stop waiting. A server that is merely slow must not be listed as down."""
    return bool(found.answers) and SILENT not in found.down.values()


def distinct(addresses: Iterable[Address]) -> list[Address]:
    """Keeps one address of a server that is listed under several names."""
    return list({address.numeric: address for address in sorted(addresses)}.values())


def health_of(found: Discovery, credentials: Credentials, timeout: float) -> list[Server]:
    checks = {
        address: in_thread(partial(GrpcLink(address, credentials).health, timeout))
        for address in distinct([*found.answers, *found.refusals])
    }
    servers = [Server(str(address), check.result()) for address, check in checks.items()]
    return servers + [Server(str(each), "down", found.down[each]) for each in distinct(found.down)]


def idle_seconds(found: Discovery, credentials: Credentials, timeout: float) -> dict[str, float]:
    """Finds how long ago any of the servers last sent records of each dataset."""
    idle: dict[str, float] = {}
    links = [GrpcLink(address, credentials) for address in distinct(found.answers)]
    for call in [in_thread(partial(link.stats, timeout)) for link in links]:
        with contextlib.suppress(UnavailableError):
            for name, seconds in call.result().idle_seconds.items():
                if 0 <= seconds < idle.get(name, math.inf):
                    idle[name] = seconds
    return idle
