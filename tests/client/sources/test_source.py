import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwire
from support.cluster import Node, running
from support.ports import held_port
from support.programs import run_python
from support.shards import make_records, write_shards


def test_a_source_reads_like_a_list(source, records):
    assert len(source) == len(records)
    assert (source[7], source[-1], source[np.uint8(3)]) == (records[7], records[-1], records[3])
    assert type(source[0]) is bytes
    assert list(source) == records


@pytest.mark.parametrize(
    "indices",
    [
        [9, 2, 9, -1, -5000],
        (4999, 0),
        [],
        range(4990, 100, -700),
        np.array([3, -3], np.int16),
        np.array([3, 4000], np.uint64),
        np.arange(100)[::-7],
        np.array([]),
        [np.int32(5), 6, np.uint64(7)],
    ],
    ids=repr,
)
def test_a_batch_comes_in_the_order_asked(source, records, indices):
    expected = [records[index] for index in indices]
    assert source.get_batch(indices) == source.__getitems__(indices) == expected


def test_one_call_takes_200_000_indices(source, records):
    indices = np.random.default_rng(0).integers(-5000, 5000, 200_000)
    assert source.get_batch(indices) == [records[index] for index in indices]


@pytest.mark.parametrize("index", [5000, -5001, 2**63, -(2**70), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_an_index_error(source, index):
    for read in (lambda: source[index], lambda: source.get_batch([0, index])):
        with pytest.raises(IndexError, match=f"{index} is out of range for 'train', of 5,000"):
            read()


@pytest.mark.parametrize("index", [1.0, "1", None, True, np.float32(1), np.True_, [1]], ids=repr)
def test_an_index_that_is_no_integer_is_a_type_error(source, index):
    for read in (lambda: source[index], lambda: source.get_batch([0, index])):
        with pytest.raises(TypeError, match="must be an integer"):
            read()


@pytest.mark.parametrize("batch", [3, "12", np.zeros((2, 2), int), np.array([True]), np.ones(2)])
def test_a_batch_that_is_no_sequence_of_integers_is_a_type_error(source, batch):
    with pytest.raises(TypeError, match="integer"):
        source.get_batch(batch)


def test_repr_holds_no_address(source):
    assert repr(source) == f"Source('train', length=5000, fingerprint={source.fingerprint!r})"


def test_a_pickled_source_is_small_and_holds_nothing_of_its_use(source, records):
    fresh = pickle.dumps(source)
    with source.stream([[1], [2]]) as batches:
        next(batches), source[0]
        assert pickle.dumps(source) == fresh
    assert len(fresh) < len(records)  # under a byte a record
    copy = pickle.loads(fresh)
    assert (copy.stats()["records"], copy[17]) == (0, records[17])


def test_a_pickled_local_source_ignores_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(shardwire.open(write_shards("a@2.bag", [b"x", b"y"])))
    monkeypatch.chdir("/")
    assert list(pickle.loads(pickled)) == [b"x", b"y"]


def test_single_reads_from_many_threads_share_messages(remote, records):
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(remote.__getitem__, range(3000))) == records[:3000]
    assert remote.stats()["fetches"] < 1500


def test_a_damaged_record_fails_only_the_thread_that_asked(tmp_path):
    records = make_records(64, 100, 100)
    path = tmp_path / "a.bagz"
    write_shards(path, records)
    path.write_bytes(b"\0" + path.read_bytes()[1:])
    with running(Node(f"a={path}")) as [server], ThreadPoolExecutor(16) as threads:
        source = shardwire.connect(server.endpoint)
        reads = [threads.submit(source.__getitem__, at % 64) for at in range(640)]
        for at, read in enumerate(reads):
            if at % 64:
                assert read.result() == records[at % 64]
            else:
                assert isinstance(read.exception(), shardwire.CorruptDataError)


def test_stats_count_what_was_fetched(remote, server, records):
    remote.get_batch([1, 2, 3])
    stats = remote.stats()
    assert (stats["records"], stats["fetches"], stats["retries"]) == (3, 1, 0)
    assert stats["endpoints"][server.endpoint]["bytes"] == stats["bytes"] > 0
    assert stats["wait_seconds"] > 0


def test_close_ends_streams_and_a_later_read_reopens(source, records):
    stream = source.stream(shardwire.Plan(source, 4, epochs=None))
    next(stream)
    source.close()
    with pytest.raises(shardwire.ShardwireError, match="closed"):
        next(stream)
    assert source[3] == records[3]


async def test_batches_can_be_awaited_together(source, records):
    batches = await asyncio.gather(*(source.aget_batch([at, -1]) for at in range(100)))
    assert batches == [[records[at], records[-1]] for at in range(100)]
    with pytest.raises(IndexError):
        await source.aget_batch([5000])


def test_connect_demands_a_fingerprint(server, remote):
    assert len(shardwire.connect([server.endpoint], fingerprint=remote.fingerprint)) == 5000
    with pytest.raises(shardwire.DatasetChangedError, match=remote.fingerprint):
        shardwire.connect(server.endpoint, fingerprint="v1-other")


def test_connect_suggests_the_nearest_dataset(server):
    with pytest.raises(shardwire.ConfigError, match="did you mean 'train'"):
        shardwire.connect(server.endpoint, "trian")


def test_connect_lists_the_datasets_to_choose_from(train_paths):
    with (
        running(Node(f"a={train_paths}", f"b={train_paths}")) as [server],
        pytest.raises(shardwire.ConfigError, match=r"Name one.*a, b"),
    ):
        shardwire.connect(server.endpoint)


@pytest.mark.parametrize("endpoints", ["", [], "a:b", "127.0.0.1:99999", "7470", 7470, "a b:1"])
def test_a_malformed_endpoint_is_named(endpoints):
    with pytest.raises(shardwire.ConfigError, match="endpoint"):
        shardwire.connect(endpoints)


def test_a_dead_endpoint_is_named_in_an_error_that_pickles(dead):
    with pytest.raises(shardwire.UnavailableError, match=f"{dead}.*refused") as raised:
        shardwire.connect(dead, connect_timeout=0.2)
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args


def test_connect_waits_for_a_server_that_is_starting(train_paths):
    port, servers = held_port(), []
    starter = threading.Thread(
        target=lambda: servers.append(shardwire.serve({"train": train_paths}, port=port))
    )
    starter.start()
    source = shardwire.connect(f"127.0.0.1:{port}", connect_timeout=60)
    starter.join()
    servers[0].close()
    assert len(source) == 5000


def test_proxy_variables_do_not_capture_the_connection(server):
    program = "import shardwire, sys; print(len(shardwire.connect(sys.argv[1])))"
    assert (
        run_python(program, server.endpoint, env={"http_proxy": "http://127.0.0.1:9"}) == "5000\n"
    )
