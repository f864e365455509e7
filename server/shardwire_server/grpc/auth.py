"""Refuses the gRPC calls of callers who are not admitted, before any of their request is read."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc

from shardwire_protos.methods import TOKEN_METADATA
from shardwire_server.config.settings import Settings
from shardwire_server.grpc.health import HEALTH_SERVICE
from shardwire_server.serving import auth, connections

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, settings: Settings) -> None:
        self._guard = settings.guard
        self._listeners = [(address, settings.port) for address in settings.addresses]

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler_call_details.method.startswith(f"/{HEALTH_SERVICE}/"):
            return handler
        header = dict(handler_call_details.invocation_metadata).get(TOKEN_METADATA)
        if refusal := auth.token_refusal(self._guard, header if isinstance(header, str) else None):

            async def refuse(_: object, context: _Context) -> bytes:
                return _refuse(context, refusal)

            return grpc.stream_unary_rpc_method_handler(refuse)
        return self._checking_user(handler) if handler and self._guard.own_user_only else handler

    def _checking_user(self, handler: Any) -> Any:
        """Wraps a handler, since only a handler learns who the peer is.

        Every handler but health's takes its requests as a stream.
        """

        def refusal(context: _Context) -> str | None:
            return auth.user_refusal(
                self._guard, connections.grpc_peer(context.peer()), self._listeners
            )

        async def one_reply(requests: object, context: _Context) -> object:
            if found := refusal(context):
                return _refuse(context, found)
            return await handler.stream_unary(requests, context)

        async def replies(requests: object, context: _Context) -> AsyncIterator[object]:
            if found := refusal(context):
                _refuse(context, found)
                return
            async for reply in handler.stream_stream(requests, context):
                yield reply

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(replies, *codecs)
        return grpc.stream_unary_rpc_method_handler(one_reply, *codecs)


def _refuse(context: _Context, refusal: str) -> bytes:
    auth.note_refusal(context.peer(), refusal)
    context.set_code(grpc.StatusCode.UNAUTHENTICATED)
    context.set_details(refusal)
    return b""
