"""Blobs in Azurite, and the replies of Azure that it never gives."""

import os
import time
from datetime import UTC, datetime, timedelta

import azure.identity
import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.blob import generate_container_sas

import shardwire
from shardwire import AuthError, ConfigError
from shardwire_server.storage.remote import web as web_module
from support import azurite
from support.azurite import ACCOUNT, KEY
from support.uploads import plain

NAMES = sorted(["a b", "a+b", "a%20b", "q?x=1&y#z", "<&>\"'", "é/猫", "d/1.pkl"])

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture(autouse=True)
def identity(monkeypatch):
    """Stands in for the search for credentials, which would ask a metadata service."""

    class Identity:
        asked = 0

        def get_token(self, scope):
            Identity.asked += 1
            return AccessToken("dummy", int(time.time()) + 3600)

    monkeypatch.setattr(azure.identity, "DefaultAzureCredential", Identity)
    return Identity


@pytest.fixture(scope="module")
def server():
    if not azurite.find():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(azurite.NO_AZURITE)
    with azurite.running() as server:
        yield server


@pytest.fixture(scope="module")
def box(server):
    return server.container({name: name.encode() for name in NAMES})


@pytest.mark.parametrize("how", ["key", "sas", "connection string"])
@pytest.mark.parametrize("form", ["az://{}", "abfs://{}", "abfss://{}@test.dfs.core.windows.net"])
def test_every_name_is_listed_and_read(server, box, monkeypatch, how, form):
    options, root = {"format": "objects", "cache_size": 0, **server.options}, form.format(box)
    if how == "key":
        monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    elif how == "sas":
        later = datetime.now(UTC) + timedelta(hours=1)
        token = generate_container_sas(ACCOUNT, box, KEY, permission="rl", expiry=later)
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"?{token}")
    else:
        text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={server.endpoint};"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        del options["account"], options["endpoint_url"]
    listed = shardwire.open(root, **options)
    named = shardwire.open([f"{root}/{name}" for name in NAMES], **options)
    assert plain(listed) == plain(named) == [name.encode() for name in NAMES]
    assert listed.fingerprint == named.fingerprint
    assert shardwire.open(f"{root}/é/", **options).keys() == ["é/猫"]


@pytest.mark.parametrize("name", ["d/1.pkl", "d/"])
@pytest.mark.parametrize(
    ("key", "container", "error", "message"),
    [
        ("d3Jvbmc=", None, AuthError, "refuses these credentials"),
        ("no key", None, AuthError, "Base64"),
        (KEY, "absent", ConfigError, "container of .* does not exist"),
    ],
)
def test_a_refusal_is_named(server, box, monkeypatch, name, key, container, error, message):
    monkeypatch.setenv("AZURE_STORAGE_KEY", key)
    with pytest.raises(error, match=message):
        shardwire.open(f"az://{container or box}/{name}", **server.options)


def test_a_public_container_needs_no_credentials(server, identity):
    name = server.container({"a.pkl": b"K\1."}, public_access="container")
    assert list(shardwire.open(f"az://{name}/", anonymous=True, **server.options)) == [1]
    assert not identity.asked


def test_pages_may_be_empty_and_hold_folders_and_encoded_names(web, identity):
    def blob(name, kind, coded="false"):
        facts = f"<Content-Length>1</Content-Length><ResourceType>{kind}</ResourceType>"
        return f'<Blob><Name Encoded="{coded}">{name}</Name><Properties>{facts}</Properties></Blob>'

    pages = [blob("d", "directory") + blob("%41", "file"), "", blob("%EF%BF%BF", "file", "true")]
    web.faults.append((503, {"x-ms-error-code": "ServerBusy"}, b""))
    for page, marker in zip(pages, ["1!/", "2", ""], strict=True):
        body = f"<Blobs>{page}</Blobs><NextMarker>{marker}</NextMarker>"
        web.faults.append(
            (200, {}, f"\ufeff<EnumerationResults>{body}</EnumerationResults>".encode())
        )
    source = shardwire.open("az://box", format="objects", endpoint_url=web.url, account=ACCOUNT)
    assert source.keys() == ["%41", "\uffff"]
    assert "marker=1%21%2F" in web.requests[2].query
    assert {request.headers["Authorization"] for request in web.requests} == {"Bearer dummy"}
    assert identity.asked == 1
    web.before = lambda _: (409, {"x-ms-error-code": "BlobArchived"}, b"")
    with pytest.raises(ConfigError, match="archived"):
        source[0]


def test_a_signature_is_not_sent_for_another_account(web, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "ours")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=secret")
    web.files["box/a.pkl"] = b"K\1."
    assert list(shardwire.open("az://box/a.pkl", endpoint_url=web.url, account="theirs")) == [1]
    assert not any(request.query for request in web.requests)


def test_an_address_cannot_name_a_host_outside_azure(web):
    with pytest.raises(ConfigError, match="must name CONTAINER@ACCOUNT"):
        shardwire.open("abfss://box@a.dfs.core.windows.net.test/a.pkl", endpoint_url=web.url)


def test_the_signature_of_a_connection_string_comes_before_a_key(web, monkeypatch):
    text = f"BlobEndpoint={web.url};SharedAccessSignature=sig=dummy"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    web.files["box/a.pkl"] = b"K\1."
    assert list(shardwire.open("az://box/a.pkl", endpoint_url=web.url, account=ACCOUNT)) == [1]
    assert {(it.query, it.headers["Authorization"]) for it in web.requests} == {("sig=dummy", None)}


def test_a_failed_renewal_is_tried_again_once_there_was_a_token(web, identity, monkeypatch):
    def get_token(self, scope):
        identity.asked += 1
        if identity.asked in (1, 3):
            raise ClientAuthenticationError("the network is down")
        return AccessToken("dummy", 0)

    monkeypatch.setattr(identity, "get_token", get_token)
    monkeypatch.setattr(web_module, "_CREDENTIAL_SECONDS", -1)
    web.files["box/a.pkl"] = b"K\1."
    with pytest.raises(AuthError, match="no Azure credentials"):
        shardwire.open("az://box/a.pkl", endpoint_url=web.url, account=ACCOUNT)
    assert list(shardwire.open("az://box/a.pkl", endpoint_url=web.url, account=ACCOUNT)) == [1]
    assert identity.asked > 3
