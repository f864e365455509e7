"""Requests to an S3 store, through aiobotocore. The library's errors become ours here."""

import asyncio
import contextlib
import email.utils
import os
from collections.abc import AsyncIterator, Iterable
from datetime import datetime
from typing import Any

import aiohttp
import botocore.parsers
import botocore.utils
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore import exceptions

from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote.store import (
    CONNECTIONS,
    Store,
    StoreOptions,
    TransientError,
    changed,
    split,
)

_CONNECT_SECONDS, _SILENT_SECONDS = 5, 20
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


def connect(options: StoreOptions) -> Store:
    return _S3(options)


class _S3:
    def __init__(self, options: StoreOptions) -> None:
        self._options = options
        self._client: Any = None
        self._starting = asyncio.Lock()
        self._files: dict[str, object] = {}  # the AWS files, each as the client has seen it
        variable = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self.place = options.endpoint_url or variable or ""

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        bucket, start = split(prefix)
        # A directory bucket lists only whole folders.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        place = {"ContinuationToken": page} if page else {}
        try:
            async with self._request(prefix) as s3:
                reply = await s3.list_objects_v2(Bucket=bucket, Prefix=asked, **place)
        except FileNotFoundError:
            raise ConfigError(
                f"The bucket of {prefix} does not exist, or the endpoint is no S3 store."
            ) from None
        if reply.get("IsTruncated") and not reply.get("NextContinuationToken"):
            raise ConfigError(f"The store cuts its listing of {prefix} short, and cannot go on.")
        entries = [
            _entry(f"s3://{bucket}/{each['Key']}", each["Size"], each)
            for each in reply.get("Contents", ())
            if each["Key"].startswith(start)
        ]
        return entries, reply["NextContinuationToken"] if reply.get("IsTruncated") else ""

    async def stat(self, address: str) -> Entry | None:
        bucket, key = split(address)
        if not key:
            return None
        try:
            async with self._request(address) as s3:
                head = await s3.head_object(Bucket=bucket, Key=key)
        except FileNotFoundError:
            return None
        except (AuthError, ConfigError):  # the refusal of a HEAD has no body to give its reason
            with contextlib.suppress(FileNotFoundError, DatasetChangedError):
                async with self._request(address) as s3:
                    (await s3.get_object(Bucket=bucket, Key=key, Range="bytes=0-0"))["Body"].close()
            raise
        if "ContentLength" in head:
            return _entry(address, head["ContentLength"], head)
        entries, _ = await self.list(address, "")
        return next((each for each in entries if each.path == address), None)

    async def read(self, entry: Entry, start: int, size: int) -> bytes:
        bucket, key = split(entry.path)
        arguments = {"Bucket": bucket, "Key": key}
        if entry.etag:
            arguments["IfMatch"] = entry.etag
        if size < entry.size:
            arguments["Range"] = f"bytes={start}-{start + size - 1}"
        try:
            async with self._request(entry.path) as s3:
                reply = await s3.get_object(**arguments)
                async with reply["Body"] as body:
                    if not _is_as_listed(reply, entry):
                        raise changed(entry.path)
                    span = reply.get("ContentRange", "").removeprefix("bytes").lstrip(" =")
                    if size < entry.size and not span.startswith(f"{start}-{start + size - 1}/"):
                        raise ConfigError(f"The store of {entry.path} does not serve byte ranges.")
                    data: bytes = await body.read()
                    return data
        except FileNotFoundError:
            raise changed(entry.path, "deleted") from None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    @contextlib.asynccontextmanager
    async def _request(self, address: str) -> AsyncIterator[Any]:
        """Lends the library's client for one request. A missing key is a FileNotFoundError."""
        client = None
        try:
            yield (client := self._client or await self._start())
            return
        except exceptions.ClientError as error:
            failure = _translate(error.response, address)
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            failure = AuthError(
                f"There are no AWS credentials for {address}; set them as for any AWS tool, "
                "or set the option anonymous=true for a public bucket."
            )
        except _BROKEN_LINK as error:
            raise TransientError(str(error) or type(error).__name__) from None
        except exceptions.BotoCoreError as error:
            failure = ConfigError(f"Cannot read {address}: {' '.join(str(error).split())}")
        if client and self._retire_if_renewed(client):
            raise TransientError(str(failure))
        raise failure

    def _retire_if_renewed(self, client: Any) -> bool:
        """Whether a client that was refused is out of date, since the AWS files have changed."""
        if client is self._client and self._files != _stamps(self._files):
            self._client = None
            loop = asyncio.get_running_loop()
            loop.call_later(_RETIRED_SECONDS, lambda: loop.create_task(client.close()))
        return client is not self._client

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
    """Returns, for each file, something that changes when the file does."""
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
    """Compares the reply to a GET with the listing, since some stores ignore If-Match."""
    total = str(reply.get("ContentRange") or reply.get("ContentLength")).rpartition("/")[2]
    if total.isdecimal() and int(total) != entry.size:
        return False
    if entry.key.isdecimal() and (written := reply.get("LastModified")):
        return bool(abs(written.timestamp() - int(entry.key)) <= 1)  # headers round to seconds
    return entry.etag.strip('"') in reply.get("ETag", entry.etag)


def _parse_time(value: Any) -> Any:
    """Parses the two usual forms quickly: the library's parser takes a tenth of a read's time."""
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
        return TransientError(f"it answers {status} {code}")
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
        return changed(address)
    if status == 404:
        return FileNotFoundError(address)
    return ConfigError(f"The store refuses {address} with {status} {code}.")
