"""Asks Linux which user owns the other end of a loopback connection.

The kernel finds the socket by both of its addresses, in constant time (see sock_diag(7)). So every
call can ask again, and no answer outlives its connection to be taken for the next on that port.
"""

import contextlib
import functools
import os
import socket
import struct
import sys
from collections.abc import Iterable
from typing import TypeAlias

# An IP address and a port.
End: TypeAlias = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_LISTENING = 10
# A netlink header and an inet_diag_req_v2.
_REQUEST = struct.Struct("=IHH8xBB2xI4s16s16s4x8s")
# Of a netlink header and an inet_diag_msg: the kind of message, the state, the user and the inode.
_REPLY = struct.Struct("=4xH10xxB62xII")
_NO_USER = -1


def is_own_user_or_root(peer: End, listeners: Iterable[End]) -> bool:
    """Says whether `peer` is connected to any of `listeners`, and only by this user or root."""
    users = {_user(peer, listener) for listener in listeners} - {None}
    return bool(users) and users <= {os.geteuid(), 0}


def can_name_users(address: str) -> bool:
    """Tests whether the kernel names a connection's user. Sandboxes such as gVisor do not."""
    with (
        contextlib.suppress(OSError),
        socket.create_server((address, 0), family=_family(address)) as listener,
        socket.create_connection(listener.getsockname()[:2]) as client,
    ):
        return _user(client.getsockname()[:2], listener.getsockname()[:2]) == os.geteuid()
    return False


def _user(peer: End, listener: End) -> int | None:
    """Returns the user at the peer's end, or None if there is no such connection."""
    addresses = [address.removeprefix("::ffff:") for address, _ in (peer, listener)]
    if (family := _family(addresses[0])) != _family(addresses[1]):
        return None
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(family, socket.IPPROTO_TCP, _ANY_STATE),
        struct.pack("!HH", peer[1], listener[1]),
        *(socket.inet_pton(family, address) for address in addresses),
        _ANY_COOKIE,
    )
    _kernel().send(request)
    reply = _kernel().recv(_REPLY.size, socket.MSG_DONTWAIT)  # it was answered within `send`
    kind, state, user, inode = _REPLY.unpack(reply.ljust(_REPLY.size))
    if kind != _SOCK_DIAG_BY_FAMILY or state == _LISTENING:  # a listener on the peer's port
        return None
    # A socket that has been closed is reported as root's, whoever had it.
    return user if inode else _NO_USER


@functools.cache
def _kernel() -> socket.socket:
    """Opens the socket once, so that it works when descriptors have run out. For one thread."""
    if sys.platform != "linux":
        raise OSError("only Linux has netlink")
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
