"""Starts SeaweedFS on a loopback port, and puts it a round trip away.

Processes that start meanwhile inherit dummy keys and the distant endpoint in place of the user's
`AWS_*` variables, so no client can reach another store.
"""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

from benchmarks import harness
from benchmarks.trainer import ROUND_TRIP_SECONDS

if TYPE_CHECKING:
    from support.stores import Store

CHUNK_BYTES = 256 << 10


@dataclass(frozen=True)
class DistantStore:
    near: "Store"  # the same store with no delay, for filling it
    endpoint: str  # for reads only
    requests: Callable[[], int]  # how many have gone through `endpoint`

    @property
    def options(self) -> dict[str, object]:
        """What shardwire needs to read through `endpoint`."""
        return {**self.near.options, "endpoint_url": self.endpoint}


@contextlib.contextmanager
def distant() -> Iterator[DistantStore]:
    try:
        from support import stores
    except ImportError as error:
        raise harness.MissingToolError(f"{error}; use `make bench`.") from None
    if stores.find_weed() is None:
        raise harness.MissingToolError(stores.NO_WEED)
    with stores.seaweed() as near, harness.spawned(far_away, near.endpoint) as proxy:
        endpoint = proxy()[0]
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with mock.patch.dict(os.environ, others | stores.environment(endpoint), clear=True):
            yield DistantStore(near, endpoint, lambda: proxy()[1])


@contextlib.contextmanager
def far_away(endpoint: str) -> Iterator[Callable[[], tuple[str, int]]]:
    """A proxy that holds each request for a round trip. Yields its endpoint and their count."""
    port, requests = int(endpoint.rpartition(":")[2]), 0

    async def relay(near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        nonlocal requests
        far_in, far_out = await asyncio.open_connection(harness.HOST, port, limit=CHUNK_BYTES)
        replies = asyncio.create_task(pass_on(far_in, near_out))
        with contextlib.suppress(EOFError, OSError), contextlib.closing(far_out):
            while request := await near_in.readuntil(b"\r\n\r\n"):  # no read has a body
                requests += 1
                await asyncio.sleep(ROUND_TRIP_SECONDS)
                far_out.write(request)
        await replies

    async def pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while chunk := await source.read(CHUNK_BYTES):
                sink.write(chunk)
                await sink.drain()

    async def serve() -> None:
        await (await asyncio.start_server(relay, sock=listener, backlog=512)).serve_forever()

    # With the protocol named, asyncio turns Nagle's algorithm off.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.bind((harness.HOST, 0))
    listener.listen()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    yield lambda: (f"http://{harness.HOST}:{listener.getsockname()[1]}", requests)
