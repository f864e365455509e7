"""Finds a bucket's URL and credentials as AWS's tools do, and signs requests with them.

botocore decides both. But importing it and making a client take longer than a first batch, so the
plainest settings are read here, and tests hold the two to the same answers. The signature is made
here too, since botocore's costs as much CPU as all the rest of a request.
"""

import contextlib
import functools
import hashlib
import hmac
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from yarl import URL

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.storage.remote import web
from shardwire_server.storage.remote.store import StoreOptions, TransientError

_NO_BODY = hashlib.sha256().hexdigest()
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# Variables and a profile's settings that bear on a URL, besides the region and a given endpoint.
_URL_VARIABLES = ("AWS_USE_", "AWS_S3_", "AWS_IGNORE_", "AWS_DEFAULTS_MODE")
_URL_SETTINGS = re.compile(r"s3|services|use_.*|.*endpoint_urls?")
_PLAIN_BUCKET = re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_PLAIN_REGION = re.compile(r"(af|ap|ca|eu|il|me|mx|sa|us)-[a-z]+-\d")
_DEFAULT_REGION = "us-east-1"


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


class Route(NamedTuple):
    """All that a request to one bucket needs."""

    origin: str
    path: str  # of the bucket; empty where the host names it
    region: str
    service: str = "s3"
    keys: Keys | None = None
    token_header: str = "x-amz-security-token"

    def signed(self, method: str, path: str, query: str) -> dict[str, str]:
        """Returns the headers of Signature Version 4. `query` is encoded and sorted."""
        if not (keys := self.keys):
            return {}
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        host = self.origin.partition("://")[2]
        headers = {"host": host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
        if keys.token:
            headers[self.token_header] = keys.token
        names = ";".join(headers)
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        request = hashlib.sha256("\n".join((method, path, query, lines, names, _NO_BODY)).encode())
        scope = f"{now[:8]}/{self.region}/{self.service}/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request.hexdigest()}"
        signature = hmac.digest(_signing_key(keys.secret_key, scope), text.encode(), "sha256")
        headers["Authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return headers


@functools.lru_cache(16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


class Account:
    """The AWS variables and files, as they were when this was made. `route` may block."""

    def __init__(self, options: StoreOptions) -> None:
        self._options, self._variables = options, dict(os.environ)
        self._files = [os.path.expanduser(os.environ.get(*each)) for each in _FILES.items()]
        self._stamps = list(map(_stamp, self._files))
        self._session: Any = None
        self._had_keys = False
        self._clients: dict[str | None, Any] = {}
        self.ca_bundle = os.environ.get("AWS_CA_BUNDLE")
        self.endpoint = (
            options.endpoint_url
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )

    def is_outdated(self) -> bool:
        return self._stamps != list(map(_stamp, self._files))

    def route(self, bucket: str, region: str | None = None) -> Route:
        variables, profile = self._variables, self._profile()
        self.ca_bundle = self.ca_bundle or profile.get("ca_bundle")
        region = (
            region
            or self._options.region
            or variables.get("AWS_REGION")
            or variables.get("AWS_DEFAULT_REGION")
            or profile.get("region")
        )
        endpoint = self.endpoint and web.endpoint(self.endpoint)
        keys = None if self._options.anonymous else self._keys(bucket)
        if (
            any(name.startswith(_URL_VARIABLES) for name in variables)
            or any(map(_URL_SETTINGS.fullmatch, profile))
            or not _PLAIN_BUCKET.fullmatch(bucket)
            or not (endpoint or _PLAIN_REGION.fullmatch(region or _DEFAULT_REGION))
        ):
            return self._by_rules(bucket, region, keys)
        region = region or _DEFAULT_REGION
        host = "s3.amazonaws.com" if region == _DEFAULT_REGION else f"s3.{region}.amazonaws.com"
        if endpoint or self._options.path_style:
            return _route(f"{endpoint or f'https://{host}'}/{bucket}", region, "s3", keys)
        return _route(f"https://{bucket}.{host}", region, "s3", keys)

    def _profile(self) -> dict[str, Any]:
        if not any(self._stamps):
            return {}
        with self._botocore() as session:
            return dict(session.get_scoped_config())

    def _keys(self, bucket: str) -> Keys:
        get = self._variables.get
        access, secret = get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY")
        if access and secret and not get("AWS_CREDENTIAL_EXPIRATION"):
            token = get("AWS_SECURITY_TOKEN") or get("AWS_SESSION_TOKEN")
            return Keys(access.strip(), secret.strip(), token and token.strip())
        with self._botocore() as session:
            if credentials := session.get_credentials():
                keys, self._had_keys = Keys(*credentials.get_frozen_credentials()[:3]), True
                return keys
        raise AuthError(
            f"There are no AWS credentials for s3://{bucket}; set them as for any AWS tool, "
            "or set the option anonymous=true for a public bucket."
        )

    def _by_rules(self, bucket: str, region: str | None, keys: Keys | None) -> Route:
        """Has botocore prepare a request, and stops it before it is signed."""
        with self._botocore() as session:
            client = self._clients.get(region) or self._client(session, region)
            try:
                client.head_bucket(Bucket=bucket)
            except _Prepared as prepared:
                url, signed_region, service = prepared.args
            route = _route(url, signed_region, service, keys)
            if not keys or route.service != "s3express":
                return route
            lent = client.create_session(Bucket=bucket)["Credentials"]  # for five minutes
        keys = Keys(lent["AccessKeyId"], lent["SecretAccessKey"], lent["SessionToken"])
        return route._replace(keys=keys, token_header="x-amz-s3session-token")

    def _client(self, session: Any, region: str | None) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        def stop(request: Any, region_name: str, signing_name: str, **_: object) -> None:
            signing = request.context.get("signing", {})
            service = signing.get("signing_name", signing_name)
            raise _Prepared(request.url, signing.get("region", region_name), service)

        config = Config(
            signature_version=UNSIGNED if self._options.anonymous else None,
            s3={"addressing_style": "path"} if self._options.path_style else None,
            retries={"total_max_attempts": 1},
        )
        url = self._options.endpoint_url
        client = session.create_client("s3", region, endpoint_url=url, config=config)
        self._clients[region] = client
        client.meta.events.register_first("before-sign.s3.HeadBucket", stop)
        return client

    @contextlib.contextmanager
    def _botocore(self) -> Iterator[Any]:
        """Lends the library's session. Its errors become ours here."""
        import botocore.session
        from botocore import exceptions

        try:
            self._session = self._session or botocore.session.get_session()
            yield self._session
        except (exceptions.HTTPClientError, exceptions.ConnectionError) as error:
            raise TransientError(web.without_urls(error)) from None
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
            code = error.response["Error"].get("Code", "")
            if status >= 500 or status == 429 or code.startswith("Throttling"):
                raise TransientError(str(error)) from None
            kind = ConfigError if status == 404 else AuthError
            raise kind(f"AWS gives no credentials: {error}") from None
        except exceptions.CredentialRetrievalError as error:
            failure = TransientError if self._had_keys else AuthError
            raise failure(f"AWS gives no credentials: {web.without_urls(error)}") from None
        except (exceptions.PartialCredentialsError, RuntimeError) as error:  # the latter: expired
            raise AuthError(f"There are no AWS credentials: {error}") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise ConfigError(f"Cannot read from S3: {' '.join(str(error).split())}") from None


class _Prepared(Exception):
    """Holds a bucket's URL, and the region and the service to sign for."""


def _route(url: str, region: str, service: str, keys: Keys | None) -> Route:
    parsed = URL(url)
    return Route(str(parsed.origin()), parsed.raw_path.rstrip("/"), region, service, keys)


def _stamp(path: str) -> tuple[int, ...] | None:
    """Returns something that changes when a file does, or None if it is missing or empty."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_ino, status.st_ctime_ns) if status.st_size else None
