"""A store that changes, stumbles, refuses or is down."""

import urllib.request

import pytest

import shardwire
from shardwire import AuthError, ConfigError, DatasetChangedError, UnavailableError
from support.shards import make_records
from support.store_proxy import NO_LENGTH, RESET, SHORT_BODY, Proxy, Refusal
from support.uploads import epoch, plain, upload

RECORDS = make_records(100, 40_000, 60_000)
SHARD = "data-00000-of-00002.bag"
DOWN = Refusal(503, "ServiceUnavailable")
PASSING = [
    Refusal(503, "SlowDown"),
    Refusal(429, "TooManyRequests"),
    Refusal(500, "InternalError"),
    Refusal(400, "RequestTimeout"),
    RESET,
    SHORT_BODY,
]
# The first is found by a listing, and the second by a look at its one key.
NAMES = ["*.bag", SHARD]

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture(scope="module")
def bags(seaweed, tmp_path_factory):
    return upload(seaweed, tmp_path_factory.mktemp("bags"), "bagz", RECORDS)


@pytest.mark.parametrize("how", ["overwritten", "shortened", "deleted"])
@pytest.mark.parametrize("name", ["moto", "seaweed"])
def test_a_changed_object_gives_the_old_bytes_or_an_error(request, name, how, tmp_path):
    store = request.getfixturevalue(name)
    data = upload(store, tmp_path, "bagz", RECORDS)
    source = data.open(store, tmp_path / "cache")
    assert source[0] == RECORDS[0]
    old = (tmp_path / SHARD).read_bytes()
    if how == "deleted":
        store.client.delete_object(Bucket=data.bucket, Key=SHARD)
    else:
        store.put(data.bucket, {SHARD: old[::-1] if how == "overwritten" else old[:100]})
    assert source[0] == RECORDS[0]
    with pytest.raises(DatasetChangedError, match=SHARD):
        source[45]
    assert source[99] == RECORDS[99]


def test_a_store_that_ignores_if_match_cannot_mix_versions(moto, tmp_path):
    data = upload(moto, tmp_path, "bagz", RECORDS)
    with Proxy(moto) as proxy:
        proxy.dropped_headers = {"If-Match"}
        source = data.open(proxy, tmp_path / "cache")
        moto.put(data.bucket, {SHARD: (tmp_path / SHARD).read_bytes()[::-1]})
        with pytest.raises(DatasetChangedError, match="overwritten"):
            source[45]


@pytest.mark.parametrize("fault", [None, NO_LENGTH])
def test_a_store_that_ignores_ranges_is_named(moto, tmp_path, fault):
    data = upload(moto, tmp_path, "bagz", RECORDS)
    with Proxy(moto) as proxy, pytest.raises(ConfigError, match="does not serve byte ranges"):
        proxy.dropped_headers, proxy.always = {"Range"}, fault
        data.open(proxy, tmp_path / "cache")


@pytest.mark.parametrize("name", NAMES)
def test_replies_without_a_length_are_read(moto, tmp_path, name):
    data = upload(moto, tmp_path, "bagz", RECORDS[:10])
    moto.put(data.bucket, {"empty": b"", "whole": b"123"})
    with Proxy(moto) as proxy:
        proxy.always = NO_LENGTH
        options = {"cache_size": 0, **proxy.options}
        assert list(shardwire.open(f"s3://{data.bucket}/{name}", **options))[:5] == RECORDS[:5]
        keys = [f"s3://{data.bucket}/{key}" for key in ("empty", "whole")]
        assert plain(shardwire.open(keys, format="objects", **options)) == [b"", b"123"]


def test_a_store_that_refuses_checksum_headers_is_read(moto, tmp_path):
    data = upload(moto, tmp_path, "bagz", RECORDS[:4])
    with Proxy(moto) as proxy:
        proxy.refusal_of = lambda headers: (
            "checksum" in str(headers).lower() and Refusal(400, "InvalidArgument")
        )
        assert list(data.open(proxy, tmp_path / "cache")) == RECORDS[:4]


@pytest.mark.parametrize("refusal", [Refusal(403, "AccessDenied"), Refusal(501, "NotImplemented")])
def test_a_sharded_name_needs_no_listing(moto, tmp_path, refusal):
    data = upload(moto, tmp_path, "bagz", RECORDS[:4])
    with Proxy(moto) as proxy:
        proxy.refusal_of = lambda headers: "list-type" in proxy.requests[-1][1] and refusal
        assert list(data.open(proxy, tmp_path / "cache")) == RECORDS[:4]


