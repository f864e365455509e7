"""`shardwire health`: probes a server, for containers and scripts."""

import contextlib
import os
from typing import Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.terminal import say
from shardwire_core.errors import ConfigError, UnavailableError
from shardwire_protos.limits import DEFAULT_PORT

_REASON_SECONDS = 2.0


def health(
    endpoint: Annotated[str | None, typer.Argument(metavar="[ENDPOINT]", help="HOST:PORT.")] = None,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """Succeed only if a server is serving.

    Prints `serving`, or exits with 1. It needs no token. Without an endpoint it asks the server
    that the variables SHARDWIRE_HOST, SHARDWIRE_HEALTH_PORT and SHARDWIRE_PORT describe.
    """
    from shardwire.transport.credentials import Credentials
    from shardwire.transport.endpoints import parse_endpoints
    from shardwire.transport.grpc.link import GrpcLink
    from shardwire.transport.lookup import look_up

    health_port = os.environ.get("SHARDWIRE_HEALTH_PORT")
    if endpoint is None and health_port:
        credentials = Credentials(given_tls=False, sends_token=False)  # that port never has TLS
    else:
        credentials = access.credentials(sends_token=False)
    endpoint, *others = parse_endpoints(endpoint or _own_endpoint(health_port))
    if others:
        raise ConfigError("health asks one server; `shardwire ls` shows the health of several.")
    try:
        addresses = look_up(endpoint)
    except UnavailableError as error:
        raise UnavailableError(f"{endpoint} is down: {error}.") from None
    links = [GrpcLink(address, credentials) for address in addresses]
    states = {link.health(timeout) for link in links}
    if states == {"down"}:
        with contextlib.suppress(UnavailableError):
            links[0].stats(min(timeout, _REASON_SECONDS))  # raises AuthError if TLS is the reason
    if "serving" not in states:
        raise UnavailableError(f"{endpoint} is {max(states)}.")
    say("serving")


def _own_endpoint(health_port: str | None) -> str:
    host = os.environ.get("SHARDWIRE_HOST", "").strip("[]")
    if host in ("", "0.0.0.0", "::"):
        host = "127.0.0.1"
    port = health_port or os.environ.get("SHARDWIRE_PORT") or DEFAULT_PORT
    return f"{f'[{host}]' if ':' in host else host}:{port}"
