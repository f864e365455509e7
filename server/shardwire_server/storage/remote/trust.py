"""Keeps the user's credentials from hosts that only a file names, since others may have written it.

A host is the user's own if the dataset's paths or options name it, or the vendor's variables do.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from shardwire_core.errors import ConfigError
from shardwire_core.per_process import PerProcess
from shardwire_server.config.options import parse
from shardwire_server.config.paths import expand_braces, is_address
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.storage.remote.store import (
    Access,
    StoreKind,
    StoreOptions,
    kind_of,
    scheme_of,
)

if TYPE_CHECKING:
    from shardwire_server.storage.remote.client import StoreClient

_HOST_OPTIONS = ("endpoint_url", "account")
_ORIGIN = re.compile(r"(\w+://)(?:[^/,]*@)?([^/,\s]*)")


class Trust:
    """Gives out one dataset's clients. `options` are the spec's and those of its snapshots."""

    def __init__(self, spec: DatasetSpec, options: Mapping[str, object]) -> None:
        self._spec = spec
        given = asdict(parse(options, StoreOptions))
        self._stated = Access(**given, secrets=tuple(spec.secrets.items()))
        # Those that only a snapshot gives. They are obeyed only if there is nothing to give away.
        self.withheld = {
            key: given[key]
            for key in _HOST_OPTIONS
            if given[key] and spec.options.get(key) is None and not self._has_no_credentials
        }
        self._access = replace(self._stated, **dict.fromkeys(self.withheld))
        self._typed: set[str] | None = None
        self._passed: set[str] = set()
        self._served: StoreKind | None = None
        # A client with secrets closes its connections as soon as nobody holds it.
        self._held: PerProcess[set[StoreClient]] = PerProcess()

    def client(self, address: str) -> "StoreClient":
        self.check([address])
        self._held.get(set).add(client := _client_for(self._access, address))
        return client

    def check(self, paths: Iterable[str]) -> None:
        """Raises ConfigError unless each address may be asked for with the user's credentials."""
        for path in paths:
            start = path[: path.find("/", path.find("://") + 3) + 1] or path
            if start not in self._passed and is_address(path):
                self._check_endpoint(path)
                self._check_host(path)
                self._passed.add(start)

    @property
    def _has_no_credentials(self) -> bool:
        return self._stated.anonymous and not any(map(any, self._spec.secrets.values()))

    def _check_endpoint(self, address: str) -> None:
        if self.withheld:
            own, stated = (_client_for(it, address).place for it in (self._access, self._stated))
            if own.rstrip("/") != stated.rstrip("/"):
                named = " and ".join(f"{key}={value}" for key, value in self.withheld.items())
                raise _not_trusted(address, f"its snapshot has {named}", "give the same yourself")
        if self._access.endpoint_url and not self._has_no_credentials:
            self._served = self._served or kind_of(address)
            if kind_of(address) != self._served:
                raise ConfigError(
                    f"The option endpoint_url would receive the credentials for {address} besides "
                    "those for another kind of store; name the endpoint in its vendor's variable."
                )

    def _check_host(self, address: str) -> None:
        if self._stated.anonymous or self._access.endpoint_url:
            return
        if advice := _client_for(self._access, address).advice_on_host(address):
            if self._typed is None:
                texts = map(str, (*self._spec.paths, *_values(self._spec.options)))
                origins = {"".join(found) for text in texts for found in _ORIGIN.findall(text)}
                self._typed = {name for each in origins for name in expand_braces(each, "")}
            if "".join(_ORIGIN.findall(address)[0]) not in self._typed:
                raise _not_trusted(address, "only a file names its host", advice)


def addresses_in(options: Mapping[str, object]) -> list[str]:
    """Returns the addresses of the files that options name."""
    values = _values({key: options[key] for key in options if key != "endpoint_url"})
    items = (item.strip() for value in values for item in str(value).split(","))
    return [item for item in items if is_address(item)]


def _values(options: Mapping[str, object]) -> list[object]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in options.values())
    return [value for each in lists for value in each]


def _client_for(access: Access, address: str) -> "StoreClient":
    from shardwire_server.storage.remote.client import client_for  # which imports asyncio

    return client_for(access, address)


def _not_trusted(address: str, reason: str, advice: str) -> ConfigError:
    return ConfigError(
        f"Your credentials for {scheme_of(address)}:// are not sent for {address}, since {reason}. "
        f"If you trust that host with them, {advice}; for public data, set anonymous=true."
    )
