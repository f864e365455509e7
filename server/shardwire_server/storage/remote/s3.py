"""Amazon S3, and the stores that speak its protocol."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree.ElementTree import Element

from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote import web
from shardwire_server.storage.remote.aws import Account, Route
from shardwire_server.storage.remote.store import Store, StoreOptions, TransientError, split

# AWS reserves these endings for directory buckets and their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired"}
_REGION = re.compile(r"[\w-]+", re.ASCII)


def connect(options: StoreOptions) -> Store:
    return _S3(options)


class _S3:
    def __init__(self, options: StoreOptions) -> None:
        self._options, self._account, self._web = options, Account(options), web.Web()
        self._regions: dict[str, str] = {}  # of the buckets that have redirected us
        self._routes: dict[tuple[str, str | None], web.Renewed[Route]] = {}
        self.place = self._account.endpoint or ""

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        bucket, start = split(prefix)
        # A directory bucket lists only whole folders.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        return await list_page(partial(self._send, "GET", prefix, ""), prefix, asked, page)

    async def stat(self, address: str) -> Entry | None:
        if not (key := split(address)[1]):
            return None
        try:
            reply = await self._send("HEAD", address, key)
        except (AuthError, ConfigError):  # the refusal of a HEAD has no body to give its reason
            with contextlib.suppress(FileNotFoundError, DatasetChangedError):
                await self._send("GET", address, key, headers={"Range": "bytes=0-0"}, most=1)
            raise
        if (size := web.size_in(reply.headers)) is not None:
            return web.entry_of(address, size, reply.headers)
        entries, _ = await self.list(address, "")
        return next((each for each in entries if each.path == address), None)

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        key, headers = split(entry.path)[1], web.range_headers(entry, start, size)
        reply = await self._send("GET", entry.path, key, headers=headers, most=size)
        return web.range_of(reply, entry, start, size)

    async def close(self) -> None:
        await self._web.close()

    async def _send(
        self,
        method: str,
        address: str,
        key: str,
        query: str = "",
        headers: web.Headers | None = None,
        most: int = web.PAGE_BYTES,
    ) -> web.Reply:
        """Returns a reply that is a success. Goes on to the bucket's region, if it is named."""
        bucket = split(address)[0]
        for _ in range(2):
            account, route = self._account, await self._route(bucket)
            path = f"{route.path}/{quote(key)}" if key else route.path or "/"
            url = f"{route.origin}{path}?{query}" if query else route.origin + path
            signed = {**(headers or {}), **route.signed(method, path, query)}
            if (reply := await self._web.send(method, url, signed, most)).ok:
                return reply
            region = _region_in(reply)
            if reply.status not in (*web.REDIRECTS, 400) or region in ("", route.region):
                break
            self._regions[bucket] = region
        error = refusal(reply, address)
        if account is self._account and account.is_outdated():
            self._account, self._routes = Account(self._options), {}
        raise error if account is self._account else TransientError(str(error))

    async def _route(self, bucket: str) -> Route:
        where = bucket, self._regions.get(bucket)
        if where not in self._routes:
            self._routes[where] = web.Renewed(partial(self._account.route, *where))
        try:
            route = await self._routes[where].get()
        except (AuthError, ConfigError):  # the files may have been mended by the next request
            self._account, self._routes = Account(self._options), {}
            raise
        except TransientError:
            if self._account.is_outdated():
                self._account, self._routes = Account(self._options), {}
            raise
        if self._account.ca_bundle:
            self._web.connections.ca_bundle = self._account.ca_bundle
        return route


async def list_page(
    get: Callable[[str], Awaitable[web.Reply]], prefix: str, asked: str, page: str
) -> tuple[list[Entry], str]:
    """Does what `Store.list` does. `get` sends a query to the bucket, about keys from `asked`."""
    query = {"continuation-token": page} if page else {}
    query |= {"encoding-type": "url", "list-type": "2", "prefix": asked}
    try:
        reply = await get(urlencode(query, quote_via=quote))
    except FileNotFoundError:
        raise ConfigError(
            f"The bucket of {prefix} does not exist, or the endpoint is no S3 store."
        ) from None
    root, top = web.xml_of(reply), prefix.removesuffix(split(prefix)[1]).removesuffix("/")
    decode = unquote_plus if root.findtext("EncodingType") == "url" else str
    with web.parsing(prefix):
        if not root.tag.startswith("List"):
            raise ValueError
        entries = [
            _entry(f"{top}/{decode(each.findtext('Key', ''))}", each)
            for each in root.iterfind("Contents")
        ]
    truncated = root.findtext("IsTruncated") == "true"
    page = root.findtext("NextContinuationToken", "")
    if truncated and not page:
        raise ConfigError(f"The store cuts its listing of {prefix} short, and cannot go on.")
    return [each for each in entries if each.path.startswith(prefix)], page if truncated else ""


def _entry(address: str, facts: Element) -> Entry:
    size, etag = int(facts.findtext("Size", "")), facts.findtext("ETag", "")
    if generation := facts.findtext("Generation"):  # Google's
        return Entry(address, size, etag, f"#{generation}")
    if etag or not (written := facts.findtext("LastModified")):
        return Entry(address, size, etag)
    return Entry(address, size, "", f"{datetime.fromisoformat(written).timestamp():.0f}")


def _region_in(reply: web.Reply) -> str:
    region = reply.headers.get("x-amz-bucket-region") or web.xml_of(reply).findtext("Region", "")
    return region if _REGION.fullmatch(region) else ""


def refusal(reply: web.Reply, address: str) -> Exception:
    code = web.xml_of(reply).findtext("Code", "")
    if code in _TRANSIENT_CODES and reply.status < 500:
        return TransientError(f"it answers {reply.status} {code}")
    if code == "NoSuchBucket":
        return ConfigError(f"The bucket of {address} does not exist.")
    if code == "InvalidObjectState":
        return web.archived(address)
    if code in _REGION_CODES or reply.status == 301:
        region = _region_in(reply) or "that of the bucket"
        return ConfigError(f"{address} is in another region; set the option region to {region}.")
    if code in _CREDENTIAL_CODES:
        return web.refused(address, code)
    return web.refusal(reply, address, code)
