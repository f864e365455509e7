"""Google Cloud Storage, by its XML API, whose listings and refusals are those of S3."""

import os
from functools import partial
from typing import Any
from urllib.parse import quote

from shardwire_core.errors import AuthError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote import s3, web
from shardwire_server.storage.remote.store import (
    Store,
    StoreOptions,
    TransientError,
    changed,
    split,
)

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"


def connect(options: StoreOptions) -> Store:
    return _Gcs(options)


class _Gcs:
    """An entry's `key` is `#` and the object's generation."""

    def __init__(self, options: StoreOptions) -> None:
        emulator = None if options.endpoint_url else os.environ.get("STORAGE_EMULATOR_HOST")
        if emulator and "://" not in emulator:
            emulator = f"http://{emulator}"
        self.place = web.endpoint(
            options.endpoint_url or emulator or "https://storage.googleapis.com"
        )
        self._web = web.Web()
        self._credentials: Any = None
        self._login = web.Renewed(dict if options.anonymous or emulator else self._log_in)

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        get = partial(self._send, "GET", prefix, "", {})
        return await s3.list_page(get, prefix, split(prefix)[1], page)

    async def stat(self, address: str) -> Entry | None:
        if not (key := split(address)[1]):
            return None
        headers = (await self._send("HEAD", address, key, {})).headers
        with web.parsing(address):
            size = int(headers.get("x-goog-stored-content-length") or str(web.size_in(headers)))
        entry, generation = web.entry_of(address, size, headers), headers.get("x-goog-generation")
        return entry._replace(key=f"#{generation}") if generation else entry

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        generation = entry.key[1:] if entry.key.startswith("#") else ""
        headers = web.range_headers(entry, start, size, if_match=not generation)
        if generation:  # the ETag of a composite object also changes with its metadata
            headers["x-goog-if-generation-match"] = generation
        reply = await self._send("GET", entry.path, split(entry.path)[1], headers, most=size)
        if generation and reply.headers.get("x-goog-generation", generation) != generation:
            raise changed(entry.path)
        return web.range_of(reply, entry, start, size, by_etag=not generation)

    async def close(self) -> None:
        await self._web.close()

    async def _send(
        self,
        method: str,
        address: str,
        key: str,
        headers: web.Headers,
        query: str = "",
        most: int = web.PAGE_BYTES,
    ) -> web.Reply:
        url = f"{self.place}/{quote(split(address)[0])}"
        url += f"/{quote(key)}" if key else f"?{query}"
        headers = {**headers, **await self._login.get()}
        if key:  # or Google would unpack an object that is stored with gzip, and ignore the range
            headers = {**headers, "Accept-Encoding": "gzip"}
        if not (reply := await self._web.send(method, url, headers, most)).ok:
            raise s3.refusal(reply, address)
        return reply

    def _log_in(self) -> dict[str, str]:
        import google.auth
        from google.auth import exceptions
        from google.auth.transport.requests import Request

        headers: dict[str, str] = {}
        try:
            self._credentials = self._credentials or google.auth.default([_SCOPE])[0]
            if not self._credentials.valid:
                self._credentials.refresh(Request())
        except exceptions.GoogleAuthError as error:
            # An outage of a machine's metadata service comes wrapped in a RefreshError.
            cause = error.__cause__ if self._credentials and self._credentials.token else None
            outage = any(isinstance(each, exceptions.TransportError) for each in (error, cause))
            if outage or error.retryable:
                raise TransientError(web.without_urls(error)) from None
            raise AuthError(
                "There are no Google credentials; run `gcloud auth application-default login`, or "
                f"set the option anonymous=true for a public bucket. {web.without_urls(error)}"
            ) from None
        self._credentials.apply(headers)
        return headers