def test_a_store_without_etags_cannot_mix_versions(moto, tmp_path):
    bucket = moto.bucket({"a.pkl": b"K\1.", "b.pkl": b"K\1."})
    with Proxy(moto) as proxy:
        options = {"cache_dir": tmp_path, **proxy.options}
        proxy.reply_headers = {"Etag": None, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        uncached = shardwire.open(f"s3://{bucket}/b.pkl", cache_size=0, **proxy.options)
        assert list(shardwire.open(f"s3://{bucket}/a.pkl", **options)) == [1]
        moto.put(bucket, {"a.pkl": b"K\2.", "b.pkl": b"K\2."})
        proxy.reply_headers["Last-Modified"] = "Mon, 01 Jan 2024 00:01:00 GMT"
        assert list(shardwire.open(f"s3://{bucket}/a.pkl", **options)) == [2]
        with pytest.raises(DatasetChangedError, match="overwritten"):
            uncached[0]


def test_an_archived_object_is_named_as_such(moto):
    bucket = moto.bucket()
    moto.client.put_object(Bucket=bucket, Key="a.pkl", Body=b"K1.", StorageClass="GLACIER")
    with pytest.raises(ConfigError, match=r"a\.pkl is archived.*restore"):
        shardwire.open(f"s3://{bucket}/a.pkl", **moto.options)


@pytest.mark.parametrize("name", ["d/t-*.pkl", "d/t@*.pkl", "d/t@2.pkl", "d/t-0000?-of-00002.pkl"])
def test_a_directory_bucket_is_listed_by_whole_folders(moto, name):
    bucket = "data--use1-az4--x-s3"
    files = {
        "/d/t-00000-of-00002.pkl": b"K\1.",
        "/d/t-00001-of-00002.pkl": b"K\2.",
        "/d/u.pkl": b"N.",
    }
    for key, data in {"": b"", **files}.items():  # boto3 would ask moto for a session
        headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read"}
        put = urllib.request.Request(f"{moto.endpoint}/{bucket}{key}", data, headers, method="PUT")
        urllib.request.urlopen(put).close()
    with Proxy(moto) as proxy:
        assert list(shardwire.open(f"s3://{bucket}/{name}", **proxy.options)) == [1, 2]


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidAccessKeyId"])
def test_a_renewed_credentials_file_is_read(moto, tmp_path, monkeypatch, code):
    def renew(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret\n")
        proxy.refusal_of = lambda headers: (
            f"={key}/" not in headers["Authorization"] and Refusal(400, code)
        )

    data, file = upload(moto, tmp_path, "bagz", RECORDS[:4]), tmp_path / "credentials"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    with Proxy(moto) as proxy:
        renew("first")
        source = data.open(proxy, tmp_path / "cache", cache_size=0)
        renew("second")
        assert list(source) == RECORDS[:4]
        renew("the-third")
        assert len(shardwire.open(f"s3://{data.bucket}/{SHARD}", **proxy.options)) == 2
        proxy.always = Refusal(400, code)
        with pytest.raises(AuthError, match=code):
            source[0]


@pytest.mark.parametrize("fault", PASSING, ids=lambda fault: getattr(fault, "code", fault))
def test_a_passing_fault_is_retried(bags, proxy, fault, tmp_path):
    proxy.faults += [fault] * 3
    source = shardwire.open(f"s3://{bags.bucket}/*.bag", cache_dir=tmp_path, **proxy.options)
    proxy.faults += [fault] * 3
    assert source[30] == RECORDS[30]
    assert not proxy.faults
    assert source.stats()["retries"] == 0


def test_a_stream_is_unchanged_when_every_other_request_fails(bags, proxy, tmp_path):
    source = bags.open(proxy, tmp_path, cache_size=0)
    proxy.faults += [each for fault in PASSING * 50 for each in (fault, None)]
    assert epoch(source) == epoch(bags.local())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("store", ["moto", "seaweed"])
def test_a_missing_bucket_is_named(request, store, name):
    options = request.getfixturevalue(store).options
    with pytest.raises(ConfigError, match=r"bucket of s3://absent/.* does not exist"):
        shardwire.open(f"s3://absent/{name}", **options)


def test_an_endpoint_that_is_no_store_is_named(proxy):
    proxy.always = Refusal(404, "NotFound")
    with pytest.raises(ConfigError, match="no S3 store"):
        shardwire.open("s3://bucket/*.bag", **proxy.options)


@pytest.mark.parametrize("name", NAMES)
def test_refused_credentials_are_named_at_once(bags, proxy, name, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AuthError, match="SignatureDoesNotMatch"):
        shardwire.open(f"s3://{bags.bucket}/{name}", **proxy.options)
    assert len(proxy.requests) <= 2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_wrong_region_is_named_at_once(proxy, name, status, code):
    proxy.always = Refusal(status, code, {"x-amz-bucket-region": "eu-west-3"})
    with pytest.raises(ConfigError, match="set the option region to eu-west-3"):
        shardwire.open(f"s3://bucket/{name}", **proxy.options)
    assert len(proxy.requests) <= 4


def test_a_client_is_told_when_the_store_stops_accepting_its_server(bags, proxy, tmp_path):
    with shardwire.serve(bags.served(proxy), cache_dir=tmp_path) as server:
        source = shardwire.connect(server.endpoint, timeout=30)
        proxy.always = Refusal(400, "ExpiredToken")
        with pytest.raises(shardwire.ShardwireError, match=r"refuses these .*ExpiredToken"):
            source[30]


@pytest.mark.parametrize("fault", [DOWN, RESET], ids=["refusing", "resetting"])
def test_cached_data_is_served_while_the_store_is_down(bags, proxy, fault, tmp_path):
    source = bags.open(proxy, tmp_path, timeout=0.2)
    assert source.get_batch(range(50)) == RECORDS[:50]
    proxy.always = fault
    assert source.get_batch(range(50)) == RECORDS[:50]
    with pytest.raises(UnavailableError, match="does not deliver"):
        source[80]
    proxy.always = None
    assert plain(source) == RECORDS


def test_a_stream_waits_out_an_outage(bags, proxy, tmp_path):
    source = bags.open(proxy, tmp_path)
    proxy.faults += [DOWN] * 20
    with source.stream([[30]]) as batches:
        assert list(batches) == [[RECORDS[30]]]
    assert source.stats()["retries"] > 0
