"""The gRPC calls. The event loop only passes messages on: every read runs in a thread."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from shardwire_protos.checksum import sealed, seed_for
from shardwire_protos.errors import (
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_protos.methods import ERROR_METADATA, SERVICE
from shardwire_protos.packing import STILL_LOADING, pack_reply, unpack_request
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog import Catalog
from shardwire_server.plain import get_records

# A fetch that takes longer is answered "still loading", so clients can tell slow from dead.
PATIENCE_SECONDS = 1.0
# How long the records of such a fetch then wait for their client to ask again.
_UNCLAIMED_SECONDS = 5.0
# gRPC drops a call whose metadata exceeds 8 KiB, and the text is in it twice, escaped.
_LONGEST_ERROR_BYTES = 1500

_STATUS: dict[type[Exception], grpc.StatusCode] = {
    ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    IndexError: grpc.StatusCode.OUT_OF_RANGE,
    DatasetChangedError: grpc.StatusCode.FAILED_PRECONDITION,
    CorruptDataError: grpc.StatusCode.DATA_LOSS,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}

_log = logging.getLogger(__name__)
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_M = TypeVar("_M", bound=Message)


class Service:
    def __init__(self, catalog: Catalog, threads: Executor) -> None:
        self._catalog = catalog
        self._threads = threads
        self._descriptions = {
            dataset: pb.DescribeResponse(
                datasets=[dataset.description.to_message()]
            ).SerializeToString()
            for dataset in catalog
        }
        self._loading: dict[bytes, asyncio.Future[bytes]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        """Messages stay serialized on their way through gRPC, for checksums and fewer copies."""
        calls = {"Describe": self._describe, "Get": self._get, "Fetch": self._fetch}
        return grpc.method_handlers_generic_handler(
            SERVICE, {name: _unary(call) for name, call in calls.items()}
        )

    async def _describe(self, message: bytes) -> bytes:
        name = _parse(pb.DescribeRequest, message).dataset
        datasets = [self._catalog.find(name)] if name else list(self._catalog)
        # Serialized messages laid end to end parse as one, with their lists joined.
        body = b"".join(self._descriptions[dataset] for dataset in datasets)
        return sealed(body, seed_for(message))

    async def _get(self, message: bytes) -> bytes:
        def read() -> bytes:
            request = _parse(pb.GetRequest, message)
            records = get_records(self._catalog.find(request.dataset), request)
            return sealed(pb.GetResponse(records=records).SerializeToString(), seed_for(message))

        return await asyncio.get_running_loop().run_in_executor(self._threads, read)

    async def _fetch(self, message: bytes) -> bytes:
        def read() -> bytes:
            request = unpack_request(message)
            selection = self._catalog.find(request.dataset).select(request)
            return pack_reply(selection, seed_for(message))

        loop = asyncio.get_running_loop()
        job = self._loading.get(message) if self._loading else None
        if job is None:
            job = loop.run_in_executor(self._threads, read)
            # Its client may hang up, and asyncio logs an error that nobody looked at.
            job.add_done_callback(lambda job: job.cancelled() or job.exception())
        await asyncio.wait([job], timeout=PATIENCE_SECONDS)
        if job.done():
            self._forget(message)
            return job.result()
        if self._loading.setdefault(message, job) is job:
            job.add_done_callback(
                lambda _: loop.call_later(_UNCLAIMED_SECONDS, self._forget, message)
            )
        return pack_reply(STILL_LOADING, seed_for(message))

    def _forget(self, message: bytes) -> None:
        job = self._loading.get(message) if self._loading else None
        if job is not None and job.done():
            del self._loading[message]


def _unary(call: Callable[[bytes], Awaitable[bytes]]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    """The one place where errors become gRPC statuses."""

    async def answer(message: bytes, context: _Context) -> bytes:
        try:
            return await call(message)
        except Exception as error:
            kind, text = type(error), str(error)
            if kind not in _STATUS:
                _log.exception("A call failed unexpectedly")
                kind, text = ShardwireError, f"The server failed with {kind.__name__}: {text}"
        text = text.encode(errors="replace")[:_LONGEST_ERROR_BYTES].decode(errors="ignore")
        body = pb.Error(kind=kind.__name__, message=text).SerializeToString()
        # Not abort(), whose exception keeps the call's frames, and so its buffers, in a cycle.
        context.set_code(_STATUS.get(kind, grpc.StatusCode.INTERNAL))
        context.set_details(text)
        context.set_trailing_metadata([(ERROR_METADATA, sealed(body, seed_for(message)))])
        return b""

    return grpc.unary_unary_rpc_method_handler(answer)


def _parse(kind: type[_M], message: bytes) -> _M:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise ConfigError(f"The request is not a {kind.__name__}.") from None
