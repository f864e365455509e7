"""Requests to an S3 store. The library's errors become ours here, and nowhere else.

They run on an event loop in a thread of their own, which each process starts for itself, so that
they work after a fork and never hold up a server's loop.
"""

import asyncio
import atexit
import contextlib
import email.utils
import logging
import math
import os
import random
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from datetime import datetime
from typing import Any, TypeVar

import aiohttp
import botocore.parsers
import botocore.utils
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions

from shardwire_core import counters
from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError, UnavailableError
from shardwire_core.per_process import PerProcess
from shardwire_server.storage.remote.addresses import SCHEME, Entry, StoreOptions, split

# Enough to keep one core busy when each takes 100 ms.
CONNECTIONS = 64
# A page of a listing costs about as much as looking up this many keys one by one.
_KEYS_WORTH_A_PAGE = 50
_CONNECT_SECONDS, _SILENT_SECONDS = 5, 20
# Pauses between tries, before jitter. After the last it is the caller's turn to be patient.
_PAUSE_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_CLOSE_SECONDS = 1.0
# A client whose credentials were replaced is kept this long, for the requests that it has begun.
_RETIRED_SECONDS = 600
# AWS reserves these endings for directory buckets and their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")

_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
_REGION_CODES = {
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "PermanentRedirect",
    "301",
}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "TokenRefreshRequired"}
_BROKEN_LINK = (
    exceptions.HTTPClientError,
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    botocore.parsers.ResponseParserError,
    aiohttp.ClientError,
    OSError,
)

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()
_loop: PerProcess[asyncio.AbstractEventLoop] = PerProcess()
_T = TypeVar("_T")


def _start_loop() -> asyncio.AbstractEventLoop:
    # Not epoll, whose set of sockets a forked child shares, and would empty as it exits.
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())
    # Readers get every failure. What comes here is about connections that an exit left behind.
    loop.set_exception_handler(lambda _, context: _log.debug("%s", context["message"]))
    threading.Thread(target=loop.run_forever, name="shardwire-s3", daemon=True).start()
    return loop


class _Retry(Exception):
    """A request failed in a way that may pass."""


