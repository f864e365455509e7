"""Ties a reply to its bytes and to its request.

The checksum is the last field of a serialized message, so it is added and checked on raw bytes,
before anything in them is trusted. Its seed is the request's hash: a request that was damaged on
its way gets a reply that does not match.
"""

from collections import deque

import xxhash

SEAL_BYTES = 9
_TAG = b"\x79"  # field 15, 64 bits
# For more than this xxhash lets go of the GIL, and getting it back from a trainer can take 5 ms.
_HELD_BYTES = 64 << 10


class GarbledError(Exception):
    """A message was damaged on its way. Clients retry, so users never see this."""


def seed_for(request: bytes) -> int:
    return xxhash.xxh3_64_intdigest(request)


def seal_for(body: bytes | memoryview, seed: int) -> bytes:
    return _TAG + xxhash.xxh3_64_intdigest(body, seed).to_bytes(8, "little")


def sealed(body: bytes, seed: int) -> bytes:
    return body + seal_for(body, seed)


class Sealer:
    """Computes the seal of a message that passes by in pieces."""

    def __init__(self, seed: int) -> None:
        self._hash = xxhash.xxh3_64(seed=seed)

    def add(self, *pieces: bytes | memoryview) -> None:
        deque(map(self._hash.update, pieces), 0)

    def add_without_yielding(self, pieces: list[memoryview]) -> None:
        for piece in pieces:
            for at in range(0, len(piece), _HELD_BYTES):
                self._hash.update(piece[at : at + _HELD_BYTES])

    def seal(self) -> bytes:
        return _TAG + self._hash.intdigest().to_bytes(8, "little")


def check_seal(message: bytes, seed: int) -> None:
    if message[-SEAL_BYTES:] != seal_for(memoryview(message)[:-SEAL_BYTES], seed):
        raise GarbledError("its reply does not match the checksum")
