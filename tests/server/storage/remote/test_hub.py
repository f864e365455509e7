"""Repositories on a server that answers as the Hugging Face Hub does."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire import AuthError, ConfigError
from shardwire.cli.snapshot import snapshot
from support import web_servers
from support.shards import make_records, write_shards
from support.uploads import plain

RECORDS = make_records(20, 50_000, 60_000)

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture
def hub(monkeypatch):
    with web_servers.hub() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def table(value):
    pq.write_table(pa.table({"n": [value]}), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("revision", ["", "@v1.0", "@2024", "@refs/convert/parquet", "@a%2Fb"])
@pytest.mark.parametrize("path", ["", "/", "/data", "/data/*.parquet"])
def test_a_split_of_a_revision_is_read(hub, revision, path):
    files = {f"data/{name}-00000-of-00001.parquet": table(name) for name in ("train", "test")}
    hub.commit(files | {"README.md": b"#"}, revision[1:].replace("%2F", "/") or "main")
    assert list(shardwire.open(hub.ROOT + revision + path, split="train")) == [{"n": "train"}]
    assert all("/datasets/org/data/" in request.path for request in hub.requests)


def test_a_listing_goes_past_its_first_page_and_agrees_with_single_files(hub):
    hub.commit(files := {f"d é/{n:03}": b"x" * 4 * n for n in range(hub.PAGE + 5)})
    source = shardwire.open(f"{hub.ROOT}/d é/", format="objects")
    assert (source.keys(), plain(source)) == (list(files), list(files.values()))
    some = [f"{hub.ROOT}/{name}" for name in files if name.startswith("d é/05")]
    listed = shardwire.open(f"{hub.ROOT}/d é/05", format="objects")
    assert shardwire.open(some, format="objects").fingerprint == listed.fingerprint


def test_a_dataset_sees_one_commit_and_keeps_it(hub, tmp_path):
    def push(request):
        if "/tree/" in request.path:
            hub.commit({name: pickle.dumps("new") for name in files})

    hub.commit(files := {"a/1.pkl": pickle.dumps(1), "b/2.pkl": pickle.dumps(2)})
    snapshot([f"{hub.ROOT}/*/*.pkl"], str(tmp_path / "snapshot"), [])
    hub.before = push
    source = shardwire.open([f"{hub.ROOT}/a/", f"{hub.ROOT}/b/2.pkl"], cache_size=0)
    assert list(source) == list(shardwire.open(tmp_path / "snapshot")) == [1, 2]
    assert list(shardwire.open(f"{hub.ROOT}/a/")) == ["new"]


def test_the_cdn_is_asked_without_the_token_until_its_link_expires(hub, tmp_path):
    write_shards(tmp_path / "a.bag", RECORDS)
    hub.commit({"a.bag": (tmp_path / "a.bag").read_bytes()})
    source = shardwire.open(f"{hub.ROOT}/a.bag", cache_size=0)
    hub.requests.clear()
    assert [source[at] for at in range(20)] == RECORDS
    assert not hub.requests
    hub.signature = "second"
    assert source.get_batch(range(0, 20, 2)) == RECORDS[::2]
    assert len(hub.requests) == 1
    assert not any(request.headers["Authorization"] for request in hub.cdn.requests)


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ("hf://datasets/org", ConfigError, "write hf://datasets/ORG/NAME"),
        ("hf://datasets/org/d*/x", ConfigError, "wildcard"),
        ("hf://datasets/org/other/a.pkl", AuthError, "does not exist, or needs another token"),
        ("hf://datasets/org/data@old/a.pkl", ConfigError, "revision of .* does not exist"),
        ("hf://datasets/org/data/d/a.pkl", ConfigError, "no object"),
    ],
)
def test_a_wrong_address_is_named(hub, address, error, message):
    with pytest.raises(error, match=message):
        shardwire.open(address)


def test_a_gate_is_named_and_a_rate_limit_is_waited_out(hub):
    hub.commit({"a.pkl": b"K\1."})
    hub.faults.append((429, {"RateLimit": '"api";r=0;t=0'}, b""))
    assert list(shardwire.open(f"{hub.ROOT}/a.pkl")) == [1]
    hub.before = lambda _: (403, {"X-Error-Code": "GatedRepo"}, b"")
    with pytest.raises(AuthError, match="accept its terms"):
        shardwire.open(f"{hub.ROOT}/a.pkl")


def test_a_whole_file_is_asked_for_again_if_the_cdn_refuses_it(hub):
    hub.commit({"a.bin": (data := b"x" * hub.LARGE)})
    source = shardwire.open(f"{hub.ROOT}/a.bin", format="objects", cache_size=0)
    hub.cdn.faults.append((403, {}, b""))
    assert plain(source) == [data]
    assert not hub.cdn.faults
