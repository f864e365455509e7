"""Files on a web server."""

import base64
import logging
import pickle
import shutil
import ssl
import time
from email.utils import formatdate

import pytest
import trustme

import shardwire
from shardwire import AuthError, ConfigError, DatasetChangedError, UnavailableError
from shardwire.cli.snapshot import snapshot
from support.shards import make_records, write_shards
from support.uploads import epoch, plain
from support.web_servers import WebServer

RECORDS = make_records(200, 50_000, 60_000)
SECRET = "hunter2"
LOGIN = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    write_shards(path := tmp_path_factory.mktemp("bag") / "a.bag", RECORDS)
    return path.read_bytes()


@pytest.fixture
def web(web, bag):
    web.files |= {"a.bag": bag, **{f"p-{n:02}.pkl": pickle.dumps(n) for n in range(60)}}
    return web


def test_a_brace_range_names_files(web):
    assert list(shardwire.open(web.url + "/p-{00..59}.pkl")) == list(range(60))
    source = shardwire.open(web.url + "/p-{02..01}.pkl", format="objects")
    assert source.keys() == ["p-02.pkl", "p-01.pkl"]
    with pytest.raises(ConfigError, match=r"no object .*p-60\.pkl"):
        shardwire.open(web.url + "/p-{58..60}.pkl")


@pytest.mark.parametrize("name", ["", "/", "/d/", "/*.pkl"])
def test_a_folder_or_a_glob_is_refused(web, name):
    with pytest.raises(ConfigError, match=r"cannot list .*name its files"):
        shardwire.open(web.url + name)


@pytest.mark.parametrize("name", ["é 1.bin", "%C3%A9%201.bin"])
def test_a_name_may_be_encoded_or_not(web, name):
    web.files |= {"é 1.bin": b"1", "empty": b""}
    source = shardwire.open([f"{web.url}/{name}", f"{web.url}/empty"], format="objects")
    assert plain(source) == [b"1", b""]


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_ranges_sends_a_file_once(web, tmp_path, lengths):
    web.ranges, web.lengths = False, lengths
    source = shardwire.open(f"{web.url}/a.bag", cache_dir=tmp_path)
    web.requests.clear()
    assert sorted(epoch(source)) == sorted(RECORDS)
    assert not web.requests


def test_a_whole_file_that_breaks_off_is_read_again(web, bag, tmp_path):
    def break_off(request):
        if not request.headers["Range"] and breaks:
            return 200, {"Content-Length": len(bag), "Connection": "close"}, bag[: breaks.pop()]

    web.ranges, web.before, breaks = False, break_off, [10, 3 << 20]
    assert list(shardwire.open(f"{web.url}/a.bag", cache_dir=tmp_path)) == RECORDS
    assert not breaks


def test_a_whole_file_must_fit_in_the_cache(web, tmp_path):
    web.ranges = False
    with pytest.raises(ConfigError, match="raise cache_size"):
        shardwire.open(f"{web.url}/a.bag", cache_dir=tmp_path, cache_size="4MiB")


@pytest.mark.parametrize(
    "validators",
    [
        lambda data: {"ETag": f'W/"{data[:9].hex()}"'},
        lambda data: {"Last-Modified": f"Mon, 01 Jan {2000 + data[0]} 00:00:00 GMT"},
        lambda data: {"Last-Modified": f"Mon, 01 Jan 2001 00:00:0{data[0] % 2} GMT"},
    ],
    ids=["weak", "time", "one second"],
)
def test_a_change_shows_without_a_strong_etag(web, bag, validators):
    web.validators = validators
    source = shardwire.open(f"{web.url}/a.bag", cache_size=0)
    assert source[3] == RECORDS[3]
    web.files["a.bag"] = bytes([bag[0] ^ 1]) + bag[1:]
    with pytest.raises(DatasetChangedError, match="overwritten"):
        source[3]


def test_two_writes_in_one_second_are_told_apart(web, tmp_path):
    def write(value):
        web.files["a.pkl"], written[0] = pickle.dumps(value), formatdate(usegmt=True)

    written = [""]
    web.validators = lambda _: {"Last-Modified": written[0], "Date": formatdate(usegmt=True)}
    for value in 1, 2, 3:
        write(value)
        assert list(shardwire.open(f"{web.url}/a.pkl", cache_dir=tmp_path)) == [value]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("lengths", [True, False])
def test_a_change_shows_without_any_version(web, bag, tmp_path, ranges, lengths):
    web.validators, web.ranges, web.lengths = lambda _: {}, ranges, lengths
    source = shardwire.open(f"{web.url}/a.bag", cache_dir=tmp_path / "cache")
    assert list(source) == RECORDS
    at = bag.index(RECORDS[100])
    web.files["a.bag"] = bag[:at] + bytes([bag[at] ^ 1]) + bag[at + 1 :]
    shutil.rmtree(tmp_path / "cache")
    for _ in range(2):  # the first try leaves nothing new in the cache
        with pytest.raises(DatasetChangedError, match="overwritten"):
            source[100]


