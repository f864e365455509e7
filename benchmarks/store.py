"""Starts SeaweedFS on a loopback port, and puts it a round trip away.

Processes that start meanwhile inherit dummy keys and the distant endpoint in place of the user's
`AWS_*` variables, so no client can reach another store.
"""

import contextlib
import fcntl
import os
import socket
import threading
import time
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
    """A proxy that holds each request for a round trip. Yields its endpoint and their count.

    The kernel passes the replies on, so that the distance takes little of the contenders' CPU.
    """
    port, requests = int(endpoint.rpartition(":")[2]), []

    def hold(near: socket.socket) -> None:
        with near, socket.create_connection((harness.HOST, port)) as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=pass_on, args=(far, near), daemon=True)
            replies.start()
            with contextlib.suppress(OSError):
                while request := near.recv(CHUNK_BYTES):  # no read has a body
                    requests.append(request.count(b"\r\n\r\n"))
                    time.sleep(ROUND_TRIP_SECONDS)
                    far.sendall(request)
            with contextlib.suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)
            replies.join()

    def pass_on(far: socket.socket, near: socket.socket) -> None:
        out, into = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        with contextlib.suppress(OSError):
            while size := os.splice(far.fileno(), into, CHUNK_BYTES):
                while size:
                    size -= os.splice(out, near.fileno(), size)
        with contextlib.suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)
        os.close(out)
        os.close(into)

    def accept() -> None:
        while True:
            near = listener.accept()[0]
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=hold, args=[near], daemon=True).start()

    listener = socket.create_server((harness.HOST, 0), backlog=512)
    threading.Thread(target=accept, daemon=True).start()
    yield lambda: (f"http://{harness.HOST}:{listener.getsockname()[1]}", sum(requests))
