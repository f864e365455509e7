"""What is asked of the store, and what the disk cache saves."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwire
from support.cluster import Node, running
from support.scraping import metric
from support.shards import make_records
from support.uploads import FORMATS, epoch, plain, upload
from support.waiting import eventually, settled

RECORDS = make_records(160, 20_000, 60_000)
DATA_BYTES = sum(map(len, RECORDS))
SMALL = 2 << 20


@pytest.fixture(scope="module")
def uploads(seaweed, tmp_path_factory):
    return {
        format: upload(seaweed, tmp_path_factory.mktemp(format), format, RECORDS)
        for format in FORMATS
    }


def entries(cache):
    return list(cache.rglob("*.entry"))


def used(cache):
    return sum(path.stat().st_size for path in entries(cache))


@pytest.mark.parametrize("format", FORMATS)
def test_data_is_fetched_once_and_the_second_epoch_asks_nothing(uploads, proxy, format, tmp_path):
    data = uploads[format]
    source = data.open(proxy, tmp_path)
    assert epoch(source) == epoch(data.local())
    assert proxy.fetched < 1.5 * DATA_BYTES
    proxy.forget()
    assert epoch(source, seed=1) == epoch(data.local(), seed=1)
    assert proxy.requests == []


@pytest.mark.parametrize("format", ["objects", "bagz"])
def test_metrics_show_the_first_epoch_as_misses_and_the_second_as_hits(
    uploads, proxy, format, tmp_path
):
    served = uploads[format].served(proxy)
    with (
        shardwire.serve(served, cache_dir=tmp_path, metrics_port=0) as server,
        shardwire.connect(server.endpoint) as source,
    ):

        def counts_after_an_epoch(seed):
            assert sorted(epoch(source, seed)) == sorted(RECORDS)
            return (
                metric(server.metrics_endpoint, "store_requests_total"),
                metric(server.metrics_endpoint, "store_bytes_total"),
                metric(server.metrics_endpoint, "cache_misses_total", cache="objects"),
                metric(server.metrics_endpoint, "cache_hits_total", cache="objects"),
            )

        requests, fetched, misses, hits = counts_after_an_epoch(0)
        assert requests == len(proxy.requests)
        assert DATA_BYTES <= fetched <= proxy.fetched  # the proxy counts listings too
        assert misses > 0
        *unchanged, later_hits = counts_after_an_epoch(1)
        assert unchanged == [requests, fetched, misses]
        assert later_hits > hits


@pytest.mark.parametrize("format", FORMATS)
def test_a_small_cache_is_bounded_and_fetches_under_twice_what_is_served(
    uploads, proxy, format, tmp_path
):
    data = uploads[format]
    source = data.open(proxy, tmp_path, cache_size=SMALL)
    for read in (epoch, plain, lambda source: plain(source.get_batch(range(0, len(source), 7)))):
        proxy.forget()
        records = read(source)
        assert records == read(data.local())
        assert proxy.fetched < 2 * sum(map(len, records))
        assert SMALL / 4 < used(tmp_path) <= SMALL


def test_neighbouring_records_share_a_request(uploads, proxy, tmp_path):
    source = uploads["bagz"].open(proxy, tmp_path, cache_size=0)
    proxy.forget()
    indices = [9, 3, 5, 4, 8, 7, 6, 3, 2, 1, 0]
    assert source.get_batch(indices) == [RECORDS[index] for index in indices]
    assert len(proxy.requests) == 1


def test_read_ahead_becomes_many_requests_at_a_time(uploads, proxy, tmp_path):
    source = uploads["objects"].open(proxy, tmp_path)
    proxy.delay = 0.2
    with source.stream([index] for index in range(len(RECORDS))) as batches:
        assert plain(record for [record] in batches) == RECORDS
    assert proxy.most_at_a_time >= 16


@pytest.mark.parametrize("cache_size", [0, "1GiB"])
def test_simultaneous_reads_of_the_same_bytes_share_a_request(uploads, proxy, cache_size, tmp_path):
    served = uploads["objects"].served(proxy)
    with shardwire.serve(served, cache_dir=tmp_path, cache_size=cache_size) as server:
        sources = [shardwire.connect(server.endpoint) for _ in range(4)]
        proxy.forget()
        proxy.gate.clear()
        with ThreadPoolExecutor(4) as pool:
            # Each reader has one object of its own, whose request shows that it has arrived.
            reads = [pool.submit(each.get_batch, [9, own]) for own, each in enumerate(sources)]
            try:
                eventually(lambda: len(proxy.requests) >= 5)
            finally:
                proxy.gate.set()
        for own, read in enumerate(reads):
            assert plain(read.result()) == [RECORDS[9], RECORDS[own]]
        assert len(proxy.requests) == 5


@pytest.mark.parametrize("format", ["objects", "bagz"])
def test_workers_fetch_each_byte_about_once_for_all_clients(uploads, proxy, format, tmp_path):
    data, expected = uploads[format], epoch(uploads[format].local())
    with shardwire.serve(data.served(proxy), workers=2, cache_dir=tmp_path) as server:
        proxy.forget()
        proxy.delay = 0.02
        with ThreadPoolExecutor(6) as pool:
            epochs = pool.map(epoch, [shardwire.connect(server.endpoint) for _ in range(6)])
            assert all(each == expected for each in epochs)
    assert proxy.fetched < 1.1 * DATA_BYTES


def test_the_cache_is_valid_after_a_kill_and_after_a_restart(uploads, proxy, tmp_path):
    data = uploads["objects"]
    options = [f"--option={key}={value}" for key, value in (data.options | proxy.options).items()]
    with running(Node(f"data={data.address}", *options, "--cache-dir", tmp_path)) as [node]:
        source = shardwire.connect(node.endpoint, timeout=60)
        proxy.delay = 0.05
        with source.stream([index] for index in range(len(RECORDS))):
            eventually(lambda: len(entries(tmp_path)) >= 10)
            node.kill()
        settled(lambda: len(proxy.requests))
        kept = len(entries(tmp_path))
        for requests in (len(RECORDS) - kept, 0):
            node.start()
            proxy.forget()
            assert plain(source) == RECORDS
            assert len(proxy.requests) == requests
            node.terminate()


@pytest.mark.parametrize("format", ["objects", "bagz"])
def test_damaged_entries_are_fetched_again_and_replaced(uploads, proxy, format, tmp_path, caplog):
    source = uploads[format].open(proxy, tmp_path)
    expected = epoch(source)
    for number, path in enumerate(entries(tmp_path)):
        good = path.read_bytes()
        path.chmod(0o600)
        path.write_bytes([good[::-1], good[:100], b"", bytes(len(good))][number % 4])
    assert epoch(source) == expected
    for path in entries(tmp_path):  # an entry whose label is lost may have been a mere miss
        good = path.read_bytes()
        path.chmod(0o600)
        path.write_bytes(bytes(byte ^ 1 for byte in good[:1]) + good[1:])
    assert epoch(source) == expected
    assert "is damaged" in caplog.text
    proxy.forget()
    assert epoch(source) == expected
    assert proxy.requests == []


def test_a_full_disk_warns_once_and_fails_no_read(uploads, proxy, tmp_path, monkeypatch, caplog):
    source = uploads["objects"].open(proxy, tmp_path)
    assert plain(source.get_batch(range(10))) == RECORDS[:10]

    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", no_space)
    proxy.forget()
    assert plain(source.get_batch(range(len(RECORDS)))) == RECORDS
    assert len(proxy.requests) == len(RECORDS) - 10
    assert caplog.text.count("No space left on device") == 1


def test_a_dataset_without_a_cache_leaves_that_of_another_on(uploads, proxy, tmp_path):
    cached = uploads["bagz"].open(proxy, tmp_path)
    assert plain(cached) == RECORDS
    assert uploads["pickle"].open(proxy, tmp_path, cache_size=0)[0] == RECORDS[0]
    proxy.forget()
    assert plain(cached) == RECORDS
    assert proxy.requests == []


def test_opening_with_a_smaller_size_leaves_a_running_servers_cache_alone(uploads, proxy, tmp_path):
    with (
        shardwire.serve(uploads["objects"].served(proxy), cache_dir=tmp_path) as server,
        shardwire.connect(server.endpoint) as source,
    ):
        assert plain(source) == RECORDS
        assert uploads["bagz"].open(proxy, tmp_path, cache_size=SMALL)[0] == RECORDS[0]
        proxy.forget()
        assert plain(source) == RECORDS
        assert proxy.requests == []
