"""Tells sources where their servers are now, for servers that move and have no DNS name.

A client sends the directory's key on a plain socket, and gets the endpoints as a comma list. So a
forked worker can ask too. The key keeps other programs from learning the endpoints, and a later
directory on the same port from naming other servers.
"""

import contextlib
import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence

from shardwire.transport.call import NoAnswerError
from shardwire.transport.endpoints import DirectoryName, parse_endpoints, split
from shardwire_core.errors import ConfigError

_KEY_BYTES = 16
_ANSWER_SECONDS = 5.0
_KEY_SECONDS = 0.5  # a client sends it at once, and others wait meanwhile
_MOST_ANSWER_BYTES = 1 << 20
_CLOSE_POLL_SECONDS = 0.5
_ACCEPT_PAUSE_SECONDS = 0.1

_log = logging.getLogger("shardwire")


class Directory:
    """Answers on a thread of its own, until it is closed."""

    def __init__(self, host: str, endpoints: Callable[[], Sequence[str]]) -> None:
        self._endpoints, self._closed = endpoints, False
        self._socket = socket.create_server((host, 0), family=_family(host), backlog=4096)
        self._socket.settimeout(_CLOSE_POLL_SECONDS)
        host, port = self._socket.getsockname()[:2]
        self.name = DirectoryName(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        self.name.key = secrets.token_bytes(_KEY_BYTES)
        threading.Thread(target=self._serve, name="shardwire-directory", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also for the copies that forks hold

    def _serve(self) -> None:
        with self._socket:
            while not self._closed:
                try:
                    client, _ = self._socket.accept()
                except TimeoutError:
                    continue
                except OSError:  # without a free descriptor, it would fail again at once
                    time.sleep(_ACCEPT_PAUSE_SECONDS)
                    continue
                with contextlib.suppress(OSError), client:
                    self._answer(client)

    def _answer(self, client: socket.socket) -> None:
        client.settimeout(_KEY_SECONDS)
        if not hmac.compare_digest(client.recv(_KEY_BYTES), self.name.key):
            return
        try:
            listed = self._endpoints()
        except Exception:  # the client asks again, so this thread must go on
            _log.exception("The servers' endpoints could not be listed.")
        else:
            client.sendall(",".join(listed).encode() + b"\n")


def ask(name: DirectoryName) -> tuple[str, ...]:
    """Returns the endpoints that a directory lists, or raises NoAnswerError."""
    with contextlib.suppress(OSError, UnicodeError, ConfigError), dial(name) as connection:
        connection.sendall(name.key)
        with connection.makefile("rb") as file:
            if (answer := file.readline(_MOST_ANSWER_BYTES)).endswith(b"\n"):
                return parse_endpoints(answer.decode())
    raise NoAnswerError("the program that started the servers does not answer")


def dial(address: str) -> socket.socket:
    """Connects to an IP:PORT without the resolver, whose locks a fork would inherit."""
    host, port = split(address)
    connection = socket.socket(_family(host))
    try:
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect((host, port))
    except BaseException:
        connection.close()
        raise
    return connection


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