def test_a_file_without_any_version_is_not_taken_from_an_earlier_opening(web, tmp_path):
    web.validators = lambda _: {}
    for value in 1, 2:
        web.files["a.pkl"] = pickle.dumps(value)
        assert list(shardwire.open(f"{web.url}/a.pkl", cache_dir=tmp_path)) == [value]


@pytest.mark.parametrize("given", ["url", "netrc"])
def test_a_login_follows_a_redirect_only_on_its_own_host(web, given, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}\n")
    if given == "netrc":
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with WebServer() as front:
        onward = {"/1.pkl": "2.pkl", "/2.pkl": f"{web.url}/p-07.pkl?a=%2F"}
        front.before = lambda request: (302, {"Location": onward[request.path]}, b"")
        url = front.url.replace("//", f"//me:{SECRET}@") if given == "url" else front.url
        assert list(shardwire.open(f"{url}/1.pkl")) == [7]
    assert {request.headers["Authorization"] for request in front.requests} == {LOGIN}
    assert {(each.headers["Authorization"], each.query) for each in web.requests} == {
        (None, "a=%2F")
    }


@pytest.mark.parametrize("location", ["/a.bag", "file:///etc/passwd", "http://127.0.0.1:x/"])
def test_a_redirect_that_leads_nowhere_is_named(web, location):
    web.before = lambda _: (302, {"Location": location}, b"")
    with pytest.raises(ConfigError, match="redirects"):
        shardwire.open(f"{web.url}/a.bag")


def test_tls_is_checked_and_never_left(web, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with WebServer(web.files, context) as server:
        with pytest.raises(ConfigError, match="not trusted"):
            shardwire.open(f"{server.url}/p-01.pkl")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert list(shardwire.open(f"{server.url}/p-01.pkl")) == [1]
        server.before = lambda request: (302, {"Location": web.url + request.path}, b"")
        with pytest.raises(ConfigError, match="not encrypted"):
            shardwire.open(f"{server.url}/p-01.pkl")


def test_a_proxy_is_taken_from_the_usual_variables(web, dead, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("http_proxy", web.url)
    web.before = lambda request: web.file(request, b"K\1.")
    assert list(shardwire.open(f"http://{dead}/a.pkl")) == [1]
    assert web.requests[0].path == f"http://{dead}/a.pkl"


def test_a_signed_url_is_sent_and_shown_nowhere(web, tmp_path, caplog):
    query = f"X-Amz-Expires=9&X-Amz-Signature=a%2F{SECRET}/x"
    web.before = lambda request: request.query != query and (403, {}, b"")
    url, cache = f"{web.url}/p-{{01..02}}.pkl?{query}", tmp_path / "cache"
    caplog.set_level(logging.DEBUG)
    source = shardwire.open(url, cache_dir=cache)
    assert list(pickle.loads(pickle.dumps(source))) == [1, 2]
    snapshot([url], str(tmp_path / "snapshot"), [])
    shown = [repr(source), repr(source.shard_map)]
    with shardwire.serve({"data": url}) as server, shardwire.connect(server.endpoint) as served:
        assert list(served) == [1, 2]
        shown.append(repr(served.shard_map))
    for status, error in (403, AuthError), (404, ConfigError), (503, UnavailableError):
        web.before = lambda _, status=status: (status, {}, b"")
        with pytest.raises(error, match=r"p-0.\.pkl") as caught:
            shardwire.open(url)
        shown.append(str(caught.value))
    shown += [f"{path}{path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()]
    assert "Trying" in caplog.text
    assert SECRET not in caplog.text + "".join(shown)


def test_a_url_that_is_signed_anew_keeps_its_cache(web, tmp_path):
    assert list(shardwire.open(f"{web.url}/a.bag?sv=1&sig=1", cache_dir=tmp_path)) == RECORDS
    web.requests.clear()
    assert list(shardwire.open(f"{web.url}/a.bag?sv=1&sig=2", cache_dir=tmp_path)) == RECORDS
    assert len(web.requests) == 1


def test_urls_that_differ_only_in_their_queries_are_different_files(web):
    web.validators = lambda _: {"ETag": '"same"'}
    web.before = lambda request: web.file(request, pickle.dumps(int(request.query[3:])))
    assert list(shardwire.open(web.url + "/get?id={1..3}", format="pickle")) == [1, 2, 3]


def test_a_pause_that_the_server_asks_for_is_kept(web):
    web.faults.append((429, {"Retry-After": 1}, b""))
    start = time.monotonic()
    assert list(shardwire.open(f"{web.url}/p-01.pkl")) == [1]
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("ranges", [True, False])
def test_a_deleted_file_is_no_outage(web, tmp_path, ranges):
    web.ranges = ranges
    write_shards(tmp_path / "small.bag", RECORDS[:20])
    web.files["small.bag"] = (tmp_path / "small.bag").read_bytes()
    source = shardwire.open(f"{web.url}/small.bag", cache_size=0, timeout=1)
    del web.files["small.bag"]
    with pytest.raises(DatasetChangedError, match="deleted"):
        source[10]
