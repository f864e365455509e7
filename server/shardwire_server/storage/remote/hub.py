"""The Hugging Face Hub. A revision is turned into a commit once, and all else asks for that.

The Hub limits how often a file may be asked for, but sends large ones on to a signed URL of a CDN.
That URL is kept for the file's other ranges.
"""

import asyncio
import copy
import os
import re
from urllib.parse import quote, unquote

import msgspec
from yarl import URL

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote import web
from shardwire_server.storage.remote.store import Store, StoreOptions, TransientError, split

_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_QUERY = re.compile(r'<[^>?]*\?([^>]*)>\s*;\s*rel="?next')
_RESET_SECONDS = re.compile(r";\s*t=(\d+)")
_MOST_LINKS = 16_384
_MOST_REDIRECTS = 5


class _Revision(msgspec.Struct):
    sha: str


class _Large(msgspec.Struct):
    oid: str


class _Item(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0
    lfs: _Large | None = None


def connect(options: StoreOptions) -> Store:
    return _Hub(options)


class _Hub:
    """An entry's `etag` is the hash of the file's content, and its `key` is `@` and the commit."""

    def __init__(self, options: StoreOptions) -> None:
        given = options.endpoint_url or os.environ.get("HF_ENDPOINT")
        self.place = web.endpoint(given or "https://huggingface.co")
        self._web, self._login = web.Web(), web.Renewed(dict if options.anonymous else _log_in)
        self._commits: dict[str, str] = {}
        self._resolving = asyncio.Lock()
        self._links: dict[Entry, asyncio.Task[web.Reply]] = {}

    def pinned(self, commits: dict[str, str]) -> Store:
        other = copy.copy(self)
        other._commits = commits
        return other

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        (bucket, start), commit = split(prefix), await self._commit(prefix)
        folder = quote(start.rpartition("/")[0], safe="")
        url = f"{self._api(bucket)}/tree/{commit}/{folder}".removesuffix("/")
        try:
            reply = await self._ask(f"{url}?{page or 'recursive=true'}", prefix)
        except FileNotFoundError:
            if page:
                raise ConfigError(f"The Hub cuts its listing of {prefix} short.") from None
            return [], ""
        with web.parsing(prefix):
            items = msgspec.json.decode(reply.body, type=tuple[_Item, ...])
        entries = [
            Entry(f"hf://{bucket}/{item.path}", item.size, (item.lfs or item).oid, f"@{commit}")
            for item in items
            if item.type == "file" and item.path.startswith(start)
        ]
        onward = _NEXT_QUERY.search(reply.headers.get("Link", ""))  # a mirror's may name the Hub
        return entries, onward[1] if onward else ""

    async def stat(self, address: str) -> Entry | None:
        if not split(address)[1]:
            return None
        commit = await self._commit(address)
        headers = (await self._head(address, commit)).headers
        etag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
        with web.parsing(address):
            size = int(headers.get("X-Linked-Size") or headers.get("Content-Length", ""))
        return Entry(address, size, etag.removeprefix("W/").strip('"'), f"@{commit}")

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        url, login = self._file(entry.path, entry.key[1:]), await self._login.get()
        link = None
        if size < entry.size:
            url, link = await self._link(entry)
        at_home = web.same_origin(URL(url, encoded=True), URL(self.place))
        headers = web.range_headers(entry, start, size, if_match=False) | (login if at_home else {})
        reply = await self._web.send("GET", url, headers, size, redirects=True)
        if reply.ok:
            return web.range_of(reply, entry, start, size, by_etag=False)
        if web.same_origin(reply.url, URL(self.place)):
            raise _refusal(reply, entry.path)
        if reply.status in (400, 401, 403, 404, 410):  # the link has expired
            if link and self._links.get(entry) is link:
                del self._links[entry]
            raise TransientError(f"the Hub's CDN answers {reply.status}")
        raise web.refusal(reply, entry.path)

    async def close(self) -> None:
        await self._web.close()

    async def _link(self, entry: Entry) -> tuple[str, asyncio.Task[web.Reply]]:
        """Returns where the file's bytes are, and the one request that all its readers share."""
        if not (link := self._links.get(entry)):
            if len(self._links) >= _MOST_LINKS:
                del self._links[next(iter(self._links))]
            link = self._links[entry] = asyncio.create_task(self._head(entry.path, entry.key[1:]))
        try:
            reply = await asyncio.shield(link)
        except Exception:
            if self._links.get(entry) is link:
                del self._links[entry]
            raise
        return str(reply.url if reply.ok else web.redirected(reply.url, reply.headers)), link

    async def _head(self, address: str, commit: str) -> web.Reply:
        """Follows redirects up to the one that leaves the Hub, which describes the file."""
        url = URL(self._file(address, commit), encoded=True)
        for _ in range(_MOST_REDIRECTS):
            if (reply := await self._web.send("HEAD", str(url), await self._login.get())).ok:
                return reply
            if reply.status not in web.REDIRECTS:
                break
            if not web.same_origin(url := web.redirected(url, reply.headers), reply.url):
                if "X-Linked-Size" in reply.headers:
                    return reply
                raise ConfigError(f"{self.place} redirects {address} to {url.host}, with no size.")
        raise _refusal(reply, address)

    async def _commit(self, address: str) -> str:
        bucket = split(address)[0]
        async with self._resolving:
            if bucket not in self._commits:
                revision = quote(unquote(bucket.partition("@")[2] or "main"), safe="")
                url = f"{self._api(bucket)}/revision/{revision}?expand=sha"
                try:
                    reply = await self._ask(url, address)
                except FileNotFoundError:
                    raise ConfigError(f"{self.place} does not know hf://{bucket}.") from None
                with web.parsing(address):
                    commit = msgspec.json.decode(reply.body, type=_Revision).sha
                    if not _COMMIT.fullmatch(commit):
                        raise ValueError
                self._commits[bucket] = commit
        return self._commits[bucket]

    async def _ask(self, url: str, address: str) -> web.Reply:
        reply = await self._web.send("GET", url, await self._login.get(), redirects=True)
        if not reply.ok:
            raise _refusal(reply, address)
        return reply

    def _api(self, bucket: str) -> str:
        name = _repository(bucket)
        return f"{self.place}/api/{'models/' if name.count('/') == 1 else ''}{name}"

    def _file(self, address: str, commit: str) -> str:
        bucket, path = split(address)
        return f"{self.place}/{_repository(bucket)}/resolve/{quote(commit)}/{quote(path)}"


def _repository(bucket: str) -> str:
    """Returns `datasets/ORG/NAME`, or `ORG/NAME` for a model."""
    return quote(bucket.partition("@")[0].removeprefix("models/"))


def _log_in() -> dict[str, str]:
    from huggingface_hub import get_token

    return {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}


def _refusal(reply: web.Reply, address: str) -> Exception:
    code, bucket = reply.headers.get("X-Error-Code", ""), split(address)[0]
    if code == "RevisionNotFound":
        return ConfigError(f"The revision of {address} does not exist.")
    if code == "GatedRepo":
        return AuthError(f"hf://{bucket} is gated; accept its terms on the Hub, and set HF_TOKEN.")
    if code == "RepoNotFound" or reply.status == 401:  # the Hub does not tell the two apart
        return AuthError(
            f"hf://{bucket} does not exist, or needs another token; check its name and HF_TOKEN."
        )
    if reply.status == 429 and (reset := _RESET_SECONDS.search(reply.headers.get("RateLimit", ""))):
        return TransientError("the Hub's rate limit is reached", int(reset[1]))
    return web.refusal(reply, address, code)