class Store:
    """Belongs to one process. Its coroutines go through `run`."""

    def __init__(self, options: StoreOptions) -> None:
        self._options = options
        self._client: Any = None
        self._starting = asyncio.Lock()
        self._files: dict[str, object] = {}  # the AWS files, each as the client has seen it
        atexit.register(self._close, os.getpid())
        variable = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        # Tells this store from others, whose objects may have the same names and ETags.
        self.place = options.endpoint_url or variable or ""

    def run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Runs a coroutine on this process's loop for stores, and waits for it."""
        call = asyncio.run_coroutine_threadsafe(coroutine, _loop.get(_start_loop))
        try:
            return call.result()
        finally:
            call.cancel()  # after Ctrl-C

    async def list(self, prefix: str, most_pages: float = math.inf) -> list[Entry]:
        """The objects whose address starts with this text, less folder markers, in byte order."""
        bucket, start = split(prefix)
        # A directory bucket lists only whole folders.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        found: list[Entry] = []
        place: dict[str, str] = {}
        while True:
            try:
                page = await self._request(
                    prefix, lambda s3: s3.list_objects_v2(Bucket=bucket, Prefix=asked, **place)
                )
            except FileNotFoundError:
                raise ConfigError(
                    f"The bucket of {prefix} does not exist, or the endpoint is no S3 store."
                ) from None
            found += (
                _entry(f"{SCHEME}{bucket}/{each['Key']}", each["Size"], each)
                for each in page.get("Contents", ())
                if each["Key"].startswith(start) and not each["Key"].endswith("/")
            )
            if not page.get("IsTruncated") or (most_pages := most_pages - 1) <= 0:
                return sorted(found)  # code points sort as their UTF-8 does; stores differ
            if "NextContinuationToken" not in page:
                raise ConfigError(
                    f"The store cuts its listing of {prefix} short, and cannot go on."
                )
            place["ContinuationToken"] = page["NextContinuationToken"]

    async def look_up(self, addresses: Sequence[str]) -> "Sequence[Entry | None]":
        """None for each that does not exist."""
        listed: dict[str, Entry] = {}
        shared = os.path.commonprefix(addresses)  # noqa: RUF071
        if len(addresses) > _KEYS_WORTH_A_PAGE and "/" in shared.removeprefix(SCHEME):
            with contextlib.suppress(AuthError):  # reading may be allowed where listing is not
                entries = await self.list(shared, len(addresses) // _KEYS_WORTH_A_PAGE)
                listed = {entry.path: entry for entry in entries}
        found = [listed.get(address) for address in addresses]
        queue = ((at, address) for at, address in enumerate(addresses) if not found[at])

        async def work() -> None:
            for at, address in queue:
                found[at] = await self._look_up(address)

        workers = [asyncio.create_task(work()) for _ in range(min(CONNECTIONS, len(addresses)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return found

    async def read(self, entry: Entry, start: int, size: int) -> bytes:
        """Bytes of the object as it was listed, or DatasetChangedError."""
        bucket, key = split(entry.path)
        arguments = {"Bucket": bucket, "Key": key}
        if entry.etag:
            arguments["IfMatch"] = entry.etag
        if size < entry.size:
            arguments["Range"] = f"bytes={start}-{start + size - 1}"

        async def get(s3: Any) -> bytes:
            reply = await s3.get_object(**arguments)
            async with reply["Body"] as body:
                if not _is_as_listed(reply, entry):
                    raise _changed(entry.path, "overwritten")
                span = reply.get("ContentRange", "").removeprefix("bytes").lstrip(" =")
                if size < entry.size and not span.startswith(f"{start}-{start + size - 1}/"):
                    raise ConfigError(f"The store of {entry.path} does not serve byte ranges.")
                data: bytes = await body.read()
            counters.add(("store_bytes",), len(data))
            if len(data) > size:  # which only a reply without a length can be
                raise _changed(entry.path, "overwritten")
            if len(data) < size:
                raise _Retry(f"{len(data):,} of {size:,} bytes arrived")
            return data

        try:
            return await self._request(entry.path, get)
        except FileNotFoundError:
            raise _changed(entry.path, "deleted") from None

    async def _look_up(self, address: str) -> Entry | None:
        bucket, key = split(address)
        if not key:
            return None

        async def ask_why(s3: Any) -> None:
            reply = await s3.get_object(Bucket=bucket, Key=key, Range="bytes=0-0")
            reply["Body"].close()

        try:
            head = await self._request(address, lambda s3: s3.head_object(Bucket=bucket, Key=key))
        except FileNotFoundError:
            return None
        except (AuthError, ConfigError):  # the refusal of a HEAD has no body to give its reason
            with contextlib.suppress(FileNotFoundError, DatasetChangedError):
                await self._request(address, ask_why)
            raise
        if "ContentLength" not in head:
            return next(
                (each for each in await self.list(address, 1) if each.path == address), None
            )
        return _entry(address, head["ContentLength"], head)

    async def _request(self, address: str, send: Callable[[Any], Awaitable[_T]]) -> _T:
        """Raises FileNotFoundError for a missing key."""
        for pause in (*_PAUSE_SECONDS, None):
            client = None
            try:
                client = self._client or await self._start()
                counters.add(("store_requests",))
                return await send(client)
            except exceptions.ClientError as error:
                failure = _translate(error.response, address)
            except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
                failure = AuthError(
                    f"There are no AWS credentials for {address}; set them as for any AWS tool, "
                    "or set the option anonymous=true for a public bucket."
                )
            except (_Retry, *_BROKEN_LINK) as error:
                failure = _Retry(str(error) or type(error).__name__)
            except exceptions.BotoCoreError as error:
                failure = ConfigError(f"Cannot read {address}: {' '.join(str(error).split())}")
            if not isinstance(failure, _Retry):
                if pause is None or not (client and self._retire_if_renewed(client)):
                    raise failure
                continue
            if pause is not None:
                _log.info("Trying %s again: %s", address, failure)
                await asyncio.sleep(_jitter.uniform(pause / 2, pause))
        raise UnavailableError(
            f"The store does not deliver {address}: {str(failure).rstrip('.')}.", shard=address
        )

    def _retire_if_renewed(self, client: Any) -> bool:
        """Whether a client that was refused is out of date, since the AWS files have changed."""
        if client is self._client and self._files != _stamps(self._files):
            self._client = None
            loop = asyncio.get_running_loop()
            loop.call_later(_RETIRED_SECONDS, lambda: loop.create_task(client.close()))
        return client is not self._client

    def _close(self, owner: int) -> None:
        if self._client and os.getpid() == owner:  # a forked child leaves its parent's connections
            closing = asyncio.run_coroutine_threadsafe(self._client.close(), _loop.get(_start_loop))
            with contextlib.suppress(TimeoutError):
                closing.result(_CLOSE_SECONDS)

    async def _start(self) -> Any:
        options = self._options
        config = AioConfig(
            signature_version=botocore.UNSIGNED if options.anonymous else None,
            s3={"addressing_style": "path"} if options.path_style else None,
            max_pool_connections=CONNECTIONS,
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_SILENT_SECONDS,
            retries={"total_max_attempts": 1},  # its own would not cover a body that breaks off
            response_checksum_validation="when_required",  # some stores refuse its header
        )
        region = options.region or os.environ.get("AWS_REGION") or None  # botocore ignores this one
        async with self._starting:
            if self._client is None:
                session = get_session()
                files = map(session.get_config_variable, ("credentials_file", "config_file"))
                self._files = _stamps(map(os.path.expanduser, files))
                parsers = session.get_component("response_parser_factory")
                parsers.set_parser_defaults(timestamp_parser=_parse_time)
                try:
                    self._client = await session.create_client(
                        "s3", region, endpoint_url=options.endpoint_url, config=config
                    ).__aenter__()
                except ValueError as error:
                    raise ConfigError(f"{error}; write it like https://HOST:PORT.") from None
        return self._client


def _stamps(paths: Iterable[str]) -> dict[str, object]:
    """For each file, something that changes when the file does."""
    stamps: dict[str, object] = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps[path] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


def _entry(address: str, size: int, facts: dict[str, Any]) -> Entry:
    etag, written = facts.get("ETag", ""), facts.get("LastModified")
    return Entry(address, size, etag, "" if etag or not written else f"{written.timestamp():.0f}")


def _is_as_listed(reply: dict[str, Any], entry: Entry) -> bool:
    """Goes by what a reply to a GET tells, since some stores ignore If-Match."""
    total = str(reply.get("ContentRange") or reply.get("ContentLength")).rpartition("/")[2]
    if total.isdecimal() and int(total) != entry.size:
        return False
    if entry.key.isdecimal() and (written := reply.get("LastModified")):
        return bool(abs(written.timestamp() - int(entry.key)) <= 1)  # headers round to seconds
    return entry.etag.strip('"') in reply.get("ETag", entry.etag)


def _parse_time(value: Any) -> Any:
    """The library's own parser takes a tenth of a read's time, and runs for every listed key."""
    with contextlib.suppress(ValueError):
        if str(value).endswith("Z"):
            return datetime.fromisoformat(value)
        if str(value).endswith(" GMT"):
            return email.utils.parsedate_to_datetime(value)
    return botocore.utils.parse_timestamp(value)


def _translate(response: dict[str, Any], address: str) -> Exception:
    code = response.get("Error", {}).get("Code", "")
    metadata = response.get("ResponseMetadata", {})
    status = metadata.get("HTTPStatusCode", 0)
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return _Retry(f"it answers {status} {code}")
    if code == "NoSuchBucket":
        return ConfigError(f"The bucket of {address} does not exist.")
    if code == "InvalidObjectState":
        return ConfigError(
            f"{address} is archived; restore it in the store before it is read.", shard=address
        )
    if code in _REGION_CODES:
        region = metadata.get("HTTPHeaders", {}).get("x-amz-bucket-region")
        region = region or response["Error"].get("Region") or "that of the bucket"
        return ConfigError(f"{address} is in another region; set the option region to {region}.")
    if status in (401, 403) or code in _CREDENTIAL_CODES:
        return AuthError(
            f"The store refuses these credentials for {address} ({code}).", shard=address
        )
    if status in (412, 416):
        return _changed(address, "overwritten")
    if status == 404:
        return FileNotFoundError(address)
    return ConfigError(f"The store refuses {address} with {status} {code}.")


def _changed(address: str, how: str) -> DatasetChangedError:
    return DatasetChangedError(f"{address} was {how} after it was listed.", shard=address)
