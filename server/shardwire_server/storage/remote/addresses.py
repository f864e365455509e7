"""Names a store, and the objects in it."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwire_core.errors import ConfigError

SCHEME = "s3://"
OPTIONS = ("region", "endpoint_url", "anonymous", "path_style")


@dataclass(frozen=True)
class StoreOptions:
    """What is left out comes from the usual AWS variables and files, as credentials always do."""

    region: str | None = None
    endpoint_url: str | None = None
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


def is_s3(path: str) -> bool:
    return path.startswith(SCHEME)


def split(address: str) -> tuple[str, str]:
    """The bucket and the key. Nothing is decoded or tidied, since any text is a legal key."""
    bucket, _, key = address.removeprefix(SCHEME).partition("/")
    if not bucket:
        raise ConfigError(f"{address} names no bucket; write s3://BUCKET/KEY.")
    return bucket, key
