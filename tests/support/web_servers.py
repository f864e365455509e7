"""A web server of files in memory, and one that answers as the Hugging Face Hub does."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from collections import deque
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote


class Request(NamedTuple):
    method: str
    path: str  # as it was sent
    query: str
    headers: object


class WebServer(http.server.ThreadingHTTPServer):
    """`before(request)` may return a status, headers and a body to send instead of the file."""

    request_queue_size = 512

    def __init__(self, files=(), tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.faults = dict(files), [], deque()
        self.before = lambda request: None
        self.ranges, self.lengths = True, True
        self.validators = lambda data: {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        data = self.files.get(unquote(request.path[1:]))
        return (404, {}, b"") if data is None else self.file(request, data)

    def file(self, request, data):
        headers, wanted = self.validators(data), request.headers["If-Match"]
        if wanted and (wanted != headers.get("ETag") or wanted.startswith("W/")):
            return 412, {}, b""
        if not (self.ranges and request.headers["Range"]):
            return 200, headers, data
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, headers | {"Content-Range": span}, data[first : last + 1]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.requests.append(request := Request(self.command, path, query, self.headers))
        try:
            status, headers, body = server.faults.popleft()
        except IndexError:
            status, headers, body = server.before(request) or server.answer(request)
        self.send_response_only(status)
        length = {"Content-Length": len(body)} if server.lengths else {"Connection": "close"}
        for name, value in (length | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET


class Hub(WebServer):
    """Holds the one repository `datasets/org/data`. Files from `LARGE` bytes up are on `cdn`."""

    ROOT, TOKEN, LARGE, PAGE = "hf://datasets/org/data", "hf_dummy", 200, 50
    _ROUTE = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.signature, self.commits, self.branches = cdn, "first", {}, {}
        cdn.before = lambda request: (
            request.query != f"Signature={self.signature}" and (403, {}, b"")
        )
        self.options = {"endpoint_url": self.url}
        self.environment = {
            "HF_TOKEN": self.TOKEN,
            "HF_ENDPOINT": self.url,
            "no_proxy": "127.0.0.1",
        }
        self.commit({})

    def commit(self, files, branch="main"):
        name = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name] = self.commits.get(self.branches.get(branch), {}) | dict(files)
        self.branches[branch] = name
        self.cdn.files |= {_hash(data): data for data in files.values()}
        return name

    def answer(self, request):
        _, repository, verb, revision, path = self._ROUTE.fullmatch(request.path).groups()
        commit, path = self.branches.get(unquote(revision), revision), unquote(path)
        if repository != "org/data" or request.headers["Authorization"] != f"Bearer {self.TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            return 200, {}, json.dumps({"id": repository, "sha": commit}).encode()
        if verb == "tree":
            return self._tree(request, files, path and path + "/")
        if (data := files.get(path)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if len(data) >= self.LARGE:
            location = f"{self.cdn.url}/{_hash(data)}?Signature={self.signature}"
            linked = {"X-Linked-Size": len(data), "X-Linked-Etag": f'"{_hash(data)}"'}
            return 302, {"Location": location, **linked}, b"Found"
        if not request.query:
            return 307, {"Location": f"{request.path}?etag={quote(_hash(data))}"}, b""
        status, headers, body = self.file(request, data)
        return status, headers | {"ETag": f'"{_hash(data)}"'}, body

    def _tree(self, request, files, folder):
        names, query = sorted(n for n in files if n.startswith(folder)), parse_qs(request.query)
        if folder and not names:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        assert query["recursive"][0].lower() == "true"
        start, items = int(query.get("cursor", [0])[0]), []
        for name in names[start : start + self.PAGE]:
            size, oid = len(files[name]), _hash(files[name])
            large = {"oid": "pointer", "lfs": {"oid": oid}} if size >= self.LARGE else {}
            items.append({"type": "directory", "path": name.rpartition("/")[0], "oid": "tree"})
            items.append({"type": "file", "path": name, "size": size, "oid": oid, **large})
        link = f'<{self.url}{request.path}?recursive=true&cursor={start + self.PAGE}>; rel="next"'
        return (
            200,
            {"Link": link} if start + self.PAGE < len(names) else {},
            json.dumps(items).encode(),
        )


def _hash(data):
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def hub():
    with WebServer() as cdn, Hub(cdn) as server:
        yield server
