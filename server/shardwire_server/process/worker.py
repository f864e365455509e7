"""Answers calls in this process, from the moment it listens until a signal has stopped it."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace

import grpc
from grpc_reflection.v1alpha import reflection

from shardwire_core.errors import ConfigError
from shardwire_protos.limits import MAX_REQUEST_BYTES
from shardwire_protos.methods import SERVICE, keepalive_options
from shardwire_server.catalog.datasets import Catalog
from shardwire_server.config.access import Guard
from shardwire_server.config.settings import Listening, Settings
from shardwire_server.grpc.auth import AuthInterceptor
from shardwire_server.grpc.health import HEALTH_SERVICE, Health
from shardwire_server.grpc.service import Service
from shardwire_server.lane.listener import Lane
from shardwire_server.process import ports
from shardwire_server.process.shared_state import SharedState
from shardwire_server.process.signals import stop_signals
from shardwire_server.serving import connections
from shardwire_server.serving.reads import Reads

# How long running calls have to finish after a signal.
_GRACE_SECONDS = 10.0
# After our last call, for its bytes to leave. An idle peer or stream could use up the whole grace.
_LAST_BYTES_SECONDS = 1.0


_OPTIONS = (
    *keepalive_options(timeout_ms=20_000),  # its pings queue behind its replies on a slow link
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # or clients' pings get them dropped
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Of one connection; more wait in their client. gRPC hands over calls first come, first served,
    # and no faster than replies leave, so this is how far one connection can crowd out another.
    ("grpc.max_concurrent_streams", 16),
    # What a request that waits its turn can make us hold. A probed window would grow to 4 MiB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 512 << 10),
    # Beyond these gRPC cancels calls at random, but a busy server should only be slow.
    ("grpc.server.max_pending_requests", 1 << 14),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 15),
)

_log = logging.getLogger(__name__)


async def serve(
    catalog: Catalog, state: SharedState, settings: Settings, on_ready: Callable[[Listening], None]
) -> None:
    signals, reads, health = stop_signals(), Reads(settings.memory), Health()
    lane = None
    if settings.has_lane:
        port, shared = settings.direct_port, settings.workers > 1
        sockets = ports.listen(settings.addresses, port, shared, "direct_port")
        lane = Lane(sockets, catalog, reads, settings)
    service = Service(catalog, reads, state.totals, lane.offer if lane else bytes)
    # By default gRPC would share its port with a second server, in silence.
    guard, options = settings.guard, (*_OPTIONS, ("grpc.so_reuseport", int(settings.workers > 1)))
    checks = [AuthInterceptor(settings)] if guard.token_hashes or guard.own_user_only else None
    handlers = service.handler(), health.handler()
    server = grpc.aio.server(handlers=handlers, interceptors=checks, options=options)
    reflection.enable_server_reflection((SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME), server)
    endpoint = await _start(server, settings, "port", settings.port)
    probes, health_endpoint = None, None
    try:
        if settings.health_port is not None:  # Kubernetes' probes cannot speak TLS
            unguarded = replace(settings, guard=Guard())
            probes = grpc.aio.server(handlers=[health.handler()], options=options)
            health_endpoint = await _start(probes, unguarded, "health_port", settings.health_port)
        on_ready(Listening(endpoint, health_endpoint))
        stop = await signals.get()
        _log.info("Stopping on %s.", signal.Signals(stop).name)
        health.leaving.set()
        if stop == signal.SIGTERM:
            with contextlib.suppress(TimeoutError):  # a second signal cuts this short
                await asyncio.wait_for(signals.get(), settings.drain_seconds)
    finally:
        if probes:
            await probes.stop(None)
        await _stop(server, reads, lane)


async def _start(server: grpc.aio.Server, settings: Settings, setting: str, port: int) -> str:
    """Serves on a port of every address, and returns its HOST:PORT. Errors name `setting`."""
    guard = settings.guard
    for ip in settings.addresses:
        address = connections.address(ip, port)
        try:
            if guard.cert is None or guard.key is None:
                server.add_insecure_port(address)
            else:
                credentials = grpc.ssl_server_credentials(
                    [(guard.key, guard.cert)], guard.client_ca, guard.client_ca is not None
                )
                server.add_secure_port(address, credentials)
        except RuntimeError:
            ports.listen([ip], port, settings.workers > 1, setting)[0].close()  # to learn why
            cause = "; gRPC cannot use this certificate or its kind of key" if guard.key else ""
            raise ConfigError(f"Cannot listen on {address}{cause}.") from None
    await server.start()
    return connections.address(settings.host, port)


async def _stop(server: grpc.aio.Server, reads: Reads, lane: Lane | None) -> None:
    stopped = asyncio.create_task(server.stop(_GRACE_SECONDS))
    if lane:
        await lane.close()
    await _wait_while(
        lambda: (reads.calls and not stopped.done()) or (lane and lane.calls), _GRACE_SECONDS
    )
    await asyncio.wait([stopped], timeout=_LAST_BYTES_SECONDS)
    await server.stop(None)
    await stopped
    await _wait_while(lambda: reads.running, _LAST_BYTES_SECONDS)
    if reads.running:  # Python would wait for their threads for ever
        _log.warning("Leaving %d reads that the disk has not answered.", reads.running)
        os._exit(0)
    reads.close()


async def _wait_while(busy: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
