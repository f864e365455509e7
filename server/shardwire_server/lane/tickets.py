"""Issues and checks the lane's tickets: a signed expiry, so any worker can check any other's."""

import hmac
import time

from shardwire_protos.lane import TICKET_SECONDS

_EXPIRY_BYTES = 8


def issue(secret: bytes) -> bytes:
    expiry = int(time.monotonic()) + TICKET_SECONDS
    return _signed(secret, expiry.to_bytes(_EXPIRY_BYTES, "little"))


def is_valid(secret: bytes, ticket: bytes) -> bool:
    expiry = ticket[:_EXPIRY_BYTES]
    genuine = hmac.compare_digest(ticket, _signed(secret, expiry))
    return genuine and time.monotonic() < int.from_bytes(expiry, "little")


def _signed(secret: bytes, expiry: bytes) -> bytes:
    return expiry + hmac.digest(secret, expiry, "sha256")
