"""Holds a client's token and certificates.

What was passed as an argument travels with a pickled source, a token file as its path. What came
from the environment does not: each process reads its own.
"""

import os
from dataclasses import dataclass, field, fields

from shardwire_core.arguments import is_set
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.secrets import Pem, find_tokens, read_authorities, read_identity

# In the order of the arguments of Tls.
_TLS_VARIABLES = tuple(
    f"SHARDWIRE_TLS_{name}" for name in ("CA", "CLIENT_CERT", "CLIENT_KEY", "SERVER_NAME")
)


@dataclass(frozen=True, init=False, repr=False)
class Tls:
    """Says how to reach servers over TLS. A client that uses it never falls back to clear text.

        shardwire.connect("data:7470", tls=shardwire.Tls("ca.pem", "client.pem", "client.key"))

    Each file is a path or PEM text, is read at once, and travels with a pickled source.

    Args:
        ca: Who vouches for the servers. By default the public authorities, as with `tls=True`.
        cert: The client's certificate, for mutual TLS.
        key: The key of `cert`, without a passphrase.
        server_name: What the servers' certificates must name. By default the endpoint's host,
            even if that stands for many servers.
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


class ClearTextToken(str):
    """A token that the user allows to cross a network without TLS. No other is sent that way."""


def tls_switch() -> bool | None:
    """Reads SHARDWIRE_TLS, or returns None if it is not set."""
    if not (value := os.environ.get("SHARDWIRE_TLS", "").strip()):
        return None
    if not is_set("SHARDWIRE_TLS") and value.lower() not in ("0", "false", "f", "no", "n", "off"):
        raise ConfigError(f"SHARDWIRE_TLS must be 1 or 0, not {value!r}.")
    return is_set("SHARDWIRE_TLS")


@dataclass(frozen=True)
class Credentials:
    """The `token`, `tls` and `token_file` of `connect`. None leaves each to the environment."""

    given_token: str | None = field(default=None, repr=False)
    given_tls: Tls | bool | None = None
    token_file: str | os.PathLike[str] | None = field(default=None, repr=False)
    sends_token: bool = True

    def __post_init__(self) -> None:
        # For workers in other folders. What is no file may be a secret, and errors quote a path.
        file = self.token_file
        if isinstance(file, str | os.PathLike) and os.path.exists(file):
            vars(self)["token_file"] = os.path.abspath(file)

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @lazy
    def token(self) -> str | None:
        if not self.sends_token or not (tokens := find_tokens(self.given_token, self.token_file)):
            return None
        clear_text = (tls_switch() if self.given_tls is None else self.given_tls) is False
        return ClearTextToken(tokens[0]) if clear_text else tokens[0]

    @lazy
    def tls(self) -> Tls | None:
        given = self.given_tls
        if given is None:
            values = [os.environ.get(name) or None for name in _TLS_VARIABLES]
            return Tls(*values) if tls_switch() or any(values) else None
        if not isinstance(given, Tls | bool):
            raise ConfigError(f"tls is a shardwire.Tls, True or False, not {type(given).__name__}.")
        return Tls() if given is True else given or None

    def checked(self) -> "Credentials":
        """Raises ConfigError now, rather than in the thread of a call."""
        _ = self.token, self.tls
        return self
