"""URLs and signatures are botocore's, though it is not asked. Nothing is sent to AWS."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import pytest

import shardwire
from shardwire import AuthError, ConfigError
from shardwire_server.storage.remote.aws import Account, Keys, Route
from shardwire_server.storage.remote.store import StoreOptions, TransientError


@pytest.mark.parametrize("token", [None, "a/b+c="])
@pytest.mark.parametrize(("path", "query"), [("/b/a%20b//../%C3%A9", ""), ("/", "a=%2F&prefix=")])
def test_a_signature_is_that_of_botocore(token, path, query):
    route = Route("https://host.test:8443", "", "eu-west-3", keys=Keys("id", "secret", token))
    headers = route.signed("GET", path, query)
    ours = headers.pop("Authorization")
    request = botocore.awsrequest.AWSRequest("GET", f"{route.origin}{path}?{query}", headers)
    request.context["timestamp"] = headers["x-amz-date"]
    credentials = botocore.credentials.Credentials(*route.keys)
    signer = botocore.auth.S3SigV4Auth(credentials, "s3", route.region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(text, request))
    assert ours == request.headers["Authorization"]


@pytest.mark.parametrize(
    "options",
    [
        {"region": "eu-west-3"},
        {"region": "ap-southeast-2", "path_style": True},
        {"region": "us-east-1"},
        {"region": "auto", "endpoint_url": "https://host.test:443/below/"},
    ],
)
def test_a_plain_url_is_that_of_botocore(monkeypatch, options):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    account = Account(StoreOptions(**options))
    ours = account.route("data")
    assert ours == account._by_rules("data", options["region"], ours.keys)


@pytest.mark.parametrize(
    ("bucket", "config", "url"),
    [
        ("a.b", "region=eu-west-3", "https://s3.eu-west-3.amazonaws.com/a.b"),
        ("data", "region=cn-north-1", "https://data.s3.cn-north-1.amazonaws.com.cn"),
        ("data", "region=us-east-2\nuse_fips_endpoint=true", "https://data.s3-fips.us-east-2."),
        ("data", "endpoint_url=http://host.test:9000", "http://host.test:9000/data"),
    ],
)
def test_other_settings_are_left_to_botocore(monkeypatch, tmp_path, bucket, config, url):
    (tmp_path / "config").write_text(f"[default]\n{config}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION":
        monkeypatch.delenv(name)
    route = Account(StoreOptions()).route(bucket)
    assert (route.origin + route.path).startswith(url)


def test_a_bucket_in_another_region_is_followed_once_for_all(web):
    web.files["data/a.pkl"] = b"K\1."
    web.before = lambda request: (
        "/eu-west-3/" not in request.headers["Authorization"]
        and (301, {"x-amz-bucket-region": "eu-west-3"}, b"")
    )
    assert list(shardwire.open("s3://data/a.pkl", endpoint_url=web.url)) == [1]
    assert sum(bool(web.before(request)) for request in web.requests) == 1


def test_a_signature_never_follows_a_redirect(web):
    web.before = lambda _: (307, {"Location": f"{web.url}/elsewhere"}, b"")
    with pytest.raises(ConfigError, match="307"):
        shardwire.open("s3://data/a.pkl", endpoint_url=web.url)
    assert {request.path for request in web.requests} == {"/data/a.pkl"}


def test_missing_credentials_are_named(web, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(AuthError, match="no AWS credentials"):
        shardwire.open("s3://data/a.pkl", endpoint_url=web.url)


def test_keys_in_variables_need_no_botocore(web):
    web.files["data/a.pkl"] = b"K\1."
    code = (
        f"import shardwire, sys; it = shardwire.open('s3://data/a.pkl', endpoint_url={web.url!r})"
        "\nprint(it[0], 'botocore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 False\n"


def test_a_failed_renewal_is_tried_again_once_there_were_credentials(monkeypatch, tmp_path):
    (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    account = Account(StoreOptions())
    with pytest.raises(AuthError, match="gives no credentials"):
        account.route("data")
    soon = (datetime.now(UTC) + timedelta(minutes=9)).isoformat()  # so each use renews them
    keys = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "dummy", "Expiration": soon}
    (tmp_path / "keys").write_text(json.dumps(keys))
    assert account.route("data").keys.access_key == "id"
    (tmp_path / "keys").unlink()
    with pytest.raises(TransientError, match="gives no credentials"):
        account.route("data")


def test_an_archived_object_is_a_config_error_through_a_server_too(web):
    web.files["data/a.pkl"] = b"K\1."
    spec = {"paths": "s3://data/a.pkl", "endpoint_url": web.url}
    with shardwire.serve({"a": spec}, cache_size=0) as server:
        source = shardwire.connect(server.endpoint)
        web.before = lambda _: (403, {}, b"<Error><Code>InvalidObjectState</Code></Error>")
        with pytest.raises(ConfigError, match="archived"):
            source[0]
