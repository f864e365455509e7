"""HTTP for every store: redirects, ranges, and the meaning of a status.

A URL may hold a signature, so messages name an object by its address and never quote a URL.
"""

import asyncio
import contextlib
import email.utils
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar
from xml.etree import ElementTree

import msgspec
from yarl import URL

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.connections import Connection, Connections
from shardwire_server.storage.remote.store import (
    NoRangesError,
    TransientError,
    changed,
    kind_of,
)

# Far more than a page of a listing or a refusal holds.
PAGE_BYTES, _REFUSAL_BYTES = 64 << 20, 64 << 10
_MOST_REDIRECTS = 10
REDIRECTS = (301, 302, 303, 307, 308)
# Vendors' libraries renew a token minutes before it expires, and are asked this often.
_CREDENTIAL_SECONDS = 30

Headers = Mapping[str, str]
_T = TypeVar("_T")


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: memoryview
    url: URL

    @property
    def ok(self) -> bool:
        return self.status in (200, 206)


class Web:
    """The requests to one store. They are made on the loop for stores."""

    def __init__(self) -> None:
        self.connections = Connections()

    async def send(
        self,
        method: str,
        url: str,
        headers: Headers,
        most: int = PAGE_BYTES,
        redirects: bool = False,
    ) -> Reply:
        """Sends one request, whose URL is already encoded. Stops reading beyond `most` bytes."""
        async with self.open(method, url, headers, redirects) as (reply, target):
            body = await reply.body(most if reply.status < 300 else _REFUSAL_BYTES)
            return Reply(reply.status, reply.headers, body, target)

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, url: str, headers: Headers, redirects: bool
    ) -> AsyncIterator[tuple[Connection, URL]]:
        """Lends a reply with its body unread. `Authorization` stays with the first host."""
        target = URL(url, encoded=True)
        try:
            for _ in range(_MOST_REDIRECTS):
                reply = await self.connections.ask(method, target, headers)
                try:
                    if not (redirects and reply.status in REDIRECTS):
                        yield reply, target
                        return
                    await reply.body(_REFUSAL_BYTES)  # so that the connection can be used again
                finally:
                    self.connections.give_back(reply)
                onward = redirected(target, reply.headers)
                if not same_origin(onward, target):
                    headers = {k: v for k, v in headers.items() if k != "Authorization"}
                target = onward
            raise ConfigError(f"{target.host} redirects more than {_MOST_REDIRECTS} times.")
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(
                f"The certificate of {target.host} is not trusted ({error}); "
                "name its authority's file in REQUESTS_CA_BUNDLE."
            ) from None
        except FileNotFoundError:  # the borrower's word for a 404
            raise
        except OSError as error:
            raise TransientError(without_urls(error)) from None

    async def close(self) -> None:
        await self.connections.close()


class Renewed(Generic[_T]):
    """Credentials from a vendor's library, which may block and so is called in a thread."""

    def __init__(self, load: Callable[[], _T]) -> None:
        self._load, self._lock = load, asyncio.Lock()
        self._value: _T
        self._until = 0.0

    async def get(self) -> _T:
        if time.time() > self._until:  # a monotonic clock stands still while a laptop sleeps
            async with self._lock:
                if time.time() > self._until:
                    self._value = await asyncio.to_thread(self._load)
                    self._until = time.time() + _CREDENTIAL_SECONDS
        return self._value


def redirected(url: URL, headers: Headers) -> URL:
    """Returns where a redirect leads."""
    with contextlib.suppress(KeyError, ValueError):
        onward = url.join(URL(headers["Location"], encoded=True))
        if onward.scheme in (url.scheme, "https") and onward.host and onward.port:
            return onward
    raise ConfigError(f"{url.host} redirects to an address that is invalid or not encrypted.")


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def without_urls(error: Exception) -> str:
    """Returns a library's message on one line, without the URLs that it quotes."""
    return re.sub(r"\w+://\S+", "(URL)", " ".join(str(error).split())) or type(error).__name__


