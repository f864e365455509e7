"""Calls to one server over gRPC. The library's errors become ours here, and nowhere else."""

import re

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from shardwire.transport import channels
from shardwire_protos import methods
from shardwire_protos.checksum import GarbledError, check_seal, seed_for
from shardwire_protos.description import Description
from shardwire_protos.errors import UnavailableError, error_named
from shardwire_protos.packing import Packed, Request, pack_request, unpack_reply
from shardwire_protos.v1 import shardwire_pb2 as pb


class NoAnswerError(UnavailableError):
    """The server gave no intact answer, or has none to give now. Its text is the bare reason."""

    def __init__(self, reason: str, garbled: bool = False, reported: bool = False) -> None:
        super().__init__(reason)
        self.garbled = garbled
        self.reported = reported  # by the server itself, which is therefore up


class GrpcLink:
    """Raises NoAnswerError, or the error that the server reports."""

    def __init__(self, endpoint: str, label: str | None = None) -> None:
        self.endpoint = endpoint
        self._label = label or endpoint

    def health(self, timeout: float) -> str:
        """What the standard health service says, such as "serving"."""
        try:
            reply = channels.call(self.endpoint, methods.HEALTH, b"", timeout)
            status = health_pb2.HealthCheckResponse.FromString(reply).status
        except (grpc.RpcError, DecodeError):
            return "down"
        return "serving" if status == health_pb2.HealthCheckResponse.SERVING else "not serving"

    def describe(self, dataset: str | None, timeout: float) -> list[Description]:
        request = pb.DescribeRequest(dataset=dataset or "").SerializeToString()
        reply = self._call(methods.DESCRIBE, request, timeout)
        try:
            datasets = pb.DescribeResponse.FromString(reply).datasets
            return [Description.from_message(message) for message in datasets]
        except (DecodeError, ValueError):
            raise NoAnswerError("its reply is no description of datasets", garbled=True) from None

    def fetch(self, request: Request, timeout: float) -> Packed:
        reply = self._call(methods.FETCH, pack_request(request), timeout)
        try:
            return unpack_reply(reply, len(request.indices))
        except GarbledError as error:
            raise NoAnswerError(str(error), garbled=True) from None

    def close(self) -> None:
        channels.close(self.endpoint)

    def _call(self, method: str, request: bytes, timeout: float) -> bytes:
        seed = seed_for(request)
        try:
            try:
                reply = channels.call(self.endpoint, method, request, timeout)
            except grpc.RpcError as error:
                failure = self._translate(error, seed, timeout)
            else:
                check_seal(reply, seed)
                return reply
        except GarbledError as error:
            failure = NoAnswerError(str(error), garbled=True)
        raise failure  # out here it has no RpcError as its context, which would not pickle

    def _translate(self, error: grpc.RpcError, seed: int, timeout: float) -> Exception:
        for key, value in error.trailing_metadata() or ():  # type: ignore[misc]
            if key == methods.ERROR_METADATA:  # type: ignore[has-type]
                check_seal(value, seed)  # type: ignore[has-type]
                reported = pb.Error.FromString(value)  # type: ignore[has-type]
                if reported.kind == UnavailableError.__name__:
                    return NoAnswerError(reported.message.rstrip("."), reported=True)
                return error_named(reported.kind, f"{self._label}: {reported.message}")
        code = error.code()
        if code != grpc.StatusCode.UNAVAILABLE:
            # Perhaps a damaged header or window, which HTTP/2 remembers for the whole connection.
            self.close()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return NoAnswerError(f"no answer in {timeout:.3g} s")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return NoAnswerError("it is not a shardwire server")
        return NoAnswerError(_reason(error.details() or code.name))


_REASONS = {
    "connection refused": "connection refused",
    "ping timeout|keepalive": "it stopped answering pings",
    "http1|settings frame": "it does not speak gRPC",
    "timed out|timeout": "connecting timed out",
    "socket closed|connection reset|broken pipe": "the connection was closed",
}


def _reason(details: str) -> str:
    """The gist of gRPC's long account."""
    for pattern, reason in _REASONS.items():
        if re.search(pattern, details, re.IGNORECASE):
            return reason
    return " ".join(details.split())[:200]
