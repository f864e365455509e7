"""Azure Blob Storage, also for accounts with a hierarchical namespace (Data Lake Gen2)."""

import base64
import email.utils
import hmac
import os
import re
import time
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree.ElementTree import Element

from shardwire_core.errors import AuthError, ConfigError
from shardwire_server.storage.files import Entry
from shardwire_server.storage.remote import web
from shardwire_server.storage.remote.store import Store, StoreOptions, TransientError, split

# Listings of this version can hold names that XML cannot.
_VERSION = "2021-12-02"
_SCOPE = "https://storage.azure.com/.default"
_RENEWAL_SECONDS = 300  # before a token expires
_ACCOUNT = re.compile(r"[a-z0-9]+")
# Credentials go only to Azure's own clouds, whatever host an address names.
_HOST = re.compile(
    r"([a-z0-9]+)(?:\.(?:dfs|blob)\.(core\.(?:windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)))?"
)


def connect(options: StoreOptions) -> Store:
    return _Azure(options)


class _Azure:
    def __init__(self, options: StoreOptions) -> None:
        pairs = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
        given = {k.strip().lower(): v.strip() for k, _, v in (p.partition("=") for p in pairs)}

        def setting(field: str, *variables: str) -> str:
            values = (os.environ.get(f"AZURE_STORAGE_{name}", "").strip() for name in variables)
            return given.get(field) or next(filter(None, values), "")

        # The variables' key, signature and endpoint are for their own account, if they name one.
        self._owner = setting("accountname", "ACCOUNT", "ACCOUNT_NAME")
        key_variables = () if given.get("sharedaccesssignature") else ("KEY", "ACCOUNT_KEY")
        self._key = setting("accountkey", *key_variables)
        self._sas = setting("sharedaccesssignature", "SAS_TOKEN").removeprefix("?")
        self._own_endpoint = setting("blobendpoint") and web.endpoint(setting("blobendpoint"))
        self._suffix = setting("endpointsuffix") or "core.windows.net"
        self._endpoint = options.endpoint_url and web.endpoint(options.endpoint_url)
        self._account, self._anonymous = options.account or self._owner, options.anonymous
        self._web, self._bearer = web.Web(), web.Renewed(self._log_in)
        self._identity: Any = None
        self._token: Any = None
        self.place = f"{self._endpoint or self._own_endpoint}/{self._account}"

    async def list(self, prefix: str, page: str) -> tuple[list[Entry], str]:
        start = split(prefix)[1]
        query = {"comp": "list", "marker": page, "prefix": start, "restype": "container"}
        try:
            reply = await self._send("GET", prefix, "", {k: v for k, v in query.items() if v}, {})
        except FileNotFoundError:
            raise ConfigError(f"The container of {prefix} does not exist, or is private.") from None
        root, top = web.xml_of(reply), prefix.removesuffix(start).removesuffix("/")
        with web.parsing(prefix):
            if root.tag != "EnumerationResults":
                raise ValueError
            entries = [
                _entry(top, blob)
                for blob in root.iterfind("Blobs/Blob")
                if blob.findtext("Properties/ResourceType") != "directory"
            ]
        return entries, root.findtext("NextMarker", "")

    async def stat(self, address: str) -> Entry | None:
        if not (key := split(address)[1]):
            return None
        headers = (await self._send("HEAD", address, key, {}, {})).headers
        if headers.get("x-ms-meta-hdi_isfolder") == "true":
            return None
        with web.parsing(address):
            return web.entry_of(address, int(headers.get("Content-Length", "")), headers)

    async def read(self, entry: Entry, start: int, size: int) -> memoryview:
        headers = web.range_headers(entry, start, size)
        reply = await self._send("GET", entry.path, split(entry.path)[1], {}, headers, size)
        return web.range_of(reply, entry, start, size)

    async def close(self) -> None:
        await self._web.close()

    def advice_on_host(self, address: str) -> str:
        """A token is good for every account, so it goes only to the user's own."""
        if "@" not in split(address)[0]:
            return ""
        account, url = self._container(address)
        endpoint = url.rpartition("/")[0]
        if endpoint not in (self._own_endpoint, f"https://{account}.blob.{self._suffix}"):
            return f"set the option endpoint_url={endpoint}"
        return "" if account == self._account else f"set the option account={account}"

    async def _send(
        self,
        method: str,
        address: str,
        key: str,
        query: dict[str, str],
        headers: dict[str, str],
        most: int = web.PAGE_BYTES,
    ) -> web.Reply:
        account, url = self._container(address)
        url += f"/{quote(key)}" if key else ""
        headers |= {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": _VERSION}
        parameters, own = [urlencode(query, quote_via=quote)], self._owner in ("", account)
        if self._anonymous:
            pass
        elif own and self._key:
            text = _text_to_sign(method, f"/{account}{urlsplit(url).path}", query, headers)
            headers["Authorization"] = f"SharedKey {account}:{_signature(self._key, text)}"
        elif own and self._sas:
            parameters.append(self._sas)
        else:
            headers["Authorization"] = await self._bearer.get()
        url = f"{url}?{'&'.join(filter(None, parameters))}".removesuffix("?")
        if not (reply := await self._web.send(method, url, headers, most)).ok:
            raise _refusal(reply, address)
        return reply

    def _container(self, address: str) -> tuple[str, str]:
        """Returns the account of an address, and the URL of its container."""
        container, _, host = split(address)[0].partition("@")
        account, suffix = self._account, self._suffix
        if host:
            if not (named := _HOST.fullmatch(host)):
                raise ConfigError(f"{address} must name CONTAINER@ACCOUNT.dfs.core.windows.net.")
            account, suffix = named[1], named[2] or suffix
        own = account == self._owner and self._own_endpoint
        endpoint = self._endpoint or own
        if not _ACCOUNT.fullmatch(account) and (self._key or not endpoint):
            raise ConfigError(
                f"{address} needs the name of its storage account, in lower-case letters and "
                "digits; set the option account, or AZURE_STORAGE_ACCOUNT."
            )
        return account, f"{endpoint or f'https://{account}.blob.{suffix}'}/{quote(container)}"

    def _log_in(self) -> str:
        from azure.core.exceptions import AzureError, ClientAuthenticationError
        from azure.identity import DefaultAzureCredential

        # Some of the library's credentials keep no token, and run a program for each.
        if not self._token or self._token.expires_on < time.time() + _RENEWAL_SECONDS:
            try:
                self._identity = self._identity or DefaultAzureCredential()
                self._token = self._identity.get_token(_SCOPE)
            except (ClientAuthenticationError, ValueError) as error:
                if self._token:  # the library reports an outage as it does a refusal
                    raise TransientError(web.without_urls(error)) from None
                raise AuthError(
                    "There are no Azure credentials; run `az login`, set AZURE_STORAGE_KEY, or set "
                    f"the option anonymous=true for a public container. {web.without_urls(error)}"
                ) from None
            except AzureError as error:
                raise TransientError(web.without_urls(error)) from None
        return f"Bearer {self._token.token}"


def _text_to_sign(method: str, resource: str, query: dict[str, str], headers: web.Headers) -> str:
    """Follows the scheme Shared Key, which has a line for each of eleven standard headers."""
    standard = [""] * 7 + [headers.get("If-Match", ""), "", "", headers.get("Range", "")]
    own = (f"{name}:{headers[name]}" for name in ("x-ms-date", "x-ms-version"))
    parameters = (f"{name}:{value}" for name, value in sorted(query.items()))
    return "\n".join((method, *standard, *own, resource, *parameters))


def _signature(key: str, text: str) -> str:
    try:
        secret = base64.b64decode(key, validate=True)
    except ValueError:
        raise AuthError("The key of the Azure storage account is not in Base64.") from None
    return base64.b64encode(hmac.digest(secret, text.encode(), "sha256")).decode()


def _entry(top: str, blob: Element) -> Entry:
    name = blob.findtext("Name", "")
    if blob.find("Name[@Encoded='true']") is not None:
        name = unquote(name)
    etag = blob.findtext("Properties/Etag", "").strip('"')  # bare here, but quoted in headers
    size = int(blob.findtext("Properties/Content-Length", ""))
    return Entry(f"{top}/{name}", size, etag and f'"{etag}"')


def _refusal(reply: web.Reply, address: str) -> Exception:
    code = reply.headers.get("x-ms-error-code", "")
    if code == "ContainerNotFound":
        return ConfigError(f"The container of {address} does not exist.")
    if code in ("BlobArchived", "BlobBeingRehydrated"):
        return web.archived(address)
    if code == "PublicAccessNotPermitted":
        return web.refused(address, code)
    return web.refusal(reply, address, code)
