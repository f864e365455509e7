"""What Google adds to the protocol of S3: tokens and generations."""

from datetime import datetime

import google.auth
import google.auth.credentials
import google.auth.exceptions
import pytest

import shardwire
from shardwire import AuthError, DatasetChangedError
from shardwire_server.storage.remote import web as requests

LISTING = """<ListBucketResult xmlns="http://doc.s3.amazonaws.com/2006-03-01">
<IsTruncated>false</IsTruncated><Contents><Key>a.pkl</Key><Generation>7</Generation>
<MetaGeneration>1</MetaGeneration><ETag>"old"</ETag><Size>3</Size></Contents></ListBucketResult>"""


class Credentials(google.auth.credentials.Credentials):
    def refresh(self, request):
        self.token = f"token-{id(request)}"


@pytest.fixture
def google_says(monkeypatch):
    """Stands in for the search for credentials, which would ask a metadata service."""
    monkeypatch.setattr(requests, "_CREDENTIAL_SECONDS", 0)
    return lambda default: monkeypatch.setattr(google.auth, "default", default)


@pytest.mark.parametrize("name", ["a.pkl", "*.pkl"])
@pytest.mark.parametrize("obeys", [True, False])
def test_reads_are_pinned_to_a_generation(web, name, obeys):
    def answer(request):
        if "list-type" in request.query:
            return 200, {}, LISTING.encode()
        if obeys and request.headers["x-goog-if-generation-match"] not in (None, generation):
            return 412, {}, b""
        return 200, {"x-goog-generation": generation, "ETag": f'"{len(web.requests)}"'}, b"K\1."

    web.before, generation = answer, "7"
    options = {"endpoint_url": web.url, "anonymous": True, "cache_size": 0}
    source = shardwire.open(f"gs://data/{name}", **options)
    assert source[0] == 1
    assert web.requests[-1].headers["x-goog-if-generation-match"] == "7"
    assert web.requests[-1].headers["Accept-Encoding"] == "gzip"
    generation = "8"
    with pytest.raises(DatasetChangedError, match="overwritten"):
        source[0]


def test_a_token_is_sent_and_renewed(web, google_says):
    web.files["data/a.pkl"], credentials = b"K\1.", Credentials()
    google_says(lambda scopes: (credentials, None))
    source = shardwire.open("gs://data/a.pkl", endpoint_url=web.url, cache_size=0)
    credentials.token = None
    assert source[0] == 1
    assert web.requests[-1].headers["Authorization"] == f"Bearer {credentials.token}"
    assert credentials.valid


def test_missing_credentials_are_named(web, google_says):
    def none(scopes):
        raise google.auth.exceptions.DefaultCredentialsError("Not found.")

    google_says(none)
    with pytest.raises(AuthError, match="no Google credentials"):
        shardwire.open("gs://data/a.pkl", endpoint_url=web.url)


def test_an_emulator_gets_no_credentials(web, google_says, monkeypatch):
    google_says(None)
    web.files["data/a.pkl"] = b"K\1."
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", web.url.removeprefix("http://"))
    assert list(shardwire.open("gs://data/a.pkl")) == [1]


def test_a_renewal_outlasts_an_outage_that_is_reported_as_a_refusal(web, google_says):
    def fail_once(request):
        del credentials.refresh
        raise google.auth.exceptions.RefreshError from google.auth.exceptions.TransportError()

    web.files["data/a.pkl"], credentials = b"K\1.", Credentials()
    google_says(lambda scopes: (credentials, None))
    source = shardwire.open("gs://data/a.pkl", endpoint_url=web.url, cache_size=0)
    credentials.expiry, credentials.refresh = datetime(2000, 1, 1), fail_once
    assert source[0] == 1
    assert "refresh" not in vars(credentials)
