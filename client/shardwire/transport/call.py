"""Defines what gRPC and the lane share: a Fetch call, and the ways in which a call fails."""

from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from shardwire_core.errors import (
    AuthError,
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
    error_named,
)
from shardwire_core.text import one_line
from shardwire_protos.checksum import GarbledError, check_seal, seed_for
from shardwire_protos.fetch import Packed, unpack_reply
from shardwire_protos.v1 import shardwire_pb2 as pb


class Call(NamedTuple):
    """A request for either link, which raises NoAnswerError on silence, GarbledError on damage."""

    message: bytes
    asked: int  # records
    timeout: float  # seconds, counted anew whenever the server says that it is still loading
    apart: bool  # whether each record may arrive in a buffer of its own
    # Called each second while the server is loading. False ends the call with no records.
    keep_waiting: Callable[[], bool]

    def unpack(self, reply: bytes) -> Packed:
        check_seal(reply, seed_for(self.message))
        return unpack_reply(reply, self.asked)


class NoAnswerError(UnavailableError):
    """The server gave no answer, or has none to give now. Its text is the bare cause."""

    def __init__(self, cause: str, reported: bool = False) -> None:
        super().__init__(cause)
        self.reported = reported  # by the server itself, which is therefore up


class CredentialsError(AuthError):
    """This client and a server do not accept each other. Unlike a store's refusal, it is final."""

    reason = "credentials"


def lacks_dataset(error: ShardwireError) -> bool:
    """Says whether an answer to Describe is from a server that is up, but lacks the dataset."""
    reasons = ConfigError | CorruptDataError | DatasetChangedError | AuthError
    return isinstance(error, reasons) and not isinstance(error, CredentialsError)


def reported_error(message: bytes, seed: int, server: str) -> Exception:
    """Rebuilds the error that a serialized Error reports. Raises GarbledError."""
    check_seal(message, seed)
    try:
        reported = pb.Error.FromString(message)
    except DecodeError:
        raise GarbledError("its report of an error cannot be read") from None
    text = one_line(reported.message)
    if reported.kind == UnavailableError.__name__:
        return NoAnswerError(text.rstrip("."), reported=True)
    # Its index counts within the shard. The caller is told the index that it asked for.
    return error_named(reported.kind, f"{server}: {text}", reported.reason, reported.shard or None)
