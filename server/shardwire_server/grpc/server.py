"""Makes gRPC servers, with the options that keep one connection from crowding out another."""

import logging
from collections.abc import Sequence

import grpc

from shardwire_protos.limits import MAX_REQUEST_BYTES
from shardwire_protos.methods import keepalive_options
from shardwire_server.config.access import Guard
from shardwire_server.config.settings import Settings
from shardwire_server.grpc.auth import AuthInterceptor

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


def create(settings: Settings, handlers: Sequence[grpc.GenericRpcHandler]) -> grpc.aio.Server:
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    checks_callers = settings.guard.token_hashes or settings.guard.own_user_only
    return grpc.aio.server(
        handlers=handlers,
        interceptors=[AuthInterceptor(settings)] if checks_callers else None,
        # By default gRPC would share its port with a second server, in silence.
        options=(*_OPTIONS, ("grpc.so_reuseport", int(settings.workers > 1))),
    )


def add_port(server: grpc.aio.Server, address: str, guard: Guard) -> None:
    """Listens on an IP:PORT, with TLS if the guard has a certificate. Raises RuntimeError."""
    if guard.cert is None or guard.key is None:
        server.add_insecure_port(address)
    else:
        identity, mutual = [(guard.key, guard.cert)], guard.client_ca is not None
        credentials = grpc.ssl_server_credentials(identity, guard.client_ca, mutual)
        server.add_secure_port(address, credentials)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops the traceback that gRPC logs when a client hangs up just as its reply is sent."""
    return not record.getMessage().startswith("ExecuteBatchError")
