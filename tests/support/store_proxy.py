"""An HTTP proxy in front of a real store, which counts what passes and injects faults."""

import contextlib
import http.client
import http.server
import socket
import struct
import threading
import time
import urllib.parse
from collections import deque
from dataclasses import dataclass, field

from support.stores import REGION


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str
    headers: dict = field(default_factory=dict)


RESET, SHORT_BODY, NO_LENGTH = "reset", "short body", "no length"
# What a directory bucket answers to CreateSession.
SESSION = (
    b"<CreateSessionResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b"
    b"</SecretAccessKey><SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z"
    b"</Expiration></Credentials></CreateSessionResult>"
)


class Proxy(http.server.ThreadingHTTPServer):
    """Each request takes the next of `faults`, and once those are used up meets `always`."""

    request_queue_size = 512

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store = store.endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint_url": self.endpoint, "region": REGION, "path_style": True}
        self.faults, self.always = deque(), None
        self.dropped_headers = set()
        self.reply_headers = {}  # None removes one
        self.refusal_of = lambda headers: None
        self.delay = 0
        self.waiting, self.most_at_a_time = set(), 0
        self.gate = threading.Event()  # requests wait while it is cleared
        self.gate.set()
        self.forget()

    def forget(self):
        self.requests = []  # each as its method, path and range
        self.sizes = []  # of the bodies that the store gave

    @property
    def fetched(self):
        return sum(self.sizes)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.gate.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.store, timeout=60)
        with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        proxy = self.server
        proxy.requests.append((self.command, self.path, self.headers["Range"]))
        proxy.waiting.add(self)
        proxy.most_at_a_time = max(proxy.most_at_a_time, len(proxy.waiting))
        proxy.gate.wait()
        time.sleep(proxy.delay)
        proxy.waiting.remove(self)
        try:
            fault = proxy.faults.popleft()
        except IndexError:
            fault = proxy.always or proxy.refusal_of(self.headers)
        bucket, _, query = self.path.partition("?")
        directory = bucket.rstrip("/").endswith("--x-s3")
        prefix = dict(urllib.parse.parse_qsl(query)).get("prefix", "/")
        if directory and not prefix.endswith("/"):
            fault = Refusal(400, "InvalidRequest")
        if directory and query == "session":
            self.reply(200, {"Content-Length": len(SESSION)}, SESSION)
        elif fault == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        elif isinstance(fault, Refusal):
            body = f"<Error><Code>{fault.code}</Code><Message>no</Message></Error>".encode()
            self.reply(fault.status, {"Content-Length": len(body), **fault.headers}, body)
        else:
            self.forward(fault)

    do_HEAD = do_GET

    def forward(self, fault):
        cut = fault == SHORT_BODY
        dropped = self.server.dropped_headers
        headers = {name: value for name, value in self.headers.items() if name not in dropped}
        self.upstream.request(self.command, self.path, headers=headers)
        reply = self.upstream.getresponse()
        body = reply.read()
        self.server.sizes.append(len(body))
        headers = {
            name.title(): value
            for name, value in reply.getheaders()
            if name.lower() not in ("connection", "transfer-encoding")
        }
        headers.setdefault("Content-Length", len(body))
        headers = {k: v for k, v in (headers | self.server.reply_headers).items() if v is not None}
        if fault == NO_LENGTH:
            del headers["Content-Length"]
            headers["Transfer-Encoding"] = "chunked"
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.reply(reply.status, headers, body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
