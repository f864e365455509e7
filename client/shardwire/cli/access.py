"""Declares the token and TLS flags once, for all the commands that call servers."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from shardwire.cli.flags import TokenFile, flag

if TYPE_CHECKING:
    from shardwire.transport.credentials import Credentials


class Access(NamedTuple):
    token_file: TokenFile = None
    tls: Annotated[
        bool | None,
        flag("--tls/--no-tls", "Use TLS, as any --tls-* flag implies; or send the token in clear."),
    ] = None
    tls_ca: Annotated[
        str | None, flag("--tls-ca FILE", "The CA that signed the servers' certificates.")
    ] = None
    tls_client_cert: Annotated[
        str | None, flag("--tls-client-cert FILE", "This client's certificate, for mutual TLS.")
    ] = None
    tls_client_key: Annotated[str | None, flag("--tls-client-key FILE", "Its key.")] = None
    tls_server_name: Annotated[
        str | None,
        flag("--tls-server-name NAME", "The name in the servers' certificates, if not their host."),
    ] = None

    def credentials(self, sends_token: bool = True) -> "Credentials":
        from shardwire.transport.credentials import Credentials, Tls, tls_switch
        from shardwire_core.secrets import read_tokens

        given = self.tls_ca, self.tls_client_cert, self.tls_client_key, self.tls_server_name
        # --no-tls overrides the certificates, as tls=False does. SHARDWIRE_TLS=0 yields to them.
        no_tls_flag = self.tls is False and tls_switch() is not False
        tls = Tls(*given) if any(given) and not no_tls_flag else self.tls
        token = read_tokens(self.token_file)[0] if self.token_file else None
        return Credentials(token, tls, sends_token=sends_token).checked()


def with_access(command: Callable[..., None], without: str = "") -> Callable[..., None]:
    """Wraps a command so that typer sees a flag for each field of its `access` parameter."""
    flags = [each for each in inspect.signature(Access).parameters.values() if each.name != without]
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "access"]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        access = Access(**{each.name: values.pop(each.name) for each in flags})
        command(**values, access=access)

    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run
