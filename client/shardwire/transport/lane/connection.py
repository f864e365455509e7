"""One connection to a server's direct lane: a request at a time, in blocking calls.

A reply takes few system calls however many records it has, since after each this thread must
win the GIL back from the trainer. Large records are received straight into their own `bytes`.
"""

import errno
import os
import socket
import time
import weakref

from shardwire.transport.call import Call, NoAnswerError
from shardwire_core.buffers import many_empty_bytes
from shardwire_protos import lane
from shardwire_protos.checksum import (
    SEAL_BYTES,
    GarbledError,
    check_seal,
    record_hash,
    seal_by_record,
    seed_for,
)
from shardwire_protos.fetch import (
    STILL_LOADING,
    Packed,
    read_selection,
    unpack_head,
    unpack_tail,
)
from shardwire_protos.limits import MAX_REPLY_BYTES, MOST_VECTORS

# A server that is reading says so every second. This is as long as gRPC's pings take to notice.
SILENT_SECONDS = 5.0
_DIAL_SECONDS = 3.0
# Of large records, what is received at once and then hashed while it is in the CPU's cache.
_PORTION_BYTES = 1 << 20
# In the middle of a reply the kernel wakes this thread only once this much has arrived. Waking it
# for each packet costs both sides a seventh of their time.
_WAKE_BYTES = 1 << 20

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
        self._wake_bytes, self._silence = 1, SILENT_SECONDS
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
        request, asked, timeout, apart, keep_waiting = call
        self._deadline = time.monotonic() + timeout
        try:
            if (silence := silence_allowed(timeout)) != self._silence:
                lane.tune(self._socket, silence)
                self._silence = silence
            asking = lane.Kind.REQUEST_APART if apart else lane.Kind.REQUEST
            self._socket.sendall(lane.header(asking, len(request)) + request)
            while True:
                kind, size, head_size = lane.read_header(self._receive(lane.HEADER_BYTES))
                if kind != lane.Kind.WAIT:
                    break
                if not keep_waiting():
                    return read_selection(STILL_LOADING)
                self._deadline = time.monotonic() + timeout
            if size > MAX_REPLY_BYTES:
                raise GarbledError("its reply is too large")
            if kind == lane.Kind.DECLINED:
                if size:  # the request may have made no sense because it was damaged
                    check_seal(self._receive(size), seed_for(request))
                return None
            if apart and kind == lane.Kind.REPLY_APART:
                return self._receive_apart(size, head_size, asked, seed_for(request))
            if kind != lane.Kind.REPLY:
                raise GarbledError("its reply is of an unknown kind")
            if not (packed := call.unpack(self._receive(size))).count:
                raise GarbledError("its reply has no record")
            return packed
        except BlockingIOError:  # how the kernel's time limit shows
            raise self._silent() from None
        finally:
            self.used_at = time.monotonic()

    def _silent(self) -> NoAnswerError:
        """Makes the error for silence. A TimeoutError could also be a user's signal handler's."""
        return NoAnswerError(f"no answer in {self._silence:.3g} s")

    def _receive_apart(self, size: int, head_size: int, asked: int, seed: int) -> Packed:
        head = self._receive(head_size)
        count, sizes, start, data_size = unpack_head(head, asked)
        if not count or start != head_size or start + data_size + SEAL_BYTES > size:
            raise GarbledError("the parts of its reply do not add up")
        made, views = many_empty_bytes([*sizes.tolist(), size - start - data_size])
        tail, hashes = made[-1], list[int]()
        step = max(1, _PORTION_BYTES * count // size)
        following = size - start
        for at in range(0, count, step):
            portion = views[at : min(at + step, count)]
            wanted = portion if at + step < count else views[at:]
            following -= sum(map(len, wanted))
            self._receive_into(wanted, following)
            hashes += map(record_hash, portion)
        if seal_by_record(head, hashes, tail[:-SEAL_BYTES], seed) != tail[-SEAL_BYTES:]:
            raise GarbledError("its reply does not match the checksum")
        annex, timing = unpack_tail(tail)
        return Packed(count, sizes, b"", annex=annex, apart=made[:-1], timing=timing)

    def _receive(self, size: int) -> bytes:
        quietly = size > 2 * _WAKE_BYTES
        data = b"" if quietly else self._socket.recv(size, socket.MSG_WAITALL)
        if len(data) == size:
            return data
        [whole], [view] = many_empty_bytes([size])
        if quietly:
            self._receive_into([view[:-_WAKE_BYTES]], following=_WAKE_BYTES)
            self._receive_into([view[-_WAKE_BYTES:]])
        else:  # a signal or a slow link has cut the call short
            view[: len(data)] = data
            self._receive_into([view[len(data) :]])
        return whole

    def _receive_into(self, views: list[memoryview], following: int = 0) -> None:
        """Fills the views. `following` more bytes must be due, or the last would not wake us."""
        wake_bytes = max(1, min(_WAKE_BYTES, following))
        if wake_bytes != self._wake_bytes:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_bytes)
            self._wake_bytes = wake_bytes
        left = sum(map(len, views))
        while left:
            if time.monotonic() > self._deadline:
                raise self._silent()
            size = self._socket.recvmsg_into(views[:MOST_VECTORS], 0, socket.MSG_WAITALL)[0]
            if not size and any(views[:MOST_VECTORS]):
                raise ConnectionError(errno.ECONNRESET, "the connection was closed")
            if left := left - size:
                views = lane.after(views, size)


def _close_inherited() -> None:
    """Closes a forked child's copies, which would hide a connection's end from the server."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_inherited)
