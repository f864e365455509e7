"""Keeps HTTP/1.1 connections open, and receives each body straight into its own buffer.

llhttp parses the replies, but never sees a body of known length: passing that through a parser,
as aiohttp does, copies it twice more. Every failure here is an OSError that quotes no URL.
"""

import asyncio
import base64
import functools
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from urllib.parse import quote

import httptools
import numpy as np
from multidict import CIMultiDict
from yarl import URL

from shardwire_core.errors import ConfigError
from shardwire_server.storage.remote.store import CONNECTIONS

_CONNECT_SECONDS, _SILENT_SECONDS = 10, 20
_NEXT_ADDRESS_SECONDS = 0.25  # as RFC 8305 advises
# A router may forget a connection that is idle for longer, and tell nobody.
_IDLE_SECONDS = 15
# Small for a head, since the part of a body that comes with it is copied.
_HEAD_READ_BYTES, _BODY_READ_BYTES = 16 << 10, 256 << 10
_MOST_HEAD_BYTES, _MOST_HELD_BYTES = 256 << 10, 1 << 20
_END_OF_HEAD = re.compile(rb"\n\r?\n")
# Folded lines and control characters, as in an object's metadata, which RFC 9112 makes spaces.
_AS_SPACE = re.compile(rb"\r?\n[ \t]+|[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")
# What a redirect may have left unencoded.
_NOT_IN_TARGET = re.compile(r"[^!-~\r\n]+")
_USUAL_HEADERS = {"User-Agent": "shardwire", "Accept": "*/*", "Accept-Encoding": "identity"}
_NOWHERE = memoryview(b"")

_Origin = tuple[str, str]  # the scheme, and the host with its port


