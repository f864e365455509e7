"""Defines the frames of the direct lane, which carries Fetch messages over a plain socket.

A client sends HELLO with its ticket and gets HELLO back. From then on each REQUEST is answered by
any number of WAIT frames, and then by a REPLY or by DECLINED. The lane has no errors of its own:
whatever it declines or drops is asked again over gRPC, which says what is wrong.
"""

import enum
import hmac
import socket
import struct
import time

import xxhash

from shardwire_protos.checksum import GarbledError


class Kind(enum.IntEnum):
    HELLO = 1
    REQUEST = 2
    WAIT = 3
    REPLY = 4
    DECLINED = 5


_MAGIC = b"sw1"
# The magic, the kind, the size of the body, and the size of a reply's fields before its records.
_FIELDS = struct.Struct("<3sBII")
HEADER_BYTES = _FIELDS.size + 4
TICKET_BYTES, TICKET_SECONDS = 40, 60
# Holds the longest span of a stream. Larger requests are rare, and take gRPC.
MAX_REQUEST_FRAME_BYTES = 1 << 20
# A server closes a connection that has been idle this long.
IDLE_SECONDS = 30.0


def header(kind: Kind, size: int = 0, head_size: int = 0) -> bytes:
    """Makes a frame's header. Its own checksum keeps a reader from waiting for a damaged size."""
    fields = _FIELDS.pack(_MAGIC, kind, size, head_size)
    return fields + xxhash.xxh3_64_digest(fields)[:4]


def read_header(data: bytes) -> tuple[int, int, int]:
    magic, kind, size, head_size = _FIELDS.unpack_from(data)
    if magic != _MAGIC or data != header(kind, size, head_size) or head_size > size:
        raise GarbledError("a frame's header is damaged")
    return kind, size, head_size


def issue_ticket(secret: bytes, expiry: bytes = b"") -> bytes:
    """Signs a time of expiry, so that any worker can check the tickets of any other."""
    expiry = expiry or (int(time.monotonic()) + TICKET_SECONDS).to_bytes(8, "little")
    return expiry + hmac.digest(secret, expiry, "sha256")


def is_valid_ticket(secret: bytes, ticket: bytes) -> bool:
    genuine = hmac.compare_digest(ticket, issue_ticket(secret, ticket[:8]))
    return genuine and time.monotonic() < int.from_bytes(ticket[:8], "little")


def tune(connection: socket.socket, seconds: float) -> None:
    """Makes calls block in the kernel, for that long at most. Python's own time limits would add a
    poll to each, and return after every few packets to wait for the GIL."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, option, limit)
