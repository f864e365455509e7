"""What a hint makes a server fetch and decode."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import shardwire
from shardwire_server.config.spec import DatasetSpec
from shardwire_server.formats.choice import choose_format
from shardwire_server.formats.format import Host
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.remote import downloads
from shardwire_server.storage.remote.cached import CachedPieces
from shardwire_server.storage.remote.store import CONNECTIONS
from support.parquet_files import count_decodes, ids, numbered, write_parts
from support.scraping import metric
from support.shards import make_records
from support.store_proxy import Refusal
from support.uploads import copy, plain, upload
from support.waiting import eventually, settled

pytestmark = pytest.mark.filterwarnings("ignore:The window holds")

BLOCK = 200_000
DATA = np.random.default_rng(0).bytes(60 * BLOCK)
RECORDS = make_records(1500, 6000, 10_000)


@pytest.fixture(scope="module")
def bucket(seaweed):
    return seaweed.bucket({"data": DATA})


@pytest.fixture
def opened(bucket, proxy, tmp_path):
    def open_files(cache_size=1 << 30):
        address = f"s3://{bucket}/data"
        listing = Listing(DatasetSpec((address,), options=proxy.options))
        files = listing.open([address], str(tmp_path), cache_size)
        proxy.forget()
        return files

    return open_files


def preload(files, blocks, size=BLOCK):
    starts = np.array(blocks) * size
    files.preload(np.zeros_like(starts), starts, np.full(len(starts), size))


def assert_reads(files, starts, size=1000):
    starts, out = np.array(starts), np.empty(len(starts) * size, np.uint8)
    files.gather(np.zeros_like(starts), starts, np.full(len(starts), size), out)
    assert out.tobytes() == b"".join(DATA[start : start + size] for start in starts)


def ranges(proxy):
    return sorted(tuple(map(int, each[2][6:].split("-"))) for each in proxy.requests)


def test_a_block_is_one_request_for_its_extent_and_serves_readers_without_hints(
    opened, proxy, tmp_path
):
    files, blocks = opened(), [5, 0, 9]  # the first lies across 1 MiB
    preload(files, blocks)
    preload(files, blocks)
    eventually(lambda: len(list(tmp_path.rglob("*.entry"))) == 4)
    assert ranges(proxy) == [(block * BLOCK, (block + 1) * BLOCK - 1) for block in sorted(blocks)]
    for reader in files, opened():
        assert_reads(reader, [b * BLOCK + at for b in blocks for at in range(0, BLOCK, 1000)])
        preload(reader, blocks)
    assert settled(lambda: len(proxy.requests)) == 0


def test_small_blocks_do_not_pile_up_in_memory_while_the_disk_stalls(opened, proxy, monkeypatch):
    stalled, going, keep = threading.Event(), threading.Event(), CachedPieces.keep

    def keep_late(self, pieces):
        stalled.set()
        going.wait()
        keep(self, pieces)

    files = opened()
    monkeypatch.setattr(downloads, "_MOST_BYTES", 4 << 20)
    monkeypatch.setattr(CachedPieces, "keep", keep_late)
    try:
        preload(files, [0], 1 << 20)
        eventually(stalled.is_set)
        preload(files, range(40, 360, 2), 1 << 15)
        eventually(lambda: len(proxy.requests) > CONNECTIONS // 2)
        settled(lambda: len(proxy.requests))
        assert len(proxy.requests) < 100
    finally:
        going.set()
    eventually(lambda: len(proxy.requests) == 161)


def test_hints_leave_connections_for_reads_and_a_needed_block_jumps_the_queue(opened, proxy):
    files, size = opened(), 20_000
    proxy.gate.clear()
    preload(files, range(0, 600, 2), size)
    hinted = settled(lambda: len(proxy.requests))
    assert 0 < hinted < CONNECTIONS
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(assert_reads, files, [598 * size])
        try:
            eventually(lambda: len(proxy.requests) == hinted + 1)
            assert ranges(proxy)[-1] == (598 * size, 599 * size - 1)
        finally:
            proxy.gate.set()
        read.result()


def test_a_hint_of_all_the_data_takes_few_requests_and_entries(opened, proxy, tmp_path):
    files = opened()
    preload(files, np.random.default_rng(0).permutation(60))
    eventually(lambda: len(list(tmp_path.rglob("*.entry"))) == 12)
    assert_reads(files, range(0, len(DATA) - BLOCK, BLOCK // 3), BLOCK)
    assert len(proxy.requests) <= 5 and proxy.fetched == len(DATA)


def test_a_first_batch_gets_exact_ranges(opened, proxy):
    files = opened()
    assert_reads(files, range(0, len(DATA), BLOCK))
    assert proxy.fetched == 60 * 1000


def test_hints_go_on_after_a_hurried_read(opened, proxy):
    files, blocks = opened(), [*range(0, 240, 2), *range(1, 240, 2)]
    proxy.gate.clear()
    preload(files, blocks, BLOCK // 4)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(assert_reads, files, range(0, len(DATA), BLOCK // 4))
        settled(lambda: len(proxy.requests))
        proxy.gate.set()
        read.result()
    eventually(lambda: proxy.fetched >= len(DATA))
    assert settled(lambda: proxy.fetched) < 1.05 * len(DATA)
    assert proxy.sizes.count(1000) > 100


@pytest.mark.parametrize("cache_size", [0, 5 * BLOCK])
def test_a_hint_fetches_no_more_than_the_cache_holds(opened, proxy, cache_size):
    preload(opened(cache_size), range(0, 60, 2))
    assert cache_size / 2 <= settled(lambda: proxy.fetched) <= cache_size


def test_a_hint_that_fails_fails_no_later_read(opened, proxy):
    files = opened()
    proxy.always = Refusal(403, "AccessDenied")
    preload(files, range(0, 60, 2))
    assert settled(lambda: len(proxy.requests))
    proxy.always = None
    assert_reads(files, range(0, 10 * BLOCK, BLOCK))


def in_blocks(source, window, **options):
    plan = shardwire.Plan(source, batch_size=8, shuffle=shardwire.Blocks(window), **options)
    with source.stream(plan, max_bytes=1 << 18) as batches:
        return [record for batch in batches for record in batch]


@pytest.mark.parametrize("format", ["bagz", "tokens", "objects"])
def test_data_beyond_the_cache_is_fetched_about_once(seaweed, proxy, tmp_path_factory, format):
    records = RECORDS[:200] if format == "objects" else RECORDS
    data = upload(seaweed, tmp_path_factory.mktemp(format), format, records)
    size = sum(map(len, records))
    source = data.open(proxy, tmp_path_factory.mktemp("cache"), cache_size=4 << 20)
    proxy.forget()
    assert plain(in_blocks(source, "1MiB")) == plain(in_blocks(data.local(), "1MiB"))
    assert proxy.fetched < 1.2 * size
    assert format == "objects" or len(proxy.requests) < len(records) / 10


def test_workers_fetch_and_decode_each_row_group_once(seaweed, proxy, tmp_path):
    table = numbered(0, 24_000, width=20)
    folder = write_parts(tmp_path / "table", table, 2, row_group_size=2000, compression="none")
    served = {"data": {"paths": f"s3://{copy(seaweed, folder)}/", **proxy.options}}
    with shardwire.serve(served, workers=2, cache_dir=tmp_path / "cache", metrics_port=0) as server:
        proxy.forget()

        def read(rank):
            with shardwire.connect(server.endpoint) as source:
                plan = shardwire.Plan(
                    source,
                    batch_size=500,
                    shuffle=shardwire.Blocks("2MiB"),
                    rank=rank,
                    world_size=4,
                )
                return [id for batch in source.stream(plan) for id in ids(batch)]

        with ThreadPoolExecutor(4) as pool:
            assert sorted(np.concatenate(list(pool.map(read, range(4))))) == list(range(24_000))
        decoded = partial(metric, server.metrics_endpoint, "decoded_bytes_total")
        eventually(lambda: decoded() >= table.nbytes)
        assert settled(decoded) < 1.1 * table.nbytes
    assert proxy.fetched < 1.1 * sum(path.stat().st_size for path in folder.iterdir())
    assert len(proxy.requests) <= 12


def test_hinted_row_groups_are_decoded_before_they_are_read(tmp_path, monkeypatch):
    folder = write_parts(tmp_path / "table", numbered(0, 1200, width=20), 2, row_group_size=100)
    spec = DatasetSpec((str(folder),), options={"where": "id >= 150"})
    listing, host = Listing(spec), Host(cache_dir=str(tmp_path / "cache"))
    format = choose_format(listing)
    reader = format.open(listing, format.list_files(listing), np.ones(2, bool), host).reader
    decodes = count_decodes(monkeypatch)
    for _ in range(2):
        reader.hint(np.array([1, 0]), np.array([500, 40]), np.array([600, 60]))
        eventually(lambda: decodes.total() == 3)
    assert settled(decodes.total) == 3
