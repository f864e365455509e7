"""Takes apart an address, which is written SCHEME://BUCKET/KEY."""

from shardwire_core.errors import ConfigError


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
