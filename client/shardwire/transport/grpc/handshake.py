"""Finds out whether TLS is why a connection failed.

A gRPC server that dislikes a handshake just hangs up, which looks like a server that is restarting.
To tell them apart, this shakes hands once more by itself, and sends nothing.
"""

import contextlib
import re
import socket
import ssl
from typing import Literal

from shardwire.transport.endpoints import split
from shardwire.transport.grpc import channels

_SECONDS = 2.0


def client_refusal(details: str, server_name: str) -> str | None:
    """Says why this client refused the server, going by gRPC's account of a failure."""
    if found := re.search(r"CERTIFICATE_VERIFY_FAILED(?:: ([\w ,-]+))?", details):
        reason = found[1] or "no known authority signed it"
        return f"The server's certificate is not trusted ({reason}); check it and the CA."
    if re.search(r"Hostname Verification|not in peer certificate", details, re.IGNORECASE):
        return (
            f"The server's certificate is not for {server_name!r}; connect by a name that it "
            "lists, or give that as server_name."
        )
    if "WRONG_VERSION_NUMBER" in details:
        return "The server does not speak TLS; give it a certificate, or connect without TLS."
    return None


def required(address: str) -> Literal["tls", "certificate"] | None:
    """Finds what the server at an IP:PORT requires of clients, if it is up and speaks TLS."""
    with channels.between_forks():  # a child would inherit OpenSSL's locks
        if not (connection := _shake_hands(address, ssl.TLSVersion.MAXIMUM_SUPPORTED)):
            return None
        with connection, contextlib.suppress(OSError):
            try:  # in TLS 1.3 the server's verdict on the client comes after the handshake
                if connection.recv(1):
                    return "tls"
            except TimeoutError:
                return "tls"
        # A proxy whose server is away hangs up too. But in TLS 1.2 the verdict comes first.
        if not (connection := _shake_hands(address, ssl.TLSVersion.TLSv1_2)):
            return "certificate"
        connection.close()
        return "tls"


def _shake_hands(address: str, version: ssl.TLSVersion) -> ssl.SSLSocket | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(split(address), _SECONDS) as plain:
            return context.wrap_socket(plain)
    except OSError:
        return None
