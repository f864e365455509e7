"""Credentials never go to a host that only a file names."""

import json
import time

import azure.identity
import google.auth
import google.auth.credentials
import pytest
from azure.core.credentials import AccessToken

import shardwire
from shardwire import ConfigError
from support.commands import fails, succeeds
from support.delta_logs import commit, table_of
from support.web_servers import WebServer

ADDRESSES = ["s3://box/a.pkl", "gs://box/a.pkl", "az://box/a.pkl", "hf://datasets/org/data/a.pkl"]
ONE = b"K\1."


@pytest.fixture(autouse=True)
def tokens(monkeypatch):
    """Stands in for the searches for credentials, which would ask a metadata service."""

    class Google(google.auth.credentials.Credentials):
        def refresh(self, request):
            self.token = "dummy"

    class Azure:
        def get_token(self, scope):
            return AccessToken("dummy", int(time.time()) + 3600)

    monkeypatch.setattr(google.auth, "default", lambda scopes: (Google(), None))
    monkeypatch.setattr(azure.identity, "DefaultAzureCredential", Azure)


@pytest.fixture
def web(web, monkeypatch):
    """Has the same file at every path. As the proxy, it also stands between us and Azure."""
    web.before = lambda request: web.file(request, ONE)
    monkeypatch.setenv("https_proxy", web.url)
    return web


@pytest.fixture
def frozen(tmp_path):
    def write(*addresses, version=2, **options):
        header = {"shardwire_snapshot": version, "format": "pickle", "count": len(addresses)}
        settings = [{"options": options}] if version > 1 else []
        lines = header, *settings, *([address, len(ONE), "", ""] for address in addresses)
        (tmp_path / "frozen").write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / "frozen"

    return write


def logins(web):
    return {bool(request.headers["Authorization"]) for request in web.requests}


@pytest.mark.parametrize("address", ADDRESSES)
def test_a_snapshots_endpoint_gets_credentials_only_once_the_user_names_it(web, frozen, address):
    path = frozen(address, endpoint_url=web.url)
    with pytest.raises(ConfigError, match=f"not sent.*endpoint_url={web.url}"):
        shardwire.open(path)
    assert not web.requests
    assert list(shardwire.open(path, anonymous=True, cache_size=0)) == [1]
    assert logins(web) == {False}
    web.requests.clear()
    assert list(shardwire.open(path, endpoint_url=web.url, cache_size=0)) == [1]
    assert logins(web) == {True}


def test_check_does_not_take_a_snapshots_endpoint_for_the_users(web, frozen):
    path = frozen(ADDRESSES[3], endpoint_url=web.url)
    assert "not sent" in fails(2, "check", path)
    assert not web.requests
    succeeds("check", path, "--option", "anonymous=true")
    assert logins(web) == {False}


def test_a_variable_vouches_for_an_endpoint_of_its_own_vendor_only(web, frozen, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url + "/")
    with pytest.raises(ConfigError, match="credentials for hf:// are not sent"):
        shardwire.open(frozen(ADDRESSES[3], endpoint_url=web.url))
    assert not web.requests
    assert list(shardwire.open(frozen(ADDRESSES[0], endpoint_url=web.url))) == [1]
    assert list(shardwire.open(frozen(ADDRESSES[0], version=1))) == [1]
    assert logins(web) == {True}


def test_an_endpoint_gets_the_credentials_of_one_vendor(web):
    with pytest.raises(ConfigError, match="another kind of store"):
        shardwire.open(ADDRESSES[::3], format="objects", endpoint_url=web.url)
    assert not any("Bearer" in each.headers["Authorization"] for each in web.requests)


@pytest.mark.parametrize(
    ("address", "options", "advice"),
    [
        ("az://box/a.pkl", {"account": "theirs"}, "account=theirs"),
        ("abfss://box@theirs.dfs.core.windows.net/a.pkl", {}, "account=theirs"),
        ("abfss://box@theirs/a.pkl", {"account": "theirs"}, "account=theirs"),
    ],
)
def test_another_azure_account_is_refused(web, frozen, monkeypatch, address, options, advice):
    text = f"AccountName=ours;BlobEndpoint={web.url}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    own = address.replace("theirs", "ours")
    with pytest.raises(ConfigError, match=f"not sent.*{advice}"):
        shardwire.open(frozen(own, address, **options))
    assert not web.requests
    assert list(shardwire.open(frozen(own))) == [1]


@pytest.fixture
def netrc(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password dummy\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def test_a_file_cannot_have_a_login_sent_unencrypted(web, frozen, netrc, tmp_path):
    (mix := tmp_path / "mix.txt").write_text(f"a,{web.url}/{{TOKENIZER}}.npy\n")
    tokens = {"format": "tokens", "tokenizer": "t", "mix_base_dir": "", "dtype": "uint16"}
    for path, options in (frozen(f"{web.url}/a.pkl"), {}), (mix, tokens):
        with pytest.raises(ConfigError, match=f"not sent.*endpoint_url={web.url}"):
            shardwire.open(path, **options)
    assert not web.requests
    assert list(shardwire.open(frozen(f"{web.url}/a.pkl"), endpoint_url=web.url)) == [1]
    assert logins(web) == {True}


def test_a_delta_log_cannot_name_a_host(web, netrc, tmp_path):
    usual = {"partitionValues": {}, "modificationTime": 0, "dataChange": True, "size": 3}
    added = {"add": {"path": f"{web.url}/a.parquet", **usual}}
    (table := tmp_path / "table").mkdir()
    commit(table, 0, *table_of({"n": "long"}), added)
    with pytest.raises(shardwire.ShardwireError, match="outside"):
        shardwire.open(table)
    assert not web.requests


def test_the_password_of_a_url_without_a_path_stays_with_its_host(web, frozen):
    with WebServer() as own:
        base = own.url.replace("//", "//me:dummy@")
        path = frozen(f"{web.url}/a.npy")
        options = {"format": "tokens", "dtype": "uint8", "check_tokens": False}
        assert len(shardwire.open(path, mix_base_dir=base, **options)[0]) > 0
    assert logins(web) == {False}
