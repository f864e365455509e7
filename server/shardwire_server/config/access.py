"""Who may call a server: by token, by certificate, or by user. There is no gRPC in it."""

import hashlib
import hmac
import ipaddress
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardwire_core.errors import ConfigError
from shardwire_core.secrets import (
    TOKEN_FILE_VARIABLE,
    TOKEN_VARIABLE,
    Pem,
    find_tokens,
    read_authorities,
    read_identity,
)
from shardwire_protos.methods import TOKEN_SCHEME
from shardwire_server.serving import peers

_CLIENT_CA_VARIABLE = "SHARDWIRE_TLS_CLIENT_CA"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guard:
    # Hashes, which are equally long, so that comparing them does not even tell a token's length.
    token_hashes: tuple[bytes, ...] = field(default=(), repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    client_ca: bytes | None = field(default=None, repr=False)
    allow_anonymous: bool = False
    # Whether it admits only its own user and root. `listening_on` decides that.
    own_user_only: bool = False

    @classmethod
    def read(
        cls,
        token: str | None,
        token_file: str | os.PathLike[str] | None,
        cert: Pem | None,
        key: Pem | None,
        client_ca: Pem | None,
        allow_anonymous: bool,
    ) -> "Guard":
        """Reads the credentials. Those that are None come from the environment."""
        hashes = tuple(map(_hash, find_tokens(token, token_file)))
        cert, key, client_ca = (
            os.environ.get(variable) or None if given is None else given
            for given, variable in (
                (cert, "SHARDWIRE_TLS_CERT"),
                (key, "SHARDWIRE_TLS_KEY"),
                (client_ca, _CLIENT_CA_VARIABLE),
            )
        )
        # An empty one is most likely a secret that did not arrive.
        for found, variable in (
            (hashes, TOKEN_VARIABLE),
            (hashes, TOKEN_FILE_VARIABLE),
            (client_ca, _CLIENT_CA_VARIABLE),
        ):
            if not found and os.environ.get(variable) == "":
                raise ConfigError(f"{variable} is empty; unset it to serve without.")
        if cert is None and key is None:
            if client_ca is not None:
                raise ConfigError("Client certificates need TLS; give a certificate and a key too.")
            return cls(hashes, allow_anonymous=allow_anonymous)
        authorities = None if client_ca is None else read_authorities(client_ca)
        return cls(hashes, *read_identity(cert, key), authorities, allow_anonymous)

    def listening_on(self, host: str, addresses: Sequence[str]) -> "Guard":
        """The guard for a server on these addresses. Raises ConfigError if it would be open."""
        if self.token_hashes or self.client_ca is not None or self.allow_anonymous:
            return self
        if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise ConfigError(
                f"Whoever can reach {host} could read every record; give the server a token "
                "(--token-file or SHARDWIRE_TOKEN) or --tls-client-ca, or allow that with "
                "--allow-anonymous (allow_anonymous=True).",
                reason="open_listener",
            )
        if all(map(peers.can_name_users, addresses)):
            return replace(self, own_user_only=True)
        _log.warning(
            "This system does not say which user a connection comes from, so every user of this "
            "host can read every record. Give the server a token to keep them out."
        )
        return self

    def objection_to_user(self, peer: peers.End, listeners: Iterable[peers.End]) -> str | None:
        """Why a peer that is connected to one of `listeners` is refused, if it is."""
        if self.own_user_only and not peers.is_own_user_or_root(peer, listeners):
            return (
                "The server admits only its own user and root; for others, start it with a token "
                "or --allow-anonymous."
            )
        return None

    def objection(self, authorization: str | None) -> str | None:
        """Why a call with this header is refused, if it is."""
        if not self.token_hashes:
            return None
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != TOKEN_SCHEME.lower():
            return "The server demands a token, but none was sent."
        offered = _hash(token.strip())
        if not sum(hmac.compare_digest(offered, known) for known in self.token_hashes):
            return "The server refused the token."
        return None


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
