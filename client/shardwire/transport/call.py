"""One Fetch call to one server, in the form that gRPC and the lane both take."""

from collections.abc import Callable
from typing import NamedTuple

from shardwire_protos.checksum import check_seal, seed_for
from shardwire_protos.fetch import Packed, unpack_reply


class Call(NamedTuple):
    """Either link's `fetch` raises NoAnswerError on silence, and GarbledError on damage."""

    message: bytes
    asked: int  # records
    timeout: float  # seconds, counted anew whenever the server says that it is still loading
    apart: bool  # whether each record may arrive in a buffer of its own
    # Called each second while the server is loading. False ends the call with no records.
    keep_waiting: Callable[[], bool]

    def unpack(self, reply: bytes) -> Packed:
        check_seal(reply, seed_for(self.message))
        return unpack_reply(reply, self.asked)
