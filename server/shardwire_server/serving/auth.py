"""Decides whether a caller is admitted, by its token or by its user. TLS checks certificates."""

import hmac
import ipaddress
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shardwire_core import counters
from shardwire_core.errors import AuthError, ConfigError
from shardwire_protos.methods import TOKEN_SCHEME
from shardwire_server.config.access import Guard, token_hash
from shardwire_server.serving import peers

_log = logging.getLogger(__name__)


def guard_for(guard: Guard, host: str, addresses: Sequence[str]) -> Guard:
    """Returns the guard for a server on these addresses, or raises if anyone could read it."""
    if guard.token_hashes or guard.client_ca is not None or guard.allow_anonymous:
        return guard
    local = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if not local or sys.platform != "linux":  # no other system says whose a connection is
        who = "Every user of this host" if local else f"Whoever can reach {host}"
        raise ConfigError(
            f"{who} could read every record; give the server a token "
            "(--token-file or SHARDWIRE_TOKEN) or --tls-client-ca, or allow that with "
            "--allow-anonymous (allow_anonymous=True).",
            reason="open_listener",
        )
    if all(map(peers.can_name_users, addresses)):
        return replace(guard, own_user_only=True)
    _log.warning(
        "This system does not say which user a connection comes from, so every user of this "
        "host can read every record. Give the server a token to keep them out."
    )
    return guard


def token_refusal(guard: Guard, authorization: str | None) -> str | None:
    """Says why a call with this `authorization` header is refused, or returns None."""
    if not guard.token_hashes:
        return None
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != TOKEN_SCHEME.lower():
        return "The server demands a token, but none was sent."
    offered = token_hash(token.strip())
    if not sum(hmac.compare_digest(offered, known) for known in guard.token_hashes):
        return "The server refused the token."
    return None


def user_refusal(guard: Guard, peer: peers.End, listeners: Iterable[peers.End]) -> str | None:
    """Says why a peer that is connected to one of `listeners` is refused, or returns None."""
    if guard.own_user_only and not peers.is_own_user_or_root(peer, listeners):
        return (
            "The server admits only its own user and root; for others, start it with a token "
            "or --allow-anonymous."
        )
    return None


def note_refusal(peer: str, refusal: str) -> None:
    counters.add(("errors", AuthError.__name__))
    _log.info("Turned away %s. %s", peer, refusal)
