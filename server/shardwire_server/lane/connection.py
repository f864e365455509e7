"""Answers one connection of the lane, on a thread of its own that blocks on disk and socket alike.

It shares the memory limits of gRPC's calls, but never queues for memory: it declines instead.
"""

import contextlib
import logging
import select
import socket
import sys
import threading
import time

from shardwire_core import counters
from shardwire_core.errors import ShardwireError, UnavailableError
from shardwire_protos import lane
from shardwire_protos.checksum import GarbledError, sealed, seed_for
from shardwire_server.catalog.datasets import Catalog
from shardwire_server.lane.send_queue import SendQueue
from shardwire_server.serving.fetch import SEND_BUFFER_BYTES, Fetch
from shardwire_server.serving.reads import LOADING_SECONDS, STUCK_SECONDS, Reads, request_cost

# The kernel takes only this much that it cannot send yet, so that it stays in the CPU's cache.
_UNSENT_BYTES = 256 << 10
_TCP_NOTSENT_LOWAT = 25 if sys.platform == "linux" else 0x201  # conda's Python has no name for it

_HELLO, _WAIT, _DECLINED = map(lane.header, (lane.Kind.HELLO, lane.Kind.WAIT, lane.Kind.DECLINED))
_log = logging.getLogger(__name__)


class Connection:
    def __init__(
        self, client: socket.socket, peer: str, catalog: Catalog, reads: Reads, queue: SendQueue
    ) -> None:
        self._socket, self._peer = client, peer
        self._catalog, self._reads, self._queue = catalog, reads, queue
        self._lock = threading.Lock()  # so that no WAIT lands within a reply
        self._reading_since: float | None = None
        self._waits = 0
        self._finishing = self.busy = self.ended = False

    def serve(self) -> None:
        try:
            lane.tune(self._socket, lane.IDLE_SECONDS)
            self._socket.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            self._socket.sendall(_HELLO)
            while not self._finishing:
                kind, size, _ = lane.read_header(self._receive(lane.HEADER_BYTES))
                if kind != lane.Kind.REQUEST or size > lane.MAX_REQUEST_FRAME_BYTES:
                    break
                self.busy = True
                self._answer(size)
                self.busy = False
        except (OSError, GarbledError, ShardwireError) as error:
            _log.debug("The connection %s has ended: %s", self._peer, error)
        finally:
            with self._lock:
                self._socket.close()
                self._reading_since, self.busy, self.ended = None, False, True

    def send_wait_if_due(self) -> None:
        """Tells the client each second that its records are still being read. It never blocks."""
        with self._lock, contextlib.suppress(OSError):
            if self._reading_since is None:
                return
            seconds = time.monotonic() - self._reading_since
            if seconds > (self._waits + 1) * LOADING_SECONDS:
                self._waits += 1
                if seconds > STUCK_SECONDS or (
                    self._has_room() and self._socket.send(_WAIT, socket.MSG_DONTWAIT) < len(_WAIT)
                ):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def finish(self) -> None:
        """Ends the connection after the call that is running, if there is one."""
        self._finishing = True
        with self._lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _answer(self, size: int) -> None:
        started, requests = time.monotonic(), self._reads.requests
        if not (hold := requests.budget.take(self._peer, request_cost(size))):
            while size:
                size -= len(self._receive(min(size, 1 << 14)))
            self._socket.sendall(_DECLINED)
            return
        try:
            message = self._receive(size)
            self._waits, self._reading_since = 0, started
            if self._fetch(message, started):
                counters.add_call("Fetch", time.monotonic() - started)
            else:
                self._stop_waiting()
                seal = sealed(b"", seed_for(message))
                self._socket.sendall(lane.header(lane.Kind.DECLINED, len(seal)) + seal)
        finally:
            requests.release_from_thread(hold)

    def _fetch(self, message: bytes, arrived: float) -> bool:
        """Returns False if nothing was sent. gRPC then meets the same obstacle, and handles it."""
        replies = self._reads.replies
        with contextlib.ExitStack() as stack:
            try:
                fetch = Fetch(self._catalog, message, arrived, direct=True)
                stack.enter_context(self._queue.slot(fetch.dataset.likely_size(fetch.request)))
                memory = self._select(fetch)
                if replies.budget.oversized(memory):  # these go one at a time, so they must queue
                    return False
                if not (hold := replies.budget.take(self._peer, memory)):
                    return False
                stack.callback(replies.release_from_thread, hold)
                body = None if fetch.in_place else fetch.read()
            except Exception:
                return False
            self._stop_waiting()
            size, head_size = fetch.sizes()
            # Dropping a client that holds little more than the buffer would free next to nothing.
            if body or memory > 2 * SEND_BUFFER_BYTES:
                replies.budget.send(hold, self._peer, size, time.monotonic(), cost=memory)
            header = lane.header(lane.Kind.REPLY, size, head_size)
            if body:
                self._send(header, body)
            else:
                self._socket.sendall(header)
                self._socket.sendall(fetch.send_in_place(self._socket.fileno()))
            return True

    def _select(self, fetch: Fetch) -> int:
        if not self._reads.lane_selects.acquire(timeout=LOADING_SECONDS):
            raise UnavailableError("Too many reads are under way.")
        try:
            return fetch.select()
        finally:
            self._reads.lane_selects.release()

    def _stop_waiting(self) -> None:
        with self._lock:
            self._reading_since = None

    def _has_room(self) -> bool:
        """Says whether a send would return at once. macOS ignores MSG_DONTWAIT."""
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def _send(self, header: bytes, body: bytes) -> None:
        sent = self._socket.sendmsg([header, body])
        for rest in header[sent:], memoryview(body)[max(0, sent - len(header)) :]:
            if rest:
                self._socket.sendall(rest)

    def _receive(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            raise ConnectionError("it was closed, or is idle")
        return data
