"""A TCP proxy that makes a local server look far away.

Every chunk is held for half the round trip in each direction while later chunks keep arriving,
so the proxy adds latency without lowering the rate. Opening a connection is not delayed.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import HOST, spawned

CHUNK_BYTES = 256 << 10
CHUNKS_IN_FLIGHT = 1024  # more than a link holds, but a stalled reader does stall the writer


@contextlib.contextmanager
def delayed(endpoint: str, round_trip: float) -> Iterator[str]:
    """Yields an endpoint that leads to `endpoint`, `round_trip` seconds further away."""
    host, _, port = endpoint.rpartition(":")
    with spawned(_proxy, (host, int(port)), round_trip / 2) as proxy_port:
        yield f"{HOST}:{proxy_port()}"


@contextlib.contextmanager
def _proxy(server: tuple[str, int], delay: float) -> Iterator[Callable[[], int]]:
    def accept() -> None:
        while True:
            _start(_relay, listener.accept()[0], server, delay)

    with socket.create_server((HOST, 0)) as listener:
        _start(accept)
        yield lambda: listener.getsockname()[1]


def _relay(near: socket.socket, server: tuple[str, int], delay: float) -> None:
    with near, socket.create_connection(server) as far:
        threads = []
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link: queue.Queue[tuple[float, bytes]] = queue.Queue(CHUNKS_IN_FLIGHT)
            threads += [_start(_receive, source, link, delay), _start(_deliver, link, sink)]
        for thread in threads:
            thread.join()


def _receive(source: socket.socket, link: queue.Queue[tuple[float, bytes]], delay: float) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(CHUNK_BYTES):
            link.put((time.monotonic() + delay, chunk))
    link.put((time.monotonic() + delay, b""))


def _deliver(link: queue.Queue[tuple[float, bytes]], sink: socket.socket) -> None:
    while True:
        due, chunk = link.get()
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        with contextlib.suppress(OSError):  # once the reader is gone, drain the link
            if chunk:
                sink.sendall(chunk)
            else:
                sink.shutdown(socket.SHUT_WR)
        if not chunk:
            return


def _start(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
