"""Admits connections to the lane, and watches over them. All of this runs on the event loop.

A connection costs a thread only once it has shown a ticket. One that finds the lane full is closed,
and its client stays with gRPC.
"""

import asyncio
import contextlib
import resource
import socket
import threading

from shardwire_protos import lane
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog.datasets import Catalog
from shardwire_server.config.settings import Settings
from shardwire_server.lane.connection import Connection
from shardwire_server.lane.send_queue import SendQueue
from shardwire_server.serving import auth, connections
from shardwire_server.serving.reads import Reads

_MOST_CONNECTIONS = 512
# Of connections that have yet to show a ticket. The oldest makes way, so they block nobody.
_MOST_GREETINGS = 64
_HELLO_SECONDS = 5.0
_WATCH_SECONDS = 0.25

_HELLO = lane.header(lane.Kind.HELLO, lane.TICKET_BYTES)


class Lane:
    def __init__(
        self, sockets: list[socket.socket], catalog: Catalog, reads: Reads, settings: Settings
    ) -> None:
        self._sockets, self._catalog, self._reads = sockets, catalog, reads
        self._settings, self._secret = settings, settings.lane_secret
        self._queue = SendQueue()
        self._connections: set[Connection] = set()
        self._greetings: dict[asyncio.Task[None], None] = {}
        # gRPC, which can do everything, must not run out of descriptors for the lane's sake.
        self._limit = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._accepting = [asyncio.create_task(self._accept(each)) for each in self._sockets]
        self._watching = asyncio.create_task(self._watch())

    @property
    def calls(self) -> int:
        return sum(connection.busy for connection in self._connections)

    def offer(self) -> bytes:
        """Returns a serialized DescribeResponse with a new ticket."""
        settings, ticket = self._settings, lane.issue_ticket(self._secret)
        offer = pb.Lane(port=settings.direct_port, ticket=ticket, grpc_port=settings.port)
        return pb.DescribeResponse(lane=offer).SerializeToString()

    async def close(self) -> None:
        """Takes no more connections or requests. Running calls go on."""
        for task in (tasks := [*self._accepting, *self._greetings]):
            task.cancel()
        await asyncio.wait(tasks)
        for listener in self._sockets:
            listener.close()
        for connection in self._connections:
            connection.finish()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                client, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, or the client has already left
                await asyncio.sleep(_WATCH_SECONDS)
                continue
            if len(self._greetings) >= _MOST_GREETINGS:
                del self._greetings[oldest := next(iter(self._greetings))]
                oldest.cancel()
            peer = connections.address(address[0].removeprefix("::ffff:"), address[1])
            greeting = asyncio.create_task(self._greet(client, f"lane:{peer}"))
            greeting.add_done_callback(lambda task: self._greetings.pop(task, None))
            self._greetings[greeting] = None
            await asyncio.sleep(0)  # so that it owns its socket before it can be cancelled

    async def _greet(self, client: socket.socket, peer: str) -> None:
        with client, contextlib.suppress(OSError, RuntimeError):  # a time-out, or no more threads
            hello, size = b"", len(_HELLO) + lane.TICKET_BYTES
            async with asyncio.timeout(_HELLO_SECONDS):
                while len(hello) < size:
                    more = await asyncio.get_running_loop().sock_recv(client, size - len(hello))
                    if not more or not _HELLO.startswith((hello := hello + more)[: len(_HELLO)]):
                        return
            if refusal := self._refusal(client, hello[len(_HELLO) :]):
                auth.note_refusal(peer, refusal)
            elif len(self._connections) < self._limit:
                connection = Connection(client.dup(), peer, self._catalog, self._reads, self._queue)
                threading.Thread(
                    target=connection.serve, name="shardwire-lane", daemon=True
                ).start()
                self._connections.add(connection)

    def _refusal(self, client: socket.socket, ticket: bytes) -> str | None:
        if not lane.is_valid_ticket(self._secret, ticket):
            return "Its ticket is not valid."
        ends = client.getpeername()[:2], [client.getsockname()[:2]]
        return auth.user_refusal(self._settings.guard, *ends)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._connections = {each for each in self._connections if not each.ended}
            for connection in self._connections:
                connection.send_wait_if_due()
