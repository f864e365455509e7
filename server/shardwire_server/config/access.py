"""Reads the tokens and certificates that say who may call a server."""

import hashlib
import os
from dataclasses import dataclass, field

from shardwire_core.errors import ConfigError
from shardwire_core.secrets import (
    TOKEN_FILE_VARIABLE,
    TOKEN_VARIABLE,
    Pem,
    find_tokens,
    read_authorities,
    read_identity,
)

_CLIENT_CA_VARIABLE = "SHARDWIRE_TLS_CLIENT_CA"


@dataclass(frozen=True)
class Guard:
    # Hashes, which are equally long, so that comparing them does not even tell a token's length.
    token_hashes: tuple[bytes, ...] = field(default=(), repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    client_ca: bytes | None = field(default=None, repr=False)
    allow_anonymous: bool = False
    # Whether it admits only its own user and root. The server decides that when it starts.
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
        hashes = tuple(map(token_hash, find_tokens(token, token_file)))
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


def token_hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
