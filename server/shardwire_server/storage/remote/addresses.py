"""Names a store, and the objects in it."""

from typing import NamedTuple

from shardwire_core.errors import ConfigError
from shardwire_server.config.options import Name, Options

SCHEME = "s3://"


class StoreOptions(Options):
    """Says how to reach a store. What is left out comes from its vendor's variables and files."""

    region: Name | None = None
    endpoint_url: Name | None = None
    anonymous: bool = False
    path_style: bool = False


class Entry(NamedTuple):
    """A file as it was listed. A local one has no ETag, but may have a key within its folder.

    For an object without an ETag, `key` holds the second in which it was written.
    """

    path: str
    size: int
    etag: str = ""
    key: str = ""


def split(address: str) -> tuple[str, str]:
    """The bucket and the key. Nothing is decoded or tidied, since any text is a legal key."""
    bucket, _, key = address.removeprefix(SCHEME).partition("/")
    if not bucket:
        raise ConfigError(f"{address} names no bucket; write s3://BUCKET/KEY.")
    return bucket, key
