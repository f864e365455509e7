"""Who may call a server: its tokens and certificates. Settings only, with no gRPC in them."""

import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwire_protos.errors import ConfigError
from shardwire_protos.methods import TOKEN_SCHEME
from shardwire_protos.secrets import Pem, checked_token, read_authorities, read_identity


@dataclass(frozen=True)
class Guard:
    # Hashes, which are equally long, so that comparing them does not even tell a token's length.
    token_hashes: tuple[bytes, ...] = field(default=(), repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    client_ca: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(
        cls, tokens: Iterable[object], cert: Pem | None, key: Pem | None, client_ca: Pem | None
    ) -> "Guard":
        hashes = tuple(_hash(checked_token(token)) for token in tokens)
        if cert is None and key is None:
            if client_ca is not None:
                raise ConfigError("Client certificates need TLS; give a certificate and a key too.")
            return cls(hashes)
        authorities = None if client_ca is None else read_authorities(client_ca)
        return cls(hashes, *read_identity(cert, key), authorities)

    @property
    def admits_anyone(self) -> bool:
        return not self.token_hashes and self.client_ca is None

    def objection(self, authorization: str | None) -> str | None:
        """Why a call with this header is refused, if it is."""
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != TOKEN_SCHEME.lower():
            return "The server demands a token, but none was sent."
        offered = _hash(token.strip())
        if not sum(hmac.compare_digest(offered, known) for known in self.token_hashes):
            return "The server refused the token."
        return None


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
