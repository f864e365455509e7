"""What a source leaves behind when it is closed, and how long its store stays readable."""

import gc

import pytest

import shardwire
from shardwire_server.storage.remote import client, downloads
from shardwire_server.storage.remote.connections import Connections
from support.programs import run_python
from support.shards import make_records, write_shards
from support.waiting import eventually

RECORDS = make_records(200, 50_000, 60_000)


@pytest.fixture
def web(web, tmp_path):
    write_shards(tmp_path / "a.bag", RECORDS)
    web.files["a.bag"] = (tmp_path / "a.bag").read_bytes()
    return web


def noted(monkeypatch, kind):
    """Returns a list of all the instances that are made from now on."""
    made, init = [], kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda it, *rest: made.append(it) or init(it, *rest))
    return made


@pytest.mark.filterwarnings("ignore:The window holds")
def test_a_closed_source_gives_up_its_hints(web, tmp_path, monkeypatch, without_collector):
    monkeypatch.setattr(downloads, "_HINTED_SLOTS", 0)  # so that they stay in the queue
    made = noted(monkeypatch, downloads.Downloads)
    with shardwire.open(f"{web.url}/a.bag", cache_dir=tmp_path / "cache") as source:
        plan = shardwire.Plan(source, shuffle=shardwire.Blocks(), batch_size=1, epochs=None)
        stream = source.stream(plan, max_bytes=1)
        next(iter(stream))
        eventually(lambda: any(each._queued for each in made))
    eventually(lambda: not any(each._queued for each in made))


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_signed_url_has_one_client_which_goes_with_its_source(web, monkeypatch):
    made = noted(monkeypatch, Connections)
    with shardwire.open(f"{web.url}/a.bag?signature=passing", cache_size=0) as source:
        assert source[100] == RECORDS[100]
        gc.collect()
        [used] = [each for each in made if each._idle]
    del source
    eventually(lambda: (gc.collect(), not used._idle)[1])
    assert "passing" not in repr([*client._with_secrets.peek(), *client._clients.peek()])


def test_a_forked_child_leaves_what_its_parent_does_when_an_object_is_dropped():
    code = """
import os
from shardwire_server.storage.remote import client

owner = set()
client.when_dropped(owner, print)
client._loop.peek().call_soon_threadsafe = lambda call: os.write(1, b"scheduled ")
if child := os.fork():
    os.waitpid(child, 0)
del owner
os._exit(0)
"""
    assert run_python(code) == "scheduled "


def test_a_thread_reads_after_the_main_thread_has_returned(web, tmp_path):
    code = """
import sys, threading, shardwire

def read():
    threading.main_thread().join()
    print(len(source.get_batch(range(200))))

source = shardwire.open(sys.argv[1], cache_dir=sys.argv[2])
threading.Thread(target=read).start()
"""
    assert run_python(code, f"{web.url}/a.bag", str(tmp_path / "cache")).strip() == "200"
