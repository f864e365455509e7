"""Any web server. It lists nothing, and may redirect, or ignore ranges."""

import asyncio
import base64
import contextlib
import netrc
import os
from collections.abc import AsyncGenerator
from urllib.parse import quote, unquote

from yarl import URL

from shardwire_core.errors import ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote import unversioned, web
from shardwire_server.storage.remote.store import (
    Access,
    Store,
    TransientError,
    no_listing,
    scheme_of,
    split,
)

# An address is a URL already, so only what no URL can hold is encoded.
_AS_WRITTEN = "%/:?@[]!$&'()*+,;="


def connect(options: Access) -> Store:
    return _Http(options)


class _Http:
    def __init__(self, options: Access) -> None:
        self.place = web.endpoint(options.endpoint_url) if options.endpoint_url else ""
        self._web, self._secrets = web.Web(), dict(options.secrets)
        # For the files that a sharded name stands for, and those that lie beside one.
        self._secrets |= {_folder_of(name): each for name, each in options.secrets}
        self._logins = web.Renewed(dict if options.anonymous else _netrc_logins)

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        raise no_listing(prefix)

    async def stat(self, address: str) -> Entry | None:
        # Not by HEAD, since a URL is signed for one method.
        reply = await self._get(address, {"Range": "bytes=0-0"}, 1)
        if (now := reply.headers.get("Date")) and now == reply.headers.get("Last-Modified"):
            # Another write in this second would keep the time, and an ETag that is made of it.
            await asyncio.sleep(1)
            reply = await self._get(address, {"Range": "bytes=0-0"}, 1)
        if not reply.ok and reply.status != 416:  # which is the answer for an empty file
            raise web.refusal(reply, address)
        size = 0 if reply.status == 416 else web.size_in(reply.headers)
        entry = web.entry_of(address, size or 0, reply.headers if size != 0 else {})
        if size != 0 and not (entry.etag or entry.key):
            entry = await unversioned.hashed(address, self._chunks(address, None))
            if size not in (None, entry.size):
                raise TransientError(f"{entry.size:,} of {size:,} bytes arrived")
        elif size is None:
            size = sum([len(chunk) async for chunk in self._chunks(address, None)])
            entry = entry._replace(size=size)
        return entry

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        if not unversioned.is_hashed(entry):
            return await self._range(entry, start, size)
        first, wider = unversioned.widened(entry, start, size)
        unversioned.check(entry, first, wider, data := await self._range(entry, first, wider))
        return data[start - first : start - first + size]

    def read_whole(self, entry: Entry) -> AsyncGenerator[bytes, None]:
        chunks = self._chunks(entry.path, entry)
        return unversioned.checked(entry, chunks) if unversioned.is_hashed(entry) else chunks

    async def close(self) -> None:
        await self._web.close()

    def advice_on_host(self, address: str) -> str:
        """A login is for one host already, but must not go there unencrypted."""
        if scheme_of(address) == "https":
            return ""
        origin = web.endpoint(f"http://{split(address)[0].rpartition('@')[2]}")
        has_login = not any(self._secret(address) or ()) and URL(origin).host in _netrc_logins()
        return f"set the option endpoint_url={origin}" if has_login else ""

    async def _range(self, entry: Entry, start: int, size: int) -> memoryview:
        reply = await self._get(entry.path, web.range_headers(entry, start, size), size)
        if not reply.ok:
            raise web.refusal(reply, entry.path)
        return web.range_of(reply, entry, start, size)

    async def _get(self, address: str, headers: web.Headers, most: int) -> web.Reply:
        url, login = await self._locate(address)
        return await self._web.send("GET", url, {**headers, **login}, most, redirects=True)

    async def _chunks(self, address: str, entry: Entry | None) -> AsyncGenerator[bytes, None]:
        url, headers = await self._locate(address)
        headers |= web.range_headers(entry, 0, entry.size) if entry else {}
        async with self._web.open("GET", url, headers, redirects=True) as (response, target):
            if response.status != 200:
                reply = web.Reply(response.status, response.headers, memoryview(b""), target)
                raise web.refusal(reply, address)
            if entry:
                web.check_version(response.headers, entry)
            async for chunk in response.chunks():
                yield chunk

    async def _locate(self, address: str) -> tuple[str, dict[str, str]]:
        """Returns the URL with its query, and the header that logs in."""
        authority, path = split(address)
        digest, _, host = authority.rpartition("@")
        secret = self._secret(address)
        if digest and not secret:
            raise ConfigError(f"{address} needs its URL's query, which a snapshot does not keep.")
        user, query = secret or ("", "")
        origin = self.place or web.endpoint(f"{scheme_of(address)}://{host}")
        url = f"{origin}/" + quote(f"{path}?{query}" if query else path, _AS_WRITTEN)
        if user:
            user = unquote(user if ":" in user else f"{user}:")
        elif not query:  # S3 refuses a signed URL that comes with a login
            user = (await self._logins.get()).get(URL(origin).host or "", "")
        login = {"Authorization": f"Basic {base64.b64encode(user.encode()).decode()}"}
        return url, login if user else {}

    def _secret(self, address: str) -> tuple[str, str] | None:
        secret, folder = self._secrets.get(address), address
        while not secret and (folder := folder.rpartition("/")[0]):
            secret = self._secrets.get(folder + "/")
        return secret


def _folder_of(name: str) -> str:
    """Never leaves out the host, or the folder would hold every URL."""
    return (name.rpartition("/")[0] if name.count("/") > 2 else name) + "/"


def _netrc_logins() -> dict[str, str]:
    """Returns `user:password` for each host that is named. The default entry is for no host."""
    try:
        with contextlib.suppress(FileNotFoundError):
            hosts = netrc.netrc(os.environ.get("NETRC")).hosts
            return {host: f"{e[0]}:{e[2]}" for host, e in hosts.items() if host != "default"}
    except (netrc.NetrcParseError, OSError, UnicodeError):  # whose text may quote a password
        raise ConfigError(
            "The .netrc file cannot be parsed, or others may read it; mend it, or set the option "
            "anonymous=true."
        ) from None
    return {}
