"""Turns away the gRPC calls that lack the token, before any of their request is read."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from shardwire_protos.errors import AuthError
from shardwire_protos.methods import TOKEN_METADATA
from shardwire_server import tally
from shardwire_server.guard import Guard
from shardwire_server.health import HEALTH_SERVICE

_log = logging.getLogger(__name__)


class Doorman(grpc.aio.ServerInterceptor):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get(TOKEN_METADATA)
        objection = self._guard.objection(header if isinstance(header, str) else None)
        if not objection or handler_call_details.method.startswith(f"/{HEALTH_SERVICE}/"):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
            tally.add(("errors", AuthError.__name__))
            _log.info("Turned away %s. %s", context.peer(), objection)
            context.set_code(grpc.StatusCode.UNAUTHENTICATED)
            context.set_details(objection)
            return b""

        return grpc.stream_unary_rpc_method_handler(refuse)
