"""Keeps this process's gRPC channels in such a way that it can fork at any moment.

gRPC survives a fork only if no call is running, and if the library is not shutting down. So every
call is a blocking unary one that passes a gate here, a fork first shuts the gate and closes every
channel, and one unused channel stays open for good. Calls that a fork cancels are sent again.
"""

import contextlib
import ipaddress
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import grpc

from shardwire.transport.call import CredentialsError
from shardwire.transport.credentials import ClearTextToken, Tls
from shardwire.transport.endpoints import split
from shardwire_core.errors import ConfigError
from shardwire_protos.limits import MAX_FETCH_BYTES
from shardwire_protos.methods import TOKEN_METADATA, TOKEN_SCHEME, keepalive_options

_OPTIONS = (
    *keepalive_options(timeout_ms=3000),
    ("grpc.use_local_subchannel_pool", 1),  # or a child finds its parent's connections
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would capture even loopback
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    # A window that fits any usual reply from the start. One that is probed takes many round trips.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_FETCH_BYTES),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 3000),  # really the time allowed for connecting
)
# Cancelled calls return at once. This only keeps a fork from hanging if one does not.
_QUIET_SECONDS = 5.0

# A server that is at its limit of calls refuses the next while it still winds up the last.
_REFUSED, _MOST_REFUSALS = "RST_STREAM with error code 7", 20

_OFF = ("0", "f", "false", "n", "no")  # as gRPC reads a switch
_NOWHERE = "ipv4:127.0.0.1:1"  # the anchor makes no call, so it never connects


class Target(NamedTuple):
    """An IP:PORT, and under TLS the name that its certificate must have."""

    address: str
    tls: Tls | None = None
    server_name: str = ""


_gate = threading.Lock()
_calls_ended = threading.Condition()
_channels: dict[Target, grpc.Channel] = {}
_retired: set[grpc.Channel] = set()  # they take no new calls, and close after their last
_calls: Counter[grpc.Channel | None] = Counter()
_anchor: grpc.Channel | None = None
_anchor_process = 0


def call(target: Target, method: str, request: bytes, timeout: float, token: str | None) -> bytes:
    """Makes one call with a serialized request. Raises grpc.RpcError or CredentialsError."""
    if token and not (target.tls or isinstance(token, ClearTextToken) or _is_local(target.address)):
        raise CredentialsError(
            f"The token would go to {target.address} in clear text; use TLS, or allow that with "
            "tls=False, --no-tls or SHARDWIRE_TLS=0.",
            reason="clear_text",
        )
    # Not call credentials, which start a thread for each call and require TLS.
    metadata = ((TOKEN_METADATA, f"{TOKEN_SCHEME} {token}"),) if token else None
    refusals = 0
    while True:
        channel = _enter(target)
        try:
            send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            return send(request, timeout, metadata) or b""  # None if it was lost on its way
        except (grpc.RpcError, ValueError) as error:  # a closed channel raises ValueError
            if _REFUSED in str(error) and (refusals := refusals + 1) < _MOST_REFUSALS:
                time.sleep(refusals / 1000)
            elif _channels.get(target) is channel or channel in _retired:
                raise
        finally:
            _leave(channel)
            if channel in _retired:
                close(None)


def close(target: Target | None) -> None:
    """Drops the connection once its calls have ended. The next call makes a new one."""
    if sys.is_finalizing():  # a thread that was stopped at exit may hold the gate
        return
    with _gate:
        if target in _channels:
            _retired.add(_channels[target])
            del _channels[target]
        for channel in [channel for channel in _retired if not _calls[channel]]:
            _retired.remove(channel)
            channel.close()


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """Makes a fork wait for other work, too, that a child must not find half done."""
    with _gate, _calls_ended:
        _prepare_for_forks()
        _calls[None] += 1
    try:
        yield
    finally:
        _leave(None)


def _is_local(address: str) -> bool:
    """Says whether what is sent to an IP:PORT stays on loopback, as it does for a wildcard."""
    ip = ipaddress.ip_address(split(address)[0])
    if isinstance(ip, ipaddress.IPv6Address):
        ip = ip.ipv4_mapped or ip
    return ip.is_loopback or ip.is_unspecified


def _enter(target: Target) -> grpc.Channel:
    with _gate, _calls_ended:
        if target not in _channels:
            _prepare_for_forks()
            _channels[target] = _open(target)
        _calls[_channels[target]] += 1
        return _channels[target]


def _open(target: Target) -> grpc.Channel:
    address, tls, server_name = target
    address = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
    if tls is None:
        return grpc.insecure_channel(address, _OPTIONS)
    options = (*_OPTIONS, ("grpc.ssl_target_name_override", server_name))
    return grpc.secure_channel(
        address, grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert), options
    )


def _leave(channel: grpc.Channel | None) -> None:
    with _calls_ended:
        _calls[channel] -= 1
        if not _calls[channel]:
            del _calls[channel]
            _calls_ended.notify_all()


def _prepare_for_forks() -> None:
    global _anchor, _anchor_process
    if _anchor is None:
        _anchor, _anchor_process = grpc.insecure_channel(_NOWHERE), os.getpid()
        # Only now: registered before gRPC's own hook, this one would deadlock with it.
        os.register_at_fork(
            before=_close_before_fork, after_in_parent=_gate.release, after_in_child=_reset_in_child
        )
    check_usable()


def check_usable() -> None:
    """Raises ConfigError in a process in which any call would hang."""
    forked = _anchor is not None and _anchor_process != os.getpid()
    if forked and os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in _OFF:
        raise ConfigError(
            "GRPC_ENABLE_FORK_SUPPORT is off, so gRPC would hang in this forked process; "
            "unset that variable, or start workers with spawn."
        )


def _close_before_fork() -> None:
    _gate.acquire()
    while _channels:
        _channels.popitem()[1].close()
    while _retired:
        _retired.pop().close()
    with _calls_ended:
        _calls_ended.wait_for(lambda: not _calls, _QUIET_SECONDS)


def _reset_in_child() -> None:
    global _calls_ended
    _calls_ended = threading.Condition()
    _calls.clear()
    _gate.release()


def _new_gate() -> None:
    """Covers a fork during the very first call, before the hooks above are in place."""
    global _gate, _calls_ended
    if _anchor is None:
        _gate, _calls_ended = threading.Lock(), threading.Condition()


os.register_at_fork(after_in_child=_new_gate)
