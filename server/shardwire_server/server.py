"""Runs a server process: opens the datasets, listens, and stops on a signal."""

import asyncio
import errno
import signal
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardwire_protos.errors import ConfigError
from shardwire_protos.limits import DEFAULT_PORT, MAX_REQUEST_BYTES
from shardwire_protos.methods import KEEPALIVE_OPTIONS, SERVICE
from shardwire_server.catalog import Catalog
from shardwire_server.config import DatasetSpec
from shardwire_server.formats.reader import Host
from shardwire_server.progress import Progress, silent
from shardwire_server.service import Service
from shardwire_server.storage import mapping

# Reads that may wait for the disk at once. Threads start only when all the others are busy.
_READ_THREADS = 32
# How long running calls have to finish after a signal.
_GRACE_SECONDS = 10.0

_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # or clients' pings get them dropped
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # or a second server shares the port in silence
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
)


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT


def run(
    specs: Mapping[str, DatasetSpec],
    settings: Settings,
    on_ready: Callable[[str], None],
    progress: Progress = silent,
) -> None:
    """Serves until SIGTERM or SIGINT. It tunes the whole process, so give it one of its own."""
    _check_address(settings)  # before the datasets, which may take long to open
    _keep_freed_memory()
    mapping.install_guard()
    catalog = Catalog(specs, Host(progress))
    uvloop.run(_serve(catalog, settings, on_ready))


async def _serve(catalog: Catalog, settings: Settings, on_ready: Callable[[str], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    threads = ThreadPoolExecutor(_READ_THREADS, "shardwire-read")
    server = grpc.aio.server(handlers=[Service(catalog, threads).handler()], options=_OPTIONS)
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        port = server.add_insecure_port(_address(settings.host, settings.port))
    except RuntimeError:
        _check_address(settings)
        raise ConfigError(f"Cannot listen on {_address(settings.host, settings.port)}.") from None
    await server.start()
    try:
        on_ready(_address(settings.host, port))
        await stopping.wait()
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)
        threads.shutdown(wait=False, cancel_futures=True)


def _address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _check_address(settings: Settings) -> None:
    """Binds the address for a moment, since gRPC does not tell its caller why it cannot."""
    if not isinstance(settings.host, str) or not settings.host:
        raise ConfigError(f"The host must be a name or an address, not {settings.host!r}.")
    if type(settings.port) is not int or not 0 <= settings.port <= 65535:
        raise ConfigError(f"The port must be an integer from 0 to 65535, not {settings.port!r}.")
    address = _address(settings.host, settings.port)
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except UnicodeError:
        raise ConfigError(f"Cannot listen on {address}: that is not a host name.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"{address} is already in use; choose another port.") from None
        raise ConfigError(f"Cannot listen on {address}: {error.strerror}.") from None


def _keep_freed_memory() -> None:
    """Stops glibc from returning each message's pages, which the next must then fault in again."""
    if mallopt := getattr(mapping.libc, "mallopt", None):
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
        mallopt(-8, 1)  # M_ARENA_MAX: or each thread keeps freed messages of its own
