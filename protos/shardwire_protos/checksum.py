"""Ties a reply to its bytes and to its request.

The checksum is the last field of a serialized message, so it is added and checked on raw bytes,
before anything in them is trusted. Its seed is the request's hash: a request that was damaged on
its way gets a reply that does not match.
"""

import struct
from collections.abc import Sequence

import xxhash

SEAL_BYTES = 9
_TAG = b"\x79"  # field 15, 64 bits
# For more than this xxhash lets go of the GIL, and getting it back from a trainer can take 5 ms.
_BLOCK_BYTES = 64 << 10


class GarbledError(Exception):
    """A message was damaged on its way. Clients retry, so users never see this."""


def seed_for(request: bytes) -> int:
    return xxhash.xxh3_64_intdigest(request)


def seal_for(body: bytes | memoryview, seed: int) -> bytes:
    return _TAG + xxhash.xxh3_64_intdigest(body, seed).to_bytes(8, "little")


def sealed(body: bytes, seed: int) -> bytes:
    return body + seal_for(body, seed)


def record_hash(record: memoryview) -> int:
    """Hashes a record in blocks, each seeded with the hash of the one before."""
    running = 0
    for at in range(0, len(record), _BLOCK_BYTES):
        running = xxhash.xxh3_64_intdigest(record[at : at + _BLOCK_BYTES], running)
    return running


def seal_by_record(head: bytes, hashes: Sequence[int], annex: bytes, seed: int) -> bytes:
    """Seals a message in which each record is replaced by its hash, which can be kept."""
    return seal_for(head + struct.pack(f"<{len(hashes)}Q", *hashes) + annex, seed)


def check_seal(message: bytes, seed: int) -> None:
    if message[-SEAL_BYTES:] != seal_for(memoryview(message)[:-SEAL_BYTES], seed):
        raise GarbledError("its reply does not match the checksum")
