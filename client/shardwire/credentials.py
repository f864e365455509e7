"""What a client proves itself with, and how it knows its servers.

What was passed as an argument travels with a pickled source. What came from the environment does
not: each process reads its own.
"""

import os
from dataclasses import dataclass, field

from shardwire.arguments import is_set
from shardwire_protos.errors import ConfigError
from shardwire_protos.lazy import lazy
from shardwire_protos.secrets import (
    Pem,
    checked_token,
    read_authorities,
    read_identity,
    tokens_in_environment,
)

# In the order of the arguments of Tls.
_TLS_VARIABLES = tuple(
    f"SHARDWIRE_TLS_{name}" for name in ("CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")
)


@dataclass(frozen=True, init=False, repr=False)
class Tls:
    """How to reach servers over TLS. Each file is a path or PEM text, and is read at once.

        shardwire.connect("data:7470", tls=shardwire.Tls("ca.pem", "client.pem", "client.key"))

    `ca` vouches for the servers; by default the public authorities do. `cert` and `key` are for
    mutual TLS. A server's certificate must name `server_name`, or else the endpoint's host.
    """

    ca: bytes | None
    cert: bytes | None
    key: bytes | None
    server_name: str | None

    def __init__(
        self,
        ca: Pem | None = None,
        cert: Pem | None = None,
        key: Pem | None = None,
        server_name: str | None = None,
    ) -> None:
        if not isinstance(server_name, str | None):
            raise ConfigError(f"server_name is text, not {type(server_name).__name__}.")
        identity = (None, None) if cert is None and key is None else read_identity(cert, key)
        vars(self).update(
            ca=None if ca is None else read_authorities(ca),
            cert=identity[0],
            key=identity[1],
            server_name=server_name or None,
        )

    def __repr__(self) -> str:
        return f"Tls(mutual={self.cert is not None}, server_name={self.server_name!r})"


@dataclass(frozen=True)
class Credentials:
    """The `token` and `tls` of `connect`. None leaves each to the environment."""

    given_token: str | None = field(default=None, repr=False)
    given_tls: Tls | bool | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"given_token": self.given_token, "given_tls": self.given_tls}

    @lazy
    def token(self) -> str | None:
        if self.given_token is not None:
            return checked_token(self.given_token)
        return next(iter(tokens_in_environment()), None)

    @lazy
    def tls(self) -> Tls | None:
        given = self.given_tls
        if given is None:
            values = [os.environ.get(name) or None for name in _TLS_VARIABLES]
            return Tls(*values) if is_set("SHARDWIRE_TLS") or any(values) else None
        if not isinstance(given, Tls | bool):
            raise ConfigError(f"tls is a shardwire.Tls, True or False, not {type(given).__name__}.")
        return Tls() if given is True else given or None

    def checked(self) -> "Credentials":
        """Raises ConfigError now, rather than in the thread of a call."""
        _ = self.token, self.tls
        return self
