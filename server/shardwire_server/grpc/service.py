"""Answers the gRPC calls. The event loop only passes messages on: every read runs in a thread."""

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

import grpc

from shardwire_core import counters
from shardwire_core.errors import (
    AuthError,
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_protos.checksum import sealed, seed_for
from shardwire_protos.fetch import STILL_LOADING, pack_reply, parse_request, unpack_request
from shardwire_protos.methods import ERROR_METADATA, SERVICE
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog.datasets import Catalog
from shardwire_server.grpc.get import prepare_get
from shardwire_server.serving.fetch import Fetch
from shardwire_server.serving.memory import COPIES, Hold
from shardwire_server.serving.reads import LOADING_SECONDS, Reads, Reply
from shardwire_server.serving.stats import stats

# gRPC drops a call whose metadata exceeds 8 KiB, and the text is in it twice, escaped.
_LONGEST_ERROR_BYTES = 1500

_STATUS: dict[type[Exception], grpc.StatusCode] = {
    ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    AuthError: grpc.StatusCode.PERMISSION_DENIED,
    IndexError: grpc.StatusCode.OUT_OF_RANGE,
    DatasetChangedError: grpc.StatusCode.FAILED_PRECONDITION,
    CorruptDataError: grpc.StatusCode.DATA_LOSS,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}

_log = logging.getLogger(__name__)
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class Service:
    def __init__(
        self,
        catalog: Catalog,
        reads: Reads,
        totals: Callable[[], counters.Totals],
        lane_offer: Callable[[], bytes],
    ) -> None:
        self._catalog, self._reads = catalog, reads
        self._totals, self._lane_offer = totals, lane_offer
        self._intake = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def handler(self) -> grpc.GenericRpcHandler:
        """Routes the calls. Messages stay serialized, for checksums and fewer copies."""
        calls = {
            "Describe": self._describe,
            "Get": self._get,
            "Fetch": self._fetch,
            "Hint": self._hint,
            "Stats": self._stats,
        }
        return grpc.method_handlers_generic_handler(
            SERVICE, {name: self._handler(name, call) for name, call in calls.items()}
        )

    async def _describe(self, message: bytes, peer: str) -> Reply:
        request = parse_request(pb.DescribeRequest, message)
        datasets = [self._catalog.find(request.dataset)] if request.dataset else list(self._catalog)
        # Serialized messages laid end to end parse as one, with their lists joined.
        parts = [] if request.lane_only else [dataset.described for dataset in datasets]
        parts.append(self._lane_offer())
        cost = COPIES * sum(map(len, parts))
        while not (hold := await self._reads.replies.take(peer, cost, LOADING_SECONDS)):
            pass
        return Reply(sealed(b"".join(parts), seed_for(message)), hold)

    async def _get(self, message: bytes, peer: str) -> Reply:
        prepare = partial(prepare_get, self._catalog, message)
        while not (reply := await self._reads.answer(("Get", message), peer, prepare)):
            pass
        return reply

    async def _fetch(self, message: bytes, peer: str) -> Reply | bytes:
        arrived = time.monotonic()

        def prepare() -> tuple[int, Callable[[], bytes]]:
            fetch = Fetch(self._catalog, message, arrived)
            return fetch.select(), fetch.read

        reply = await self._reads.answer(("Fetch", message), peer, prepare)
        return reply or pack_reply(STILL_LOADING, seed_for(message))

    async def _hint(self, message: bytes, peer: str) -> Reply | bytes:
        answer = sealed(b"", seed_for(message))

        def prepare() -> tuple[int, Callable[[], bytes]]:
            request = unpack_request(message)
            self._catalog.find(request.dataset).hint(request)
            return len(answer), lambda: answer

        return await self._reads.answer(("Hint", message), peer, prepare) or answer

    async def _stats(self, message: bytes, peer: str) -> bytes:
        return sealed(stats(self._totals()).SerializeToString(), seed_for(message))

    def _handler(
        self, name: str, call: Callable[[bytes, str], Awaitable[Reply | bytes]]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Wraps a call so that a connection's requests are taken in one by one.

        Flow control holds back the rest. A unary handler looks the same on the wire, but would
        take in every request at once.
        """

        async def answer(_: object, context: _Context) -> bytes:
            peer, started = context.peer(), time.monotonic()
            message = b""
            release: Callable[[], None] | None = None
            hold: Hold | None = None

            def sent(_: object) -> None:
                self._reads.calls -= 1
                if release:
                    release()
                if hold:
                    self._reads.replies.release(hold)

            self._reads.calls += 1
            context.add_done_callback(sent)  # type: ignore[arg-type]
            try:
                async with self._intake.setdefault(peer, asyncio.Lock()):
                    message = await _request(context)
                    seconds = started + LOADING_SECONDS - time.monotonic()
                    while not (release := await self._reads.admit((name, message), peer, seconds)):
                        if name == "Fetch":
                            return pack_reply(STILL_LOADING, seed_for(message))
                        seconds = LOADING_SECONDS
                reply = await call(message, peer)
            except Exception as error:
                _report(error, message, context)
                return b""
            finally:
                counters.add_call(name, time.monotonic() - started)
            if isinstance(reply, bytes):
                return reply
            hold = reply.hold
            self._reads.replies.send(hold, peer, len(reply.message))
            return reply.message

        return grpc.stream_unary_rpc_method_handler(answer)


async def _request(context: _Context) -> bytes:
    message: object = await context.read()
    if not isinstance(message, bytes):
        raise ConfigError("The call has no request.")
    return message


def _report(error: Exception, request: bytes, context: _Context) -> None:
    """Turns an error into the call's gRPC status. This is the one place that does."""
    kind, text = type(error), str(error)
    if kind not in _STATUS:
        _log.exception("A call failed unexpectedly")
        kind, text = ShardwireError, f"The server failed with {kind.__name__}: {text}"
    text = text.encode(errors="replace")[:_LONGEST_ERROR_BYTES].decode(errors="ignore")
    counters.add(("errors", kind.__name__))
    _log.debug("Answered %s with %s: %s", context.peer(), kind.__name__, text)
    report = pb.Error(kind=kind.__name__, message=text)
    if isinstance(error, ShardwireError):
        report.MergeFrom(pb.Error(reason=error.reason, shard=error.shard, index=error.index))
    body = report.SerializeToString()
    # Not abort(), whose exception keeps the call's frames, and so its buffers, in a cycle.
    context.set_code(_STATUS.get(kind, grpc.StatusCode.INTERNAL))
    context.set_details(text)
    context.set_trailing_metadata([(ERROR_METADATA, sealed(body, seed_for(request)))])
