"""Calls to one server over gRPC. The library's errors become ours here, and nowhere else."""

import re
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2

from shardwire.transport.credentials import Credentials
from shardwire.transport.failures import CredentialsError, NoAnswerError, reported_error
from shardwire.transport.grpc import channels, handshake
from shardwire.transport.lookup import Address
from shardwire_core.errors import ShardwireError
from shardwire_core.text import one_line
from shardwire_protos import methods
from shardwire_protos.checksum import GarbledError, check_seal, seed_for
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, unpack_reply
from shardwire_protos.v1 import shardwire_pb2 as pb

_CLOSED = "the connection was closed"
_QUOTED_CHARACTERS = 200  # of what gRPC or a server says

_M = TypeVar("_M", bound=Message)


class GrpcLink:
    """Raises NoAnswerError, CredentialsError, or the error that the server reports."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._label, self._token, tls = str(address), credentials.token, credentials.tls
        server_name = tls.server_name or address.host if tls else ""
        self._target = channels.Target(address.numeric, tls, server_name)

    def health(self, timeout: float) -> str:
        """What the standard health service says, such as "serving"."""
        try:
            reply = channels.call(self._target, methods.HEALTH, b"", timeout, None)
            status = health_pb2.HealthCheckResponse.FromString(reply).status
        except (grpc.RpcError, DecodeError):
            return "down"
        return "serving" if status == health_pb2.HealthCheckResponse.SERVING else "not serving"

    def describe(self, dataset: str | None, timeout: float) -> list[Description]:
        request = pb.DescribeRequest(dataset=dataset or "").SerializeToString()
        reply = self._first_call(methods.DESCRIBE, request, timeout)
        try:
            datasets = pb.DescribeResponse.FromString(reply).datasets
            return [Description.from_message(message) for message in datasets]
        except (DecodeError, ValueError):
            raise NoAnswerError("its reply is no description of datasets", garbled=True) from None

    def lane(self, timeout: float) -> pb.Lane:
        """The server's offer of its direct lane, which is empty if it has none."""
        request = pb.DescribeRequest(lane_only=True).SerializeToString()
        return _parsed(pb.DescribeResponse, self._call(methods.DESCRIBE, request, timeout)).lane

    def fetch(self, request: bytes, asked: int, timeout: float) -> Packed:
        reply = self._call(methods.FETCH, request, timeout)
        try:
            return unpack_reply(reply, asked)
        except GarbledError as error:
            raise NoAnswerError(str(error), garbled=True) from None

    def stats(self, timeout: float) -> pb.StatsResponse:
        return _parsed(pb.StatsResponse, self._first_call(methods.STATS, b"", timeout))

    def close(self) -> None:
        channels.close(self._target)

    def _first_call(self, method: str, request: bytes, timeout: float) -> bytes:
        """A call that also finds out why a server hangs up on it."""
        tls, suspected = self._target.tls, False
        while True:
            try:
                return self._call(method, request, timeout)
            except NoAnswerError as error:
                demand = str(error) == _CLOSED and handshake.demands(self._target.address)
                if not demand or (tls and demand == "tls"):
                    raise
            if tls is None:
                raise self._refusal(
                    "The server demands TLS; pass tls= or --tls-ca, or set SHARDWIRE_TLS_CA."
                )
            if tls.cert is None:
                raise self._refusal("The server demands a client certificate, but none was given.")
            if suspected:  # once could be a server that was restarting
                raise self._refusal(
                    "The server refused the client certificate; has it expired, or is it from "
                    "another CA?"
                )
            suspected = True
            self.close()

    def _refusal(self, sentence: str) -> ShardwireError:
        self.close()  # or gRPC would go on shaking hands in the background
        return CredentialsError(f"{self._label}: {sentence}")

    def _call(self, method: str, request: bytes, timeout: float) -> bytes:
        seed = seed_for(request)
        try:
            try:
                reply = channels.call(self._target, method, request, timeout, self._token)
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
                return reported_error(value, seed, self._label)  # type: ignore[has-type]
        code, details = error.code(), error.details() or error.code().name
        if code == grpc.StatusCode.UNAUTHENTICATED:
            hint = "" if self._token else " Pass token= or --token-file, or set SHARDWIRE_TOKEN."
            return self._refusal(one_line(details[:_QUOTED_CHARACTERS]) + hint)
        if objection := handshake.objection(details, self._target.server_name):
            return self._refusal(objection)
        if code != grpc.StatusCode.UNAVAILABLE:
            # Perhaps a damaged header or window, which HTTP/2 remembers for the whole connection.
            self.close()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return NoAnswerError(f"no answer in {timeout:.3g} s")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return NoAnswerError("it is not a shardwire server, or too old for this call")
        return NoAnswerError(_reason(details))


def _parsed(kind: type[_M], reply: bytes) -> _M:
    try:
        return kind.FromString(reply)
    except DecodeError:
        raise NoAnswerError(f"its reply is no {kind.__name__}", garbled=True) from None


_REASONS = {
    "connection refused": "connection refused",
    "ping timeout|keepalive": "it stopped answering pings",
    "http1|settings frame": "it does not speak gRPC",
    "timed out|timeout": "connecting timed out",
    "socket closed|connection reset|broken pipe": _CLOSED,
}


def _reason(details: str) -> str:
    """The gist of gRPC's long account."""
    for pattern, reason in _REASONS.items():
        if re.search(pattern, details, re.IGNORECASE):
            return reason
    return one_line(" ".join(details.split())[:_QUOTED_CHARACTERS])
