"""Tickets to the lane: an expiry and its signature, so that any worker can check any other's."""

import hmac
import time

_SECONDS = 60
_EXPIRY_BYTES = 8


def issue(secret: bytes) -> bytes:
    return _signed(secret, (int(time.monotonic()) + _SECONDS).to_bytes(_EXPIRY_BYTES, "little"))


def is_valid(secret: bytes, ticket: bytes) -> bool:
    expiry = ticket[:_EXPIRY_BYTES]
    genuine = hmac.compare_digest(ticket, _signed(secret, expiry))
    return genuine and time.monotonic() < int.from_bytes(expiry, "little")


def _signed(secret: bytes, expiry: bytes) -> bytes:
    return expiry + hmac.digest(secret, expiry, "sha256")