def endpoint(text: str) -> str:
    """Checks the URL of a service, and returns it without a slash at its end."""
    with contextlib.suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and not (url.query or url.user):
            return str(url).rstrip("/")
    shown = re.sub(r"(?<=//).*@|\?.*", "", text)
    raise ConfigError(f"Invalid endpoint: {shown}; write it like https://HOST:PORT.")


def range_headers(entry: Entry, start: int, size: int, if_match: bool = True) -> dict[str, str]:
    """Asks for a range of the listed version."""
    headers = {"Range": f"bytes={start}-{start + size - 1}"} if size < entry.size else {}
    if if_match and entry.etag and not entry.etag.startswith("W/"):  # a weak one never matches
        headers["If-Match"] = entry.etag
    return headers


def range_of(reply: Reply, entry: Entry, start: int, size: int, by_etag: bool = True) -> memoryview:
    """Returns the body of a reply, if it is the range that was asked for."""
    check_version(reply.headers, entry, by_etag)
    span = reply.headers.get("Content-Range", "").removeprefix("bytes").lstrip(" =")
    if size < entry.size and not span.startswith(f"{start}-{start + size - 1}/"):
        raise NoRangesError
    return reply.body


def check_version(headers: Headers, entry: Entry, by_etag: bool = True) -> None:
    """Compares a reply with the listing, since some servers ignore If-Match."""
    same = size_in(headers) in (None, entry.size)
    if by_etag and entry.etag:
        same &= _bare(entry.etag) == _bare(headers.get("ETag", entry.etag))
    elif entry.key.isdecimal() and (written := _second_written(headers)):
        slack = 1 if kind_of(entry.path).lists else 0  # listings and headers round differently
        same &= abs(int(written) - int(entry.key)) <= slack
    if not same:
        raise changed(entry.path)


def size_in(headers: Headers) -> int | None:
    """Returns the size of the whole object, if a reply says it."""
    total = (headers.get("Content-Range") or headers.get("Content-Length", "")).rpartition("/")[2]
    return int(total) if total.isdecimal() else None


def entry_of(address: str, size: int, headers: Headers) -> Entry:
    etag = headers.get("ETag", "")
    return Entry(address, size, etag, "" if etag else _second_written(headers))


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def _second_written(headers: Headers) -> str:
    parsed = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
    return str(email.utils.mktime_tz(parsed)) if parsed else ""


def xml_of(reply: Reply) -> ElementTree.Element:
    """Parses a body, without its namespaces. What is no XML gives an empty element."""
    try:
        root = ElementTree.fromstring(reply.body)
    except (ElementTree.ParseError, LookupError, ValueError):
        return ElementTree.Element("")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


@contextlib.contextmanager
def parsing(address: str) -> Iterator[None]:
    """Has a request sent again if its reply makes no sense, as when it was cut short."""
    try:
        yield
    except (ValueError, msgspec.DecodeError):
        raise TransientError(f"what it says of {address} cannot be parsed") from None


def refusal(reply: Reply, address: str, code: str = "") -> Exception:
    """Returns the error for a status that is no success. `code` is the vendor's word for it."""
    status = reply.status
    answer = f"{status} {code}".strip()
    if status in (408, 429) or (status >= 500 and status != 501):
        wait = reply.headers.get("Retry-After", "")
        return TransientError(f"it answers {answer}", int(wait) if wait.isdecimal() else 0)
    if status in (401, 403):
        return refused(address, code or answer)
    if status in (412, 416):
        return changed(address)
    if status in (404, 410):
        return FileNotFoundError(address)
    return ConfigError(f"The store refuses {address} with {answer}.")


def refused(address: str, code: str) -> AuthError:
    return AuthError(f"The store refuses these credentials for {address} ({code}).", shard=address)


def archived(address: str) -> ConfigError:
    return ConfigError(
        f"{address} is archived; restore it in the store before it is read.", shard=address
    )
