"""Ties a reply to its bytes and to its request.

The checksum is the last field of a serialized message, so it is added and checked on raw bytes,
before anything in them is trusted. Its seed is the request's hash: a request that was damaged on
its way gets a reply that does not match.
"""

import xxhash

SEAL_BYTES = 9
_TAG = b"\x79"  # field 15, 64 bits


class GarbledError(Exception):
    """A message was damaged on its way. Clients retry, so users never see this."""


def seed_for(request: bytes) -> int:
    return xxhash.xxh3_64_intdigest(request)


def seal_for(body: bytes | memoryview, seed: int) -> bytes:
    return seal_of(xxhash.xxh3_64_intdigest(body, seed))


def seal_of(digest: int) -> bytes:
    return _TAG + digest.to_bytes(8, "little")


def sealed(body: bytes, seed: int) -> bytes:
    return body + seal_for(body, seed)


def check_seal(message: bytes, seed: int) -> None:
    check_digest(message, xxhash.xxh3_64_intdigest(memoryview(message)[:-SEAL_BYTES], seed))


def check_digest(end: bytes, digest: int) -> None:
    """Checks the end of a message against the hash of all that came before its seal."""
    if end[-SEAL_BYTES:] != seal_of(digest):
        raise GarbledError("its reply does not match the checksum")
