"""Fetches from one server: over the lane, which is faster, or else over gRPC."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from shardwire.transport.call import Call
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address, parse_endpoints
from shardwire.transport.grpc.link import GrpcLink
from shardwire.transport.lane.link import LaneLink
from shardwire_core.arguments import is_set
from shardwire_core.errors import ConfigError
from shardwire_core.per_process import PerProcess
from shardwire_protos.fetch import Packed

# Sources share their connections, so that a mix of a hundred datasets has no more than one has.
_lanes: PerProcess["weakref.WeakValueDictionary[tuple[object, ...], LaneLink]"] = PerProcess()


class LinkOptions(NamedTuple):
    """Holds the lanes' ports that were moved, by endpoint, or None to keep to gRPC."""

    credentials: Credentials
    lane_ports: Mapping[str, int] | None

    @classmethod
    def of(cls, credentials: Credentials, direct: bool | Mapping[str, int] | None) -> "LinkOptions":
        if direct is None:
            direct = not is_set("SHARDWIRE_NO_DIRECT")
        if isinstance(direct, bool):
            return cls(credentials, {} if direct else None)
        if not isinstance(direct, Mapping) or not all(
            type(port) is int and 0 < port < 1 << 16 for port in direct.values()
        ):
            raise ConfigError(
                f"direct is True, False or a lane's port by endpoint, not {direct!r}."
            )
        return cls(credentials, {parse_endpoints(at)[0]: port for at, port in direct.items()})


class Link:
    def __init__(self, address: Address, options: LinkOptions) -> None:
        credentials, ports = options
        self.grpc, self._lane = GrpcLink(address, credentials), None
        if ports is not None and not credentials.tls:
            port = ports.get(address.endpoint)
            self._lane = _lanes.get(weakref.WeakValueDictionary).setdefault(
                (address.numeric, credentials.token, type(credentials.token), port),
                LaneLink(self.grpc, address.numeric, port),
            )

    def fetch(self, call: Call) -> tuple[Packed, bool]:
        """Returns the reply, and whether it took the lane."""
        if self._lane and (packed := self._lane.fetch(call)) is not None:
            return packed, True
        return self.grpc.fetch(call), False

    def close(self) -> None:
        if self._lane:
            self._lane.close()
        self.grpc.close()
