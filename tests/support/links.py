"""Bad links to local servers: slow, damaging or cut."""

import contextlib
import os
import socket
import subprocess
import threading
import time

import grpc

from support.lanes import lane_is_on, offer
from support.ports import held_port

UP, DOWN = "to the server", "to the client"

_CHUNK_BYTES = 256 << 10
_OUTSIDE = "SHARDWIRE_TEST_OUTER_NAMESPACE"


class Proxy:
    """Relays TCP to `endpoint` and its lane. Each connection's replies are held to `rate` bytes a
    second. Unless `lane` gives the lane's port, the server is asked for it at each connection."""

    def __init__(self, endpoint, rate=None, lane=None):
        host, _, port = endpoint.rpartition(":")
        self.rate = rate
        self._flips = {UP: [], DOWN: []}
        self._sockets = set()
        self._lock = threading.Lock()
        self._listeners = [socket.create_server(("127.0.0.1", held_port(self))) for _ in range(2)]
        grpc_port, self.lane_port = (each.getsockname()[1] for each in self._listeners)
        self.endpoint = f"127.0.0.1:{grpc_port}"
        _start(self._accept, self._listeners[0], lambda: (host, int(port)))
        _start(self._accept, self._listeners[1], lambda: (host, lane or offer(endpoint).port))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for listener in self._listeners:
            _shut(listener)
            listener.close()
        self.sever()

    def flip(self, direction, offset, bit=0):
        """Flips one bit of the byte that passes `offset` bytes from now."""
        with self._lock:
            self._flips[direction].append((offset, bit))

    def sever(self):
        """Ends the connections that are open."""
        for each in self._sockets.copy():
            _shut(each)

    def _accept(self, listener, server):
        with contextlib.suppress(OSError):
            while True:
                _start(self._relay, listener.accept()[0], server)

    def _relay(self, near, server):
        unreachable = contextlib.suppress(OSError, grpc.RpcError)
        with unreachable, near, socket.create_connection(server()) as far:
            self._sockets.add(near)
            requests = _start(self._pump, near, far, UP)
            self._pump(far, near, DOWN)
            requests.join()
        self._sockets.discard(near)

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(_CHUNK_BYTES):
                if direction == DOWN and (rate := self.rate):
                    time.sleep(len(chunk) / rate)
                sink.sendall(self._damaged(chunk, direction))
        _shut(source)
        _shut(sink)

    def _damaged(self, chunk, direction):
        with self._lock:
            flips, size = self._flips[direction], len(chunk)
            self._flips[direction] = [(at - size, bit) for at, bit in flips if at >= size]
        for at, bit in flips:
            if at < size:
                chunk = chunk[:at] + bytes([chunk[at] ^ 1 << bit]) + chunk[at + 1 :]
        return chunk


def direct_through(*proxies):
    """The `direct` of a source that reaches the lanes through these, if it takes lanes at all."""
    return lane_is_on() and {proxy.endpoint: proxy.lane_port for proxy in proxies}


def isolated():
    """What to put before a command to give it a network of its own, with only loopback in it.

    Whatever the command starts ends with it.
    """
    root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [
        *("env", f"{_OUTSIDE}={_namespace()}", f"PATH={os.environ['PATH']}:/usr/sbin:/sbin"),
        *("unshare", *root, "--net", "--pid", "--kill-child"),
        *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
    ]


def why_not_isolated():
    """None if this host allows a network namespace with nftables in it."""
    trial = subprocess.run([*isolated(), "nft", "add table inet trial"], capture_output=True)
    if trial.returncode:
        return f"no network namespace with nftables: {trial.stderr.decode().strip()}"
    return None


@contextlib.contextmanager
def cut_off(*ports):
    """Drops every packet to or from ports, in silence. Only for a command that is `isolated`."""
    assert os.environ[_OUTSIDE] != _namespace(), "this would change the host's firewall"
    drops = " ".join(f"tcp dport {port} drop; tcp sport {port} drop;" for port in ports)
    name = f"table inet cut{ports[0]}"
    table = f"{name} {{ chain arriving {{ type filter hook input priority 0; {drops} }}; }}\n"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", f"delete {name}"], check=True)


def _namespace():
    return os.readlink("/proc/self/ns/net")


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