class Connection(asyncio.BufferedProtocol):
    """Carries one request at a time. `status` and `headers` are those of the last reply."""

    status: int
    headers: CIMultiDict[str]
    transport: asyncio.Transport

    def __init__(self, origin: _Origin, proxy_headers: Mapping[str, str] | None) -> None:
        """`proxy_headers` is for a connection to a proxy that forwards each request."""
        self.origin, self.proxy_headers = origin, proxy_headers
        self.heard = time.monotonic()
        self.answered = False  # whether any byte has come since the last request
        self._loop = asyncio.get_running_loop()
        self._scratch = np.empty(_BODY_READ_BYTES, np.uint8).data
        self._read_bytes = _HEAD_READ_BYTES
        self._held = bytearray()  # what has arrived, and is not parsed yet
        self._into = _NOWHERE  # the rest of the body that is being filled
        self._parsed: list[bytes] = []
        self._complete = self._kept_alive = self._closed = False
        self._ended = False  # whether the other end has closed in good order
        self._woken = self._loop.create_future()

    @property
    def has_unread(self) -> bool:
        return bool(self._held)

    @property
    def reusable(self) -> bool:
        return self._complete and self._kept_alive and not (self._held or self._closed)

    async def ask(self, method: str, target: str, headers: Mapping[str, str]) -> None:
        """Sends a request, and waits for the head of its reply."""
        target = _NOT_IN_TARGET.sub(lambda odd: quote(odd[0], errors="surrogateescape"), target)
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        text = "\r\n".join(lines)
        if not text.count("\r") == text.count("\n") == len(lines) - 1:
            raise ConfigError(f"A URL or a header for {self.origin[1]} has a line break in it.")
        self.heard, self.answered, self._read_bytes = time.monotonic(), False, _HEAD_READ_BYTES
        self.status, self._complete = 0, False
        self.transport.write(text.encode("utf-8", "surrogateescape"))
        while self.status < 200:
            await self._read_head()
        self._complete |= method == "HEAD"

    async def body(self, most: int) -> memoryview:
        """Returns the reply's body, but stops reading beyond `most` bytes."""
        if (length := self._length()) is None or length > most:
            joined = bytearray()
            while len(joined) <= most and (chunk := await self._chunk()):
                joined += chunk
            return memoryview(joined)
        body, early = np.empty(length, np.uint8).data, min(length, len(self._held))
        body[:early] = self._held[:early]
        del self._held[:early]
        self._into = body[early:]
        while self._into:
            await self._wait()
        self._into, self._complete = _NOWHERE, True
        return body

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self._chunk():
            yield chunk

    def close(self) -> None:
        self._into, self._closed = _NOWHERE, True
        # Both refer back to this object, and such cycles would keep every buffer for long.
        vars(self).pop("_parser", None)
        if transport := vars(self).pop("transport", None):
            transport.abort()

    async def _read_head(self) -> None:
        while not (end := _END_OF_HEAD.search(self._held)):
            if len(self._held) > _MOST_HEAD_BYTES:
                raise ConnectionError("its reply, or a proxy's, has a head without end")
            await self._wait()
        self._parser = parser = httptools.HttpResponseParser(self)
        parser.set_dangerous_leniencies(  # as browsers are
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self.headers, self._complete = CIMultiDict(), False
        self._parse(_AS_SPACE.sub(b" ", self._take(end.end())))
        self.status = parser.get_status_code()

    def _length(self) -> int | None:
        if self._complete:
            return 0
        length = self.headers.get("Content-Length")  # which the parser has checked
        return None if length is None else int(length)

    async def _chunk(self) -> bytes:
        """Returns the next part of the body, and nothing at its end."""
        self._read_bytes = _BODY_READ_BYTES
        delimited = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        while not (self._parsed or self._complete):
            if self._held:
                self._parse(self._take(len(self._held)))
            elif self._ended and not delimited:
                break
            else:
                await self._wait()
        chunk, self._parsed = b"".join(self._parsed), []
        return chunk

    def _take(self, size: int) -> bytearray:
        data = self._held[:size]
        del self._held[:size]
        return data

    def _parse(self, data: bytes | bytearray) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("its reply, or a proxy's, is not valid HTTP") from None

    async def _wait(self) -> None:
        """Waits a while for bytes. The time that the reader itself took does not count."""
        if self._closed:
            raise ConnectionResetError("it has closed the connection")
        self.transport.resume_reading()
        self._woken, since = self._loop.create_future(), self.heard
        timer = self._loop.call_later(_SILENT_SECONDS, self._wake)
        try:
            await self._woken
        finally:
            timer.cancel()
        if self.heard == since and not self._closed:
            raise TimeoutError(f"it has been silent for {_SILENT_SECONDS} s")

    def _wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    # What asyncio calls.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._into or self._scratch[: self._read_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        self.heard, self.answered = max(time.monotonic(), self.heard + 1e-6), True
        if self._into:
            self._into = self._into[nbytes:]
        else:
            self._held += self._scratch[:nbytes]
            if len(self._held) > _MOST_HELD_BYTES:
                self.transport.pause_reading()
        if not self._into:
            self._wake()

    def eof_received(self) -> None:
        self._ended = True

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended |= exc is None and not self._closed  # TLS often ends without saying so
        self._closed = True
        self._wake()

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ConnectionError  # a second reply, which the parser reports as its own error

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.add(name.decode(), value.decode("utf-8", "surrogateescape").rstrip())

    def on_headers_complete(self) -> None:
        self._kept_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._parsed.append(body)

    def on_message_complete(self) -> None:
        self._complete = True


class Connections:
    """Lends up to CONNECTIONS at a time, to any hosts and through the usual proxies."""

    def __init__(self) -> None:
        self.ca_bundle = os.environ.get("REQUESTS_CA_BUNDLE")
        self._idle: list[Connection] = []  # the last to be used comes last
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._proxy, self._trust = functools.lru_cache(_proxy), functools.cache(_trust)

    async def ask(self, method: str, url: URL, headers: Mapping[str, str]) -> Connection:
        """Returns a connection that has the head of the reply. Pass it to `give_back` then."""
        origin, connection = (url.scheme, url.host_port_subcomponent or ""), None
        headers = {"host": origin[1], **_USUAL_HEADERS, **headers}
        await self._turns.acquire()
        try:
            if connection := self._take_idle(origin):
                try:
                    return await _asked(connection, method, url, headers)
                except ConnectionResetError:  # a server may close an idle connection at any moment
                    if connection.answered:
                        raise
                    connection.close()
            connection = await self._connect(origin, url)
            return await _asked(connection, method, url, headers)
        except BaseException:
            if connection:
                connection.close()
            self._turns.release()
            raise

    def give_back(self, connection: Connection) -> None:
        self._turns.release()
        if not connection.reusable:
            connection.close()
            return
        self._idle.append(connection)
        if len(self._idle) > CONNECTIONS:
            self._idle.pop(0).close()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        await asyncio.sleep(0)  # in which the sockets close

    def _take_idle(self, origin: _Origin) -> Connection | None:
        for at in reversed(range(len(self._idle))):
            if self._idle[at].origin == origin:
                connection = self._idle.pop(at)
                if connection.reusable and time.monotonic() < connection.heard + _IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    async def _connect(self, origin: _Origin, url: URL) -> Connection:
        loop, proxy = asyncio.get_running_loop(), self._proxy(*origin)
        first, tunnel = proxy or url, proxy and url.scheme == "https"
        trust = self._trust(self.ca_bundle) if "https" in (url.scheme, first.scheme) else None
        connection = Connection(origin, _login(proxy) if proxy and not tunnel else None)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection.transport, _ = await loop.create_connection(
                    lambda: connection,
                    first.raw_host or "",
                    first.port or 0,
                    ssl=trust if first.scheme == "https" else None,
                    happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
                )
                if proxy and tunnel and trust:
                    await _tunnel(connection, url, proxy, trust)
        except ssl.SSLCertVerificationError:
            raise
        except (OSError, UnicodeError) as error:
            reason = str(error) or f"no answer in {_CONNECT_SECONDS} s"
            raise ConnectionError(f"cannot reach {first.host}:{first.port}: {reason}") from None
        return connection


async def _asked(
    connection: Connection, method: str, url: URL, headers: Mapping[str, str]
) -> Connection:
    if (login := connection.proxy_headers) is None:
        await connection.ask(method, url.raw_path_qs, headers)
    else:
        whole = f"http://{connection.origin[1]}{url.raw_path_qs}"
        await connection.ask(method, whole, {**headers, **login})
    return connection


async def _tunnel(connection: Connection, url: URL, proxy: URL, trust: ssl.SSLContext) -> None:
    """Has a proxy pass the connection on to the URL's host, and starts TLS with that."""
    place = f"{url.host_subcomponent}:{url.port}"
    try:
        await connection.ask("CONNECT", place, {"host": place, **_login(proxy)})
        if connection.status != 200:
            raise ConnectionError(f"the proxy answers {connection.status}")
        # Or bytes that came in clear text would pass for the host's.
        if connection.has_unread:
            raise ConnectionError("the proxy has sent more than its answer")
        secure = await asyncio.get_running_loop().start_tls(
            connection.transport, connection, trust, server_hostname=url.raw_host
        )
        assert secure
        connection.transport = secure
    except BaseException:
        connection.close()
        raise


def _login(proxy: URL) -> dict[str, str]:
    login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
    return {"Proxy-Authorization": f"Basic {login}"} if proxy.user else {}


def _proxy(scheme: str, host: str) -> URL | None:
    """Reads the usual variables."""
    if f"{scheme}_proxy" not in map(str.lower, os.environ):  # which saves a slow import
        return None
    import urllib.request

    if urllib.request.proxy_bypass(host) or not (text := urllib.request.getproxies().get(scheme)):
        return None
    try:
        proxy = URL(text if "://" in text else f"http://{text}")
    except ValueError:  # whose text may quote a password
        proxy = URL()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise ConfigError(f"Invalid {scheme}_proxy; write it like http://HOST:PORT.")
    return proxy


def _trust(ca_bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_bundle or None)
    except OSError as error:
        raise ConfigError(f"Cannot read the certificates {ca_bundle}: {error}.") from None
