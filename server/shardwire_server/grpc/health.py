"""Answers the standard health service, which says "serving" until the server begins to stop.

The library's servicer would not do: its Watch streams never end by themselves.
"""

import asyncio
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from shardwire_protos.methods import SERVICE

HEALTH_SERVICE = "grpc.health.v1.Health"
_KNOWN = ("", SERVICE)


class Health:
    def __init__(self) -> None:
        self.leaving = asyncio.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        calls = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, calls)

    async def _check(
        self,
        request: HealthCheckRequest,
        context: "grpc.aio.ServicerContext[HealthCheckRequest, HealthCheckResponse]",
    ) -> HealthCheckResponse:
        if request.service not in _KNOWN:
            context.set_code(grpc.StatusCode.NOT_FOUND)
        return self._status(request)

    async def _watch(
        self, request: HealthCheckRequest, context: object
    ) -> AsyncIterator[HealthCheckResponse]:
        """Ends with the last status, since an open stream would hold up the stop."""
        if not self.leaving.is_set():
            yield self._status(request)
            await self.leaving.wait()
        yield self._status(request)

    def _status(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in _KNOWN:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if self.leaving.is_set() else "SERVING")
