"""HTTP as servers and proxies speak it, byte by byte."""

import asyncio
import contextlib
import gc
import re
import socket
import ssl
import struct
import weakref

import pytest
import trustme

from shardwire import ConfigError
from shardwire_server.storage.remote import connections
from shardwire_server.storage.remote.store import CONNECTIONS, TransientError
from shardwire_server.storage.remote.web import Web
from support.web_servers import WebServer

OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
LARGE = bytes(range(251)) * 20_000


@contextlib.asynccontextmanager
async def serving(handle, tls=None):
    """Yields a client and the port of a server that calls `handle` for each connection."""

    async def guarded(reader, writer):
        with contextlib.suppress(EOFError, OSError), contextlib.closing(writer):
            await handle(reader, writer)

    async with await asyncio.start_server(guarded, "127.0.0.1", 0, ssl=tls) as server:
        web = Web()
        try:
            yield web, server.sockets[0].getsockname()[1]
        finally:
            await web.close()


@pytest.fixture
def context(tmp_path, monkeypatch):
    """The TLS context of a server that the client trusts."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    return context


def exchange(reply, times=1, step=1 << 30, closes=False, method="GET", most=1 << 30, headers=()):
    """Returns the bodies of some requests that all get `reply`, and the connections they took."""
    made = []

    async def handle(reader, writer):
        made.append(writer)
        while await reader.readuntil(b"\r\n\r\n"):
            for at in range(0, len(reply), step):
                writer.write(reply[at : at + step])
                await writer.drain()
                await asyncio.sleep(0)
            if closes:
                return

    async def ask():
        async with serving(handle) as (web, port):
            url = f"http://127.0.0.1:{port}/"
            replies = [await web.send(method, url, dict(headers), most) for _ in range(times)]
            return [bytes(each.body) for each in replies]

    return asyncio.run(ask()), len(made)


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    "reply",
    [
        HELLO,
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + HELLO,
        b"HTTP/1.1 200\ncontent-length:5 \nX: \xff\n\nhello",
        OK + b"Folded: a\r\n\tb\r\nx-amz-meta-a: \x01\x00\x7f\r\nContent-Length: 5\r\n\r\nhello",
        CHUNKED + b"2;a=b\r\nhe\r\n3 \r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
    ],
)
def test_a_reply_is_read_however_it_arrives_and_its_connection_is_kept(reply, step):
    assert exchange(reply, times=3, step=step) == ([b"hello"] * 3, 1)


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Content-Length: %d\r\n\r\n" % len(LARGE) + LARGE,
        CHUNKED + b"%x\r\n" % len(LARGE) + LARGE + b"\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n" + LARGE,
    ],
    ids=["length", "chunked", "closing"],
)
def test_a_large_body_is_read_whole_or_up_to_a_limit(reply):
    assert exchange(reply, times=2, closes=True)[0] == [LARGE] * 2
    bodies, made = exchange(reply, times=2, closes=True, most=10)
    assert made == 2 and all(LARGE.startswith(b) and 10 < len(b) < len(LARGE) for b in bodies)


def test_a_head_request_has_no_body():
    assert exchange(HELLO[:-5], times=2, method="HEAD") == ([b""] * 2, 1)


def test_bytes_after_a_reply_never_answer_the_next_request():
    assert exchange(HELLO + HELLO.replace(b"hello", b"wrong"), times=2) == ([b"hello"] * 2, 2)


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        OK,
        HELLO[:-1],
        CHUNKED + b"5\r\nhello\r\n",
        CHUNKED + b"x\r\n",
        CHUNKED + b"0\r\n\r\n" + HELLO,
        b"SSH-2.0\r\n\r\n",
        OK + b"Content-Length: -5\r\n\r\nhello",
        OK + b"Content-Length: 5\r\nContent-Length: 4\r\n\r\nhello",
        OK + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        OK + b"A: b\r\n" * 100_000,
    ],
    ids=lambda reply: repr(reply[-30:]),
)
def test_a_broken_reply_is_a_passing_fault(reply):
    with pytest.raises(TransientError):
        exchange(reply, closes=True)


def test_a_body_without_a_length_is_not_whole_if_its_connection_is_reset():
    async def ask():
        heard = asyncio.Event()

        async def handle(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(OK + b"\r\nhel")
            await heard.wait()
            at_once = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)

        async with (
            serving(handle) as (web, port),
            web.open("GET", f"http://127.0.0.1:{port}/", {}, False) as (reply, _),
        ):
            heard.set()
            await reply.body(100)

    with pytest.raises(TransientError):
        asyncio.run(ask())


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_closed_connection_frees_its_buffers_without_a_collection(scheme, context):
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(HELLO.replace(OK, OK + b"Connection: close\r\n"))

    async def ask():
        used = weakref.WeakSet()
        async with serving(handle, context if scheme == "https" else None) as (web, port):
            url = f"{scheme}://127.0.0.1:{port}/"
            for _ in range(20):
                async with web.open("GET", url, {}, False) as (reply, _):
                    used.add(reply)
            return len(used)

    gc.disable()
    try:
        assert asyncio.run(ask()) <= 2
    finally:
        gc.enable()


def test_a_redirect_may_lead_to_a_name_that_it_has_not_encoded():
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        moved = "HTTP/1.1 302 Found\r\nContent-Length: 0\r\nLocation: /é a%2F?b=c+d\r\n\r\n"
        writer.write(moved.encode())
        writer.write(OK + b"\r\n" + await reader.readuntil(b"\r\n\r\n"))

    async def ask():
        async with serving(handle) as (web, port):
            return await web.send("GET", f"http://127.0.0.1:{port}/", {}, redirects=True)

    assert bytes(asyncio.run(ask()).body).startswith(b"GET /%C3%A9%20a%2F?b=c+d HTTP/1.1\r\n")


@pytest.mark.parametrize("reply", [b"", HELLO[:-1]])
def test_silence_ends_a_request(reply, monkeypatch):
    monkeypatch.setattr(connections, "_SILENT_SECONDS", 0.05)
    with pytest.raises(TransientError, match="silent"):
        exchange(reply)


def test_a_line_break_in_a_header_is_refused():
    with pytest.raises(ConfigError, match="line break"):
        exchange(HELLO, headers={"If-Match": '"a"\r\nRange: bytes=0-0'})


def test_failed_and_cancelled_requests_give_their_turns_back():
    async def handle(reader, writer):
        while b"/hello" in await reader.readuntil(b"\r\n\r\n"):
            writer.write(HELLO)

    async def ask():
        async with serving(handle) as (web, port):
            url = f"http://127.0.0.1:{port}/"
            tasks = [asyncio.create_task(web.send("GET", url, {})) for _ in range(3 * CONNECTIONS)]
            await asyncio.sleep(0)
            for task in tasks[::2]:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            return await asyncio.wait_for(web.send("GET", url + "hello", {}), 60)

    assert asyncio.run(ask()).body == b"hello"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_tls_goes_through_a_proxy_which_alone_sees_its_login(scheme, context, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "")
    heads = []

    async def pass_on(reader, writer):
        with contextlib.closing(writer):
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        port = re.match(rb"CONNECT 127.0.0.1:(\d+) ", heads[-1])[1]
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(port))
        writer.write(OK + b"\r\n")
        await asyncio.gather(pass_on(reader, far_writer), pass_on(far_reader, writer))

    async def ask(url):
        async with serving(tunnel, context if scheme == "https" else None) as (web, port):
            monkeypatch.setenv("https_proxy", f"{scheme}://me:p%40ss@127.0.0.1:{port}")
            return [bytes((await web.send("GET", url, {})).body) for _ in range(2)]

    with WebServer({"a": LARGE}, context) as server:
        assert asyncio.run(ask(f"{server.url}/a")) == [LARGE] * 2
    assert len(heads) == 1 and b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in heads[0]
    assert not any(each.headers["Proxy-Authorization"] for each in server.requests)
