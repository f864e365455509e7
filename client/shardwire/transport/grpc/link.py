"""Calls one server over gRPC. The library's errors become ours here, and nowhere else."""

import re
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2

from shardwire.transport.call import Call, CredentialsError, NoAnswerError, reported_error
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address, split
from shardwire.transport.grpc import channels, handshake
from shardwire_core.errors import ShardwireError
from shardwire_core.text import one_line
from shardwire_protos import methods
from shardwire_protos.checksum import GarbledError, check_seal, seed_for
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Request, pack_request
from shardwire_protos.v1 import shardwire_pb2 as pb

_CLOSED = "the connection was closed"
_QUOTED_CHARACTERS = 200  # of what gRPC or a server says

_M = TypeVar("_M", bound=Message)


class GrpcLink:
    """Makes calls. Raises NoAnswerError, CredentialsError, or the error that the server reports."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._label, self._token, tls = str(address), credentials.token, credentials.tls
        server_name = tls.server_name or split(address.endpoint)[0] if tls else ""
        self._target = channels.Target(address.numeric, tls, server_name)

    def health(self, timeout: float) -> str:
        """Returns what the standard health service says, such as "serving"."""
        try:
            reply = channels.call(self._target, methods.HEALTH, b"", timeout, None)
            status = health_pb2.HealthCheckResponse.FromString(reply).status
        except (grpc.RpcError, DecodeError):
            return "down"
        return "serving" if status == health_pb2.HealthCheckResponse.SERVING else "not serving"

    def describe(self, dataset: str | None, timeout: float) -> list[Description]:
        request = pb.DescribeRequest(dataset=dataset or "")
        reply = self._first_call(methods.DESCRIBE, request, pb.DescribeResponse, timeout)
        try:
            return [Description.from_message(message) for message in reply.datasets]
        except ValueError:
            raise NoAnswerError("its reply is no description of datasets") from None

    def lane(self, timeout: float) -> pb.Lane:
        """Asks for the server's offer of its direct lane, which is empty if it has none."""
        request = pb.DescribeRequest(lane_only=True)
        return self._parsed_call(methods.DESCRIBE, request, pb.DescribeResponse, timeout).lane

    def stats(self, timeout: float) -> pb.StatsResponse:
        return self._first_call(methods.STATS, pb.StatsRequest(), pb.StatsResponse, timeout)

    def fetch(self, call: Call) -> Packed:
        """Asks until the records have loaded. The server keeps its read going meanwhile."""
        while True:
            packed = call.unpack(self._call(methods.FETCH, call.message, call.timeout))
            if packed.count or not call.keep_waiting():
                return packed

    def hint(self, request: Request, timeout: float) -> bool:
        """Says whether the hint arrived. A failure leaves the connection to the fetches."""
        try:
            channels.call(self._target, methods.HINT, pack_request(request), timeout, self._token)
        except (grpc.RpcError, ShardwireError):
            return False
        return True

    def close(self) -> None:
        channels.close(self._target)

    def _first_call(self, method: str, request: Message, kind: type[_M], timeout: float) -> _M:
        """Makes a call, and finds out whether TLS is the reason if the server hangs up."""
        tls, suspected = self._target.tls, False
        while True:
            try:
                return self._parsed_call(method, request, kind, timeout)
            except NoAnswerError as error:
                required = str(error) == _CLOSED and handshake.required(self._target.address)
                if not required or (tls and required == "tls"):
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

    def _parsed_call(self, method: str, request: Message, kind: type[_M], timeout: float) -> _M:
        message = request.SerializeToString()
        try:
            reply = self._call(method, message, timeout)
            check_seal(reply, seed_for(message))
            return kind.FromString(reply)
        except GarbledError as error:
            raise NoAnswerError(str(error)) from None
        except DecodeError:
            raise NoAnswerError(f"its reply is no {kind.__name__}") from None

    def _call(self, method: str, request: bytes, timeout: float) -> bytes:
        try:
            return channels.call(self._target, method, request, timeout, self._token)
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or error.code().name
            metadata: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        # Raised out here, an error has no RpcError as its context, which would not pickle.
        if (report := metadata.get(methods.ERROR_METADATA)) is not None:
            raise reported_error(report, seed_for(request), self._label)
        raise self._translate(code, details, timeout)

    def _translate(self, code: grpc.StatusCode, details: str, timeout: float) -> Exception:
        if code == grpc.StatusCode.UNAUTHENTICATED:
            hint = "" if self._token else " Pass token= or --token-file, or set SHARDWIRE_TOKEN."
            return self._refusal(one_line(details[:_QUOTED_CHARACTERS]) + hint)
        if refusal := handshake.client_refusal(details, self._target.server_name):
            return self._refusal(refusal)
        if code != grpc.StatusCode.UNAVAILABLE:
            # Perhaps a damaged header or window, which HTTP/2 remembers for the whole connection.
            self.close()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return NoAnswerError(f"no answer in {timeout:.3g} s")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return NoAnswerError("it is not a shardwire server")
        return NoAnswerError(_reason(details))


_REASONS = {
    "connection refused": "connection refused",
    "ping timeout|keepalive": "it stopped answering pings",
    "http1|settings frame": "it does not speak gRPC",
    "timed out|timeout": "connecting timed out",
    "socket closed|connection reset|broken pipe": _CLOSED,
}


def _reason(details: str) -> str:
    """Shortens gRPC's long account of a failure to its cause."""
    for pattern, reason in _REASONS.items():
        if re.search(pattern, details, re.IGNORECASE):
            return reason
    return one_line(" ".join(details.split())[:_QUOTED_CHARACTERS])
