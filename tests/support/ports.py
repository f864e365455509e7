"""Holds ports for programs that must be told one, or that come back on the same one.

A held port is bound but does not listen. So it refuses connections, and Linux gives it to nobody
who asks for any free port. A server that names it can still listen there: all set SO_REUSEADDR.
"""

import socket
import weakref


def held_port(holder: object = socket, host: str = "127.0.0.1") -> int:
    """A port that is held while `holder` exists, which by default is until this process ends."""
    held = socket.socket()
    weakref.finalize(holder, held.close)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((host, 0))
    return held.getsockname()[1]


def free_ports(count: int) -> list[int]:
    return [held_port() for _ in range(count)]
