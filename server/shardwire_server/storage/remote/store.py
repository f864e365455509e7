"""The seam between storage and object stores: addresses, the protocol, and the table of stores.

A store makes single requests through `web`, and knows its vendor's replies. Patterns, paging,
retries, blocks and the cache are shared. To add one, write a module with a function
`connect(options)` that returns a `Store`, and give it a line in `STORES`.
"""

import re
from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec

from shardwire_core.errors import ConfigError, DatasetChangedError
from shardwire_server.config.options import Name
from shardwire_server.config.signed_urls import has_secret, names_of
from shardwire_server.storage.files import Entry

# Enough to keep one core busy when each request takes 100 ms.
CONNECTIONS = 64


class StoreKind(NamedTuple):
    module: str  # in this folder; imported on first use
    packages: tuple[str, ...]  # what the module needs besides `web`, and the extra for both
    extra: str
    variables: tuple[str, ...]  # how the names of the environment variables that configure it start
    lists: bool = True
    # What stands for the bucket, where that is more than the text up to the first slash.
    bucket: re.Pattern[str] | None = None
    form: str = "BUCKET/KEY"


_REPOSITORY = re.compile(
    r"(?:(?:datasets|spaces|models)/)?+[^/@]+/[^/@]+"
    r"(?:@(?:refs/convert/[\w.-]+|refs/pr/\d+|(?!refs/)[^/]+))?(?=/|\Z)"
)
_AZURE = StoreKind("azure", ("azure.identity",), "azure", ("AZURE_",), form="CONTAINER/BLOB")
_HTTP = StoreKind("http", (), "http", ("NETRC",), lists=False, form="HOST/PATH")
STORES = {
    "s3": StoreKind("s3", ("botocore",), "s3", ("AWS_",)),
    "gs": StoreKind("gcs", ("google.auth", "requests"), "gcs", ("GOOGLE_", "STORAGE_EMULATOR_")),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
    **dict.fromkeys(("http", "https"), _HTTP),
    "hf": StoreKind(
        "hub", ("huggingface_hub",), "hf", ("HF_",), bucket=_REPOSITORY, form="datasets/ORG/NAME"
    ),
}


class StoreOptions(msgspec.Struct, frozen=True):
    """Says how to reach a store. What is left out comes from its vendor's variables and files."""

    region: Name | None = None
    endpoint_url: Name | None = None
    anonymous: bool = False
    path_style: bool = False
    account: Name | None = None


class Access(StoreOptions, frozen=True):
    """The options, and the items of the dataset's `Secrets`."""

    secrets: tuple[tuple[str, tuple[str, str]], ...] = ()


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

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        """Reads a range of the listed version, or raises `changed`. The caller checks the size."""

    async def close(self) -> None:
        """Closes its connections."""


@runtime_checkable
class WholeStore(Protocol):
    """A store whose servers may ignore ranges."""

    def read_whole(self, entry: Entry) -> AsyncGenerator[bytes, None]:
        """Yields all the bytes of the listed version. The caller checks the size."""


@runtime_checkable
class BranchingStore(Protocol):
    """A store whose buckets have commits, of which a dataset must see only one."""

    def pinned(self, commits: dict[str, str]) -> Store:
        """Returns a store that looks at each bucket's commit, and notes that of a new bucket."""


@runtime_checkable
class HostsStore(Protocol):
    """A store whose addresses name the host that receives credentials."""

    def advice_on_host(self, address: str) -> str:
        """Says how the user vouches for the address's host, or nothing if there is no need."""


def scheme_of(address: str) -> str:
    return address.partition("://")[0]


def split(address: str) -> tuple[str, str]:
    """Returns the bucket and the key. Nothing is decoded, since any text is a legal key."""
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    if (kind := STORES.get(scheme)) and kind.bucket:
        bucket = match[0] if (match := kind.bucket.match(rest)) else ""
        key = rest[len(bucket) + 1 :]
    if not bucket:
        raise ConfigError(f"{address} names no bucket; write {scheme}://{kind_of(address).form}.")
    return bucket, key


def names_object(address: str) -> bool:
    """Whether the address can be an object's, and is not a bucket's or a folder's."""
    return split(address)[1][-1:] not in ("", "/")


def has_whole_bucket(start: str) -> bool:
    """Whether the start of an address reaches the slash after its bucket."""
    rest = start.partition("://")[2]
    if (kind := STORES.get(scheme_of(start))) and kind.bucket:
        return bool((match := kind.bucket.match(rest)) and match.end() < len(rest))
    return "/" in rest


def kind_of(address: str) -> StoreKind:
    """Returns the table's entry for an address, or raises ConfigError."""
    if "?" in address and has_secret(address):  # from a file, since a dataset's own have lost it
        raise ConfigError(
            f"{names_of(address, {})[0]} has a query, which only a dataset's own paths may have."
        )
    if kind := STORES.get(scheme_of(address)):
        return kind
    known = ", ".join(f"{scheme}://" for scheme in STORES)
    raise ConfigError(f"{address} is a URL, but only paths and {known} addresses can be read.")


def no_listing(address: str) -> ConfigError:
    return ConfigError(
        f"A web server cannot list {address}; name its files, as in part-{{000..146}}.tar."
    )


def changed(address: str, how: str = "overwritten") -> DatasetChangedError:
    return DatasetChangedError(f"{address} was {how} after it was listed.", shard=address)
