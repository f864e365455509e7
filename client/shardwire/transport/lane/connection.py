"""One connection to a server's direct lane: a request at a time, in blocking calls.

A reply takes few calls however many records it has, since after each this thread must win the GIL
back from the trainer. Large records are received straight into their own `bytes`.
"""

import errno
import os
import socket
import time
import weakref

import numpy as np

from shardwire.transport.call import Call, NoAnswerError
from shardwire_core.arrays import Ints
from shardwire_core.native import _loops
from shardwire_protos import lane
from shardwire_protos.checksum import SEAL_BYTES, GarbledError, check_digest, check_seal, seed_for
from shardwire_protos.fetch import (
    STILL_LOADING,
    Packed,
    read_selection,
    unpack_head,
    unpack_reply,
    unpack_tail,
)
from shardwire_protos.limits import MAX_REPLY_BYTES

# A server that is reading says so every second. This is as long as gRPC's pings take to notice.
SILENT_SECONDS = 5.0
_DIAL_SECONDS = 3.0
# A reply up to this size is hashed once it is here. For more, xxhash would let go of the GIL.
_SMALL_BYTES = 64 << 10
# From this mean size on, records arrive in their own `bytes`. Smaller ones are cut out later.
_APART_BYTES = 2 << 10
_SIZE_BYTES = 4  # of each record, in a reply's head

_open: "weakref.WeakSet[LaneSocket]" = weakref.WeakSet()


def silence_allowed(timeout: float) -> float:
    """Returns how long a call may hear nothing. A short `timeout` keeps time for gRPC."""
    return min(SILENT_SECONDS, 0.8 * timeout)


class LaneSocket:
    """Dials a lane. Raises NoAnswerError, GarbledError, or a numbered OSError if it is closed."""

    def __init__(self, host: str, port: int, ticket: bytes) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.close = weakref.finalize(self, self._socket.close)
        self.close.atexit = False  # threads may still be in a call
        _open.add(self)
        self._silence = SILENT_SECONDS
        self.used_at = self._deadline = time.monotonic() + _DIAL_SECONDS
        try:
            self._socket.settimeout(_DIAL_SECONDS)
            self._socket.connect((host, port))
            lane.tune(self._socket, SILENT_SECONDS)
            self._socket.sendall(lane.header(lane.Kind.HELLO, len(ticket)) + ticket)
            if self._receive(lane.HEADER_BYTES) != lane.header(lane.Kind.HELLO):
                raise GarbledError("it is not a shardwire lane")
        except BaseException:
            self.close()
            raise

    def fetch(self, call: Call) -> Packed | None:
        """Sends one request and returns its reply, or None if the server declines."""
        request, timeout = call.message, call.timeout
        self._deadline = time.monotonic() + timeout
        try:
            if (silence := silence_allowed(timeout)) != self._silence:
                lane.tune(self._socket, silence)
                self._silence = silence
            self._socket.sendall(lane.header(lane.Kind.REQUEST, len(request)) + request)
            while True:
                kind, size, head_size = lane.read_header(self._receive(lane.HEADER_BYTES))
                if kind != lane.Kind.WAIT:
                    break
                if not call.keep_waiting():
                    return read_selection(STILL_LOADING)
                self._deadline = time.monotonic() + timeout
            if size > MAX_REPLY_BYTES:
                raise GarbledError("its reply is too large")
            if kind == lane.Kind.DECLINED:
                if size:  # the request may have made no sense because it was damaged
                    check_seal(self._receive(size), seed_for(request))
                return None
            if kind != lane.Kind.REPLY:
                raise GarbledError("its reply is of an unknown kind")
            if not (packed := self._receive_reply(call, size, head_size)).count:
                raise GarbledError("its reply has no record")
            return packed
        except BlockingIOError:  # how the kernel's time limit shows
            raise self._silent() from None
        finally:
            self.used_at = time.monotonic()

    def _silent(self) -> NoAnswerError:
        """Makes the error for silence. A TimeoutError could also be a user's signal handler's."""
        return NoAnswerError(f"no answer in {self._silence:.3g} s")

    def _receive_reply(self, call: Call, size: int, head_size: int) -> Packed:
        if size <= _SMALL_BYTES:
            return call.unpack(self._receive(size))
        if not call.apart or size * _SIZE_BYTES < head_size * _APART_BYTES:
            [reply] = self._receive_sealed(call, b"", np.array([size]))
            return unpack_reply(reply, call.asked)
        head = self._receive(head_size)
        count, sizes, start, data_size = unpack_head(head, call.asked)
        if start != head_size or start + data_size + SEAL_BYTES > size:
            raise GarbledError("the parts of its reply do not add up")
        records = self._receive_sealed(call, head, np.append(sizes, size - start - data_size))
        annex, timing = unpack_tail(records.pop())
        return Packed(count, sizes, b"", annex=annex, apart=records, timing=timing)

    def _receive_sealed(self, call: Call, head: bytes, sizes: Ints) -> list[bytes]:
        """Receives the rest of a reply in pieces of these sizes, and checks its seal."""
        seed, seconds = seed_for(call.message), self._deadline - time.monotonic()
        pieces, digest = _loops.receive(
            self._socket.fileno(), sizes, head, SEAL_BYTES, seed, seconds
        )
        check_digest(pieces[-1], digest)
        return pieces

    def _receive(self, size: int) -> bytes:
        pieces: list[bytes] = []
        while size:  # a signal or a slow link may cut a call short
            if pieces and time.monotonic() > self._deadline:
                raise self._silent()
            if not (piece := self._socket.recv(size, socket.MSG_WAITALL)):
                raise ConnectionError(errno.ECONNRESET, "the connection was closed")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


def _close_inherited() -> None:
    """Closes a forked child's copies, which would hide a connection's end from the server."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_inherited)
