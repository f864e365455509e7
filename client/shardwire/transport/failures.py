"""Defines the failures of a call that the code above a link must tell apart."""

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
from shardwire_protos.checksum import GarbledError, check_seal
from shardwire_protos.v1 import shardwire_pb2 as pb


class NoAnswerError(UnavailableError):
    """The server gave no answer, or has none to give now. Its text is the bare cause."""

    def __init__(self, cause: str, reported: bool = False) -> None:
        super().__init__(cause)
        self.reported = reported  # by the server itself, which is therefore up


class CredentialsError(AuthError):
    """This client and a server do not accept each other. Unlike a store's refusal, it is final."""

    reason = "credentials"


def lacks_dataset(error: ShardwireError) -> bool:
    """Whether this answer to Describe is from a server that is up, but has no such dataset open."""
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
