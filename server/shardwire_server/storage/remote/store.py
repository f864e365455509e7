"""The seam between storage and object stores: addresses, the protocol, and the table of stores.

A store makes single requests through `web`, and knows its vendor's replies. Patterns, paging,
retries, blocks and the cache are shared. To add one, write a module with a function
`connect(options)` that returns a `Store`, and give it a line in `STORES`.
"""

from typing import NamedTuple, Protocol

import msgspec

from shardwire_core.errors import ConfigError, DatasetChangedError
from shardwire_server.config.options import Name
from shardwire_server.storage.files import Entry

# Enough to keep one core busy when each request takes 100 ms.
CONNECTIONS = 64


class StoreKind(NamedTuple):
    module: str  # in this folder; imported on first use
    packages: tuple[str, ...]  # what the module needs besides aiohttp, and the extra for both
    extra: str
    variables: str  # how the names of the environment variables that configure it start


STORES = {
    "s3": StoreKind("s3", ("botocore",), "s3", "AWS_"),
}


class StoreOptions(msgspec.Struct, frozen=True):
    """Says how to reach a store. What is left out comes from its vendor's variables and files."""

    region: Name | None = None
    endpoint_url: Name | None = None
    anonymous: bool = False
    path_style: bool = False


class TransientError(Exception):
    """A request failed in a way that may pass, so it is sent again."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds  # how long the store has asked us to wait


class NoRangesError(Exception):
    """A request for a range was answered with other bytes of the object."""


class Store(Protocol):
    """Belongs to one process and one event loop.

    Any request may raise TransientError, and FileNotFoundError if there is no such object.
    """

    # Tells this store from others of its kind, whose objects may have the same names and ETags.
    place: str

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        """Lists one page of the objects whose address starts with this text, in any order.

        Also returns the `page` that comes next. Empty text stands for the first, and for no more.
        """

    async def stat(self, address: str) -> Entry | None:
        """Returns the object's size and version, or None if the address is no object's."""

    async def read(self, entry: Entry, start: int, size: int) -> bytes:
        """Reads a range of the listed version, or raises `changed`. The caller checks the size."""

    async def close(self) -> None:
        """Closes its connections."""


def scheme_of(address: str) -> str:
    return address.partition("://")[0]


def split(address: str) -> tuple[str, str]:
    """Returns the bucket and the key. Nothing is decoded, since any text is a legal key."""
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    if not bucket:
        raise ConfigError(f"{address} names no bucket; write {scheme}://BUCKET/KEY.")
    return bucket, key


def names_object(address: str) -> bool:
    """Whether the address can be an object's, and is not a bucket's or a folder's."""
    return split(address)[1][-1:] not in ("", "/")


def has_whole_bucket(start: str) -> bool:
    """Whether the start of an address reaches the slash after its bucket."""
    return "/" in start.partition("://")[2]


def kind_of(address: str) -> StoreKind:
    """Returns the table's entry for an address, or raises ConfigError."""
    if kind := STORES.get(scheme_of(address)):
        return kind
    known = ", ".join(f"{scheme}://" for scheme in STORES)
    raise ConfigError(f"{address} is a URL, but only paths and {known} addresses can be read.")


def changed(address: str, how: str = "overwritten") -> DatasetChangedError:
    return DatasetChangedError(f"{address} was {how} after it was listed.", shard=address)
