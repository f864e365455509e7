"""A store that changes, stumbles, refuses or is down."""

import pytest

import shardwire
from s3.proxy import RESET, SHORT_BODY, Proxy, Refusal
from s3.uploads import epoch, plain, upload
from shards import make_records
from shardwire import AuthError, ConfigError, DatasetChangedError, UnavailableError
from shardwire_server.storage.s3 import store as requests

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


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(requests, "_PAUSE_SECONDS", (0.001,) * len(requests._PAUSE_SECONDS))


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


def test_a_store_that_ignores_ranges_is_named(moto, tmp_path):
    data = upload(moto, tmp_path, "bagz", RECORDS)
    with Proxy(moto) as proxy, pytest.raises(ConfigError, match="does not serve byte ranges"):
        proxy.dropped_headers = {"Range"}
        data.open(proxy, tmp_path / "cache")


def test_reopening_an_overwritten_object_gives_the_new_bytes(seaweed, tmp_path):
    bucket = seaweed.bucket()
    for number in (1, 2):
        seaweed.put(bucket, {"a.pkl": b"K%c." % number})
        source = shardwire.open(f"s3://{bucket}/a.pkl", cache_dir=tmp_path, **seaweed.options)
        assert list(source) == [number]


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
