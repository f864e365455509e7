"""Runs a server process: opens the datasets, listens, and stops on a signal."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Mapping

import grpc
import uvloop
from grpc_reflection.v1alpha import reflection

from shardwire_protos.errors import ConfigError
from shardwire_protos.limits import MAX_REQUEST_BYTES
from shardwire_protos.methods import SERVICE, keepalive_options
from shardwire_server import ports
from shardwire_server.catalog import Catalog
from shardwire_server.config import DatasetSpec
from shardwire_server.formats.reader import Host
from shardwire_server.health import HEALTH_SERVICE, Health
from shardwire_server.progress import Progress, silent
from shardwire_server.reads import Reads
from shardwire_server.service import Service
from shardwire_server.settings import Settings
from shardwire_server.storage import mapping
from shardwire_server.supervisor import supervise

# How long running calls have to finish after a signal.
_GRACE_SECONDS = 10.0
# After our last call, for its bytes to leave. An idle peer or stream could use up the whole grace.
_LAST_BYTES_SECONDS = 1.0

_OPTIONS = (
    *keepalive_options(patience_ms=20_000),  # its pings queue behind its replies on a slow link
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


def run(
    specs: Mapping[str, DatasetSpec],
    settings: Settings,
    on_ready: Callable[[str], None],
    progress: Progress = silent,
) -> None:
    """Serves until SIGTERM or SIGINT. It tunes the whole process, so give it one of its own."""
    # The port comes before the datasets, which may take long to open.
    with ports.reserve(settings.host, settings.port, shared=settings.workers > 1) as reserved:
        if settings.workers > 1:
            _open(specs, settings, progress)  # so that a fault is found, and a scan made, only once
            uvloop.run(supervise(specs, settings, reserved.getsockname()[1], on_ready))
            return
    run_worker(specs, settings, on_ready, progress)


def run_worker(
    specs: Mapping[str, DatasetSpec],
    settings: Settings,
    on_ready: Callable[[str], None],
    progress: Progress = silent,
) -> None:
    """Serves in this very process."""
    _keep_freed_memory()
    mapping.install_guard()
    uvloop.run(_serve(_open(specs, settings, progress), settings, on_ready))


def _open(specs: Mapping[str, DatasetSpec], settings: Settings, progress: Progress) -> Catalog:
    return Catalog(
        specs,
        Host(
            progress,
            settings.placement,
            settings.cache_dir,
            settings.cache_size,
            settings.memory_cache_size,
        ),
    )


async def _serve(catalog: Catalog, settings: Settings, on_ready: Callable[[str], None]) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    reads = Reads(settings.memory)
    service, health = Service(catalog, reads), Health()
    # By default gRPC would share its port with a second server, in silence.
    options = (*_OPTIONS, ("grpc.so_reuseport", int(settings.workers > 1)))
    server = grpc.aio.server(handlers=[service.handler(), health.handler()], options=options)
    names = (SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    port = _bind(server, settings)
    await server.start()
    try:
        on_ready(ports.address(settings.host, port))
        stop = await signals.get()
        health.leaving.set()
        if stop == signal.SIGTERM:
            with contextlib.suppress(TimeoutError):  # a second signal cuts this short
                await asyncio.wait_for(signals.get(), settings.drain_seconds)
    finally:
        await _stop(server, service, reads)


def _bind(server: grpc.aio.Server, settings: Settings) -> int:
    address = ports.address(settings.host, settings.port)
    try:
        return server.add_insecure_port(address)
    except RuntimeError:
        ports.reserve(settings.host, settings.port).close()  # to learn why
        raise ConfigError(f"Cannot listen on {address}.") from None


async def _stop(server: grpc.aio.Server, service: Service, reads: Reads) -> None:
    stopped = asyncio.create_task(server.stop(_GRACE_SECONDS))
    while service.calls and not stopped.done():
        await asyncio.wait([stopped], timeout=0.05)
    await asyncio.wait([stopped], timeout=_LAST_BYTES_SECONDS)
    await server.stop(None)
    await stopped
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_BYTES_SECONDS):
            while reads.running:
                await asyncio.sleep(0.05)
    if reads.running:  # Python would wait for their threads for ever
        _log.warning("Leaving %d reads that the disk has not answered.", reads.running)
        os._exit(0)
    reads.close()


def _keep_freed_memory() -> None:
    """Stops glibc from returning each message's pages, which the next must then fault in again."""
    if mallopt := getattr(mapping.libc, "mallopt", None):
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
        mallopt(-8, 1)  # M_ARENA_MAX: or each thread keeps freed messages of its own
