"""Fetches from one server: over the lane, which is faster, or else over gRPC."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardwire.transport.call import Call
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address, parse_endpoints
from shardwire.transport.grpc.link import GrpcLink
from shardwire.transport.lane.link import LaneLink
from shardwire_core.arguments import is_set
from shardwire_core.errors import ConfigError
from shardwire_core.per_process import PerProcess
from shardwire_protos.fetch import Packed, Request, pack_request

# Sources share their connections, so that a mix of a hundred datasets has no more than one has.
_lanes: PerProcess["weakref.WeakValueDictionary[tuple[object, ...], LaneLink]"] = PerProcess()


@dataclass(frozen=True)
class LinkOptions:
    """How a source reaches its servers. `lane_ports` are those that were moved, by endpoint."""

    credentials: Credentials = field(default_factory=Credentials)
    direct: bool = True
    lane_ports: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, credentials: Credentials, direct: bool | Mapping[str, int] | None) -> "LinkOptions":
        if direct is None:
            direct = not is_set("SHARDWIRE_NO_DIRECT")
        if isinstance(direct, bool):
            return cls(credentials, direct)
        if not isinstance(direct, Mapping) or not all(
            type(port) is int and 0 < port < 1 << 16 for port in direct.values()
        ):
            raise ConfigError(
                f"direct is True, False or a lane's port by endpoint, not {direct!r}."
            )
        return cls(credentials, True, {parse_endpoints(at)[0]: port for at, port in direct.items()})


class Link:
    def __init__(self, address: Address, options: LinkOptions) -> None:
        credentials = options.credentials
        self.grpc = GrpcLink(address, credentials)
        self._lane = None
        if options.direct and not credentials.tls:
            port = options.lane_ports.get(address.endpoint)
            self._lane = _lanes.get(weakref.WeakValueDictionary).setdefault(
                (address.numeric, credentials.token, type(credentials.token), port),
                LaneLink(self.grpc, address.numeric, port),
            )

    def fetch(
        self, request: Request, timeout: float, apart: bool, keep_waiting: Callable[[], bool]
    ) -> tuple[Packed, bool]:
        """Returns the reply, and whether it took the lane. `Call` explains the arguments."""
        call = Call(pack_request(request), len(request.indices), timeout, apart, keep_waiting)
        if self._lane and (packed := self._lane.fetch(call)) is not None:
            return packed, True
        return self.grpc.fetch(call), False

    def close(self) -> None:
        if self._lane:
            self._lane.close()
        self.grpc.close()
