"""Reads endpoints as people write them."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardwire_core.errors import ConfigError
from shardwire_protos.limits import DEFAULT_PORT

_ENDPOINT = re.compile(r"(?:grpc://)?(?P<host>\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(?P<port>\d+))?/?")


class DirectoryName(str):
    """The IP:PORT of a directory. Like a name, it stands for the servers that it lists."""

    key: bytes


@dataclass(frozen=True, order=True)
class Address:
    """`numeric` is the IP:PORT that is dialled, and `endpoint` what the user wrote."""

    numeric: str
    endpoint: str
    directory: str = ""  # that listed the endpoint, if the user wrote none

    def behind(self, name: str) -> bool:
        return name == (self.directory or self.endpoint)

    def __str__(self) -> str:
        return (
            self.numeric if self.numeric == self.endpoint else f"{self.endpoint} at {self.numeric}"
        )

    @property
    def ipv6(self) -> bool:
        return self.numeric.startswith("[")


def is_name(endpoint: str) -> bool:
    try:
        ipaddress.ip_address(split(endpoint)[0])
    except ValueError:
        return True
    return isinstance(endpoint, DirectoryName)


def is_loopback(endpoint: str) -> bool:
    host = split(endpoint)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split(endpoint: str) -> tuple[str, int]:
    """Splits HOST:PORT, and drops the brackets of an IPv6 address."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def parse_endpoints(endpoints: str | Iterable[str]) -> tuple[str, ...]:
    """Returns each different HOST:PORT of a comma list, or of a sequence of them."""
    if isinstance(endpoints, DirectoryName):
        return (endpoints,)
    many = isinstance(endpoints, Iterable) and not isinstance(endpoints, str)
    parsed = []
    for text in endpoints if many else [endpoints]:
        if not isinstance(text, str):
            raise ConfigError(f"An endpoint is text such as 'host:7470', not {text!r}.")
        parsed += [_parse(item.strip()) for item in text.split(",") if item.strip()]
    if not parsed:
        raise ConfigError("The list of endpoints is empty; name at least one HOST:PORT.")
    return tuple(dict.fromkeys(parsed))


def _parse(endpoint: str) -> str:
    match = _ENDPOINT.fullmatch(endpoint)
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port <= 65535 or match["host"].isdigit():
        raise ConfigError(f"The endpoint {endpoint!r} is not HOST:PORT, such as '127.0.0.1:7470'.")
    return f"{match['host']}:{port}"
