"""Fetches from one server over its direct lane, whenever a connection to it stands ready.

No fetch ever waits for the lane. One that finds no idle connection takes gRPC, and has one more
dialled in the background. So a lane that a firewall hides costs nothing.
"""

import threading
import time

from shardwire.transport.call import Call, NoAnswerError
from shardwire.transport.endpoints import split
from shardwire.transport.grpc.link import GrpcLink
from shardwire.transport.lane.connection import LaneSocket
from shardwire_core.errors import ShardwireError
from shardwire_core.threads import submit, to_server
from shardwire_protos import lane
from shardwire_protos.checksum import GarbledError
from shardwire_protos.fetch import Packed
from shardwire_protos.v1 import shardwire_pb2 as pb

# Enough for ten streams. Further fetches at the same time take gRPC.
_MOST_CONNECTIONS = 32
_OFFER_SECONDS = 5.0
# An offer is used again for this long, since asking for one waits in line with gRPC's fetches.
_FRESH_SECONDS = lane.TICKET_SECONDS / 2
# Well before the server closes an idle connection, which a fetch would take for a failure.
_IDLE_SECONDS = lane.IDLE_SECONDS * 2 / 3
# After a failure the lane is left alone for this long, doubling.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 60.0


class LaneLink:
    """Pools connections to a lane, which is at `port` if a proxy or a mapping has moved it."""

    def __init__(self, grpc: GrpcLink, address: str, port: int | None) -> None:
        self._grpc, self._port = grpc, port
        self._host, self._grpc_port = split(address)
        self._group = to_server(address)
        self._lock = threading.Lock()
        self._idle: list[LaneSocket] = []
        self._busy: set[LaneSocket] = set()
        self._missing = 0  # connections that are yet to be dialled
        self._dial_from = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self._closings = 0
        self._offer, self._offer_until = pb.Lane(), 0.0

    def fetch(self, call: Call) -> Packed | None:
        """Returns the reply, or None if gRPC is to be asked instead."""
        if len(call.message) > lane.MAX_REQUEST_FRAME_BYTES or not (connection := self._take()):
            return None
        reusable = False
        try:
            packed = connection.fetch(call)
            reusable = packed is None or packed.count > 0  # or its reply is still to come
            return packed
        except (NoAnswerError, GarbledError):
            self._fail()
            raise
        except OSError as error:
            if error.errno is None:  # not the socket's, but a signal handler's
                raise
            self._fail()
            return None
        finally:
            self._give_back(connection, reusable)

    def close(self) -> None:
        """Drops the connections, each once its call has ended."""
        with self._lock:
            idle, self._idle, self._busy = self._idle, [], set()
            self._closings, self._offer_until = self._closings + 1, 0.0
        for connection in idle:
            connection.close()

    def _take(self) -> LaneSocket | None:
        now = time.monotonic()
        with self._lock:
            while self._idle and now - self._idle[0].used_at > _IDLE_SECONDS:
                self._idle.pop(0).close()
            if self._idle:
                self._busy.add(connection := self._idle.pop())
                return connection
            if now < self._dial_from or len(self._busy) + self._missing >= _MOST_CONNECTIONS:
                return None
            self._missing += 1
            if self._missing > 1:
                return None
        submit(self._group, self._dial_missing)
        return None

    def _give_back(self, connection: LaneSocket, reusable: bool) -> None:
        with self._lock:
            if reusable and connection in self._busy:
                self._idle.append(connection)
                self._pause = _FIRST_PAUSE_SECONDS
            else:
                connection.close()
            self._busy.discard(connection)

    def _dial_missing(self) -> None:
        """Dials one after another, so that a lane which does not answer is tried only once."""
        missing = True
        while missing:
            closings, connection = self._closings, None
            try:
                connection = self._dial()
            except (ShardwireError, GarbledError, OSError):
                pass
            finally:
                with self._lock:
                    # After a `close` it is dropped, and so closed.
                    if connection and closings == self._closings:
                        self._idle.append(connection)
                        self._missing -= 1
                    else:
                        self._missing = 0
                    if connection is None:
                        self._back_off()
                    missing = self._missing > 0

    def _dial(self) -> LaneSocket | None:
        if (now := time.monotonic()) >= self._offer_until:
            self._offer, self._offer_until = self._grpc.lane(_OFFER_SECONDS), now + _FRESH_SECONDS
        offer = self._offer
        # A proxy is there for a reason, and another port of its host may be anybody's.
        port = self._port or (offer.port if offer.grpc_port == self._grpc_port else 0)
        if len(offer.ticket) == lane.TICKET_BYTES and 0 < port < 1 << 16:
            return LaneSocket(self._host, port, offer.ticket)
        return None

    def _fail(self) -> None:
        self.close()  # the other connections have most likely met the same fate
        with self._lock:
            if time.monotonic() >= self._dial_from:  # or another fetch has just backed off
                self._back_off()

    def _back_off(self) -> None:
        self._offer_until = 0.0  # a server that has restarted has other tickets
        self._dial_from = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
