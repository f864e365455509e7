import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from shardwire_server.formats.parquet import file as parquet
from shardwire_server.formats.tables.page_cache import PageCache
from shardwire_server.formats.tables.rows import RowReader
from shardwire_server.storage.cache.room import Room
from shardwire_server.storage.disk_cache import disk_cache
from support.parquet_files import (
    count_decodes,
    damage_column,
    ids,
    numbered,
    write,
    write_parts,
)
from support.waiting import eventually

TABLE = numbered(0, 1200, width=20)
ORDER = np.random.default_rng(0).permutation(len(TABLE))


@pytest.fixture
def opened(tmp_path):
    """Opens 12 row groups, with an empty cache whose memory holds no page unless told."""
    folder = write_parts(tmp_path / "table", TABLE, 2, row_group_size=100)
    return lambda **options: shardwire.open(
        folder, **{"cache_dir": tmp_path / "cache", "memory_cache_size": 1, **options}
    )


def assert_shuffles(source, threads=4):
    with ThreadPoolExecutor(threads) as pool:
        tables = pool.map(source.get_table, np.split(ORDER, 12))
        assert pa.concat_tables(tables) == TABLE.take(ORDER)


def spilled(tmp_path):
    return list((tmp_path / "cache").rglob("*.entry"))


@pytest.mark.parametrize("page_bytes", [5000, 1 << 20])
@pytest.mark.parametrize("memory", [1, "40KiB", "1GiB"])
def test_a_shuffle_decodes_each_page_once(opened, monkeypatch, tmp_path, memory, page_bytes):
    monkeypatch.setattr(Room, "serving", True)  # a server with one worker fills its memory first
    monkeypatch.setattr(parquet, "_PAGE_BYTES", page_bytes)
    decodes = count_decodes(monkeypatch)
    assert_shuffles(opened(memory_cache_size=memory))
    assert list(decodes.values()) == [1] * 12
    assert bool(spilled(tmp_path)) == (memory != "1GiB")


def test_spilled_pages_serve_the_next_run(opened, monkeypatch):
    assert_shuffles(opened())
    decodes = count_decodes(monkeypatch)
    assert_shuffles(opened(memory_cache_size=2))  # another bound, so another cache
    assert not decodes


@pytest.mark.parametrize("size", [0, 60_000])
def test_a_disk_cache_that_is_too_small_keeps_its_bound(opened, tmp_path, size):
    assert_shuffles(opened(cache_size=size))
    assert sum(path.stat().st_size for path in spilled(tmp_path)) <= size


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(path.read_bytes().replace(b"row", b"cow")),
    ],
    ids=["deleted", "emptied", "cut", "overwritten"],
)
def test_a_harmed_spill_file_is_decoded_again(opened, tmp_path, monkeypatch, harm):
    source = opened()
    assert_shuffles(source)
    decodes = count_decodes(monkeypatch)
    for threads in 4, 1:  # two threads that meet the same damage may each decode the page
        for path in spilled(tmp_path):
            path.chmod(0o600)
            harm(path)
        decodes.clear()
        assert_shuffles(source, threads)
    assert list(decodes.values()) == [1] * 12


def test_pages_are_not_shared_between_choices_of_columns(opened):
    assert [opened(columns=name)[3] for name in ("id", "text")] == [
        {"id": 3},
        {"text": "row 3;" * 20},
    ]


def test_a_new_file_with_the_old_size_and_time_gets_no_old_pages(tmp_path):
    path = write(tmp_path / "a.parquet", numbered(10, 20), compression="none")
    before = path.stat()
    assert shardwire.open(path)[0]["id"] == 10
    write(path, numbered(20, 30), compression="none")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert shardwire.open(path)[0]["id"] == 20


def test_damage_is_decoded_once(tmp_path, monkeypatch):
    damage_column(path := write(tmp_path / "a.parquet", numbered(0, 9)), group=0, column=0)
    source, decodes = shardwire.open(path), count_decodes(monkeypatch)
    for index in range(3):
        with pytest.raises(shardwire.CorruptDataError, match=r"a\.parquet"):
            source[index]
    assert decodes.total() == 1


def page_of(rows):
    return pa.record_batch({"id": np.arange(rows)})


def test_memory_keeps_the_pages_last_used_within_its_bound(tmp_path):
    cache = PageCache(2000, lambda: disk_cache(str(tmp_path), 0))
    cache.put(1, page_of(100))
    cache.put(2, page_of(100))
    assert ids(cache.get(1).to_pylist()) == list(range(100))
    cache.put(3, page_of(100))
    cache.put(4, page_of(1000))  # larger than all of it, so it displaces nothing
    assert [cache.get(key) is not None for key in (1, 2, 3, 4)] == [True, False, True, False]
    assert cache.held_bytes == 1600


def test_a_page_is_found_while_it_is_being_spilled(tmp_path, monkeypatch):
    disk, writing, looked = disk_cache(str(tmp_path), 1 << 20), threading.Event(), threading.Event()
    monkeypatch.setattr(disk, "write", lambda *_: (writing.set(), looked.wait(30)))
    cache = PageCache(1, lambda: disk)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.put, 1, page_of(9))
        writing.wait(30)
        found = cache.get(1)
        looked.set()
    assert found == page_of(9)


def test_a_closed_table_lets_go_of_its_files_without_the_garbage_collector(opened, monkeypatch):
    files, select = weakref.WeakSet(), RowReader.select
    monkeypatch.setattr(RowReader, "select", lambda it, at: files.add(it._files) or select(it, at))
    gc.disable()
    try:
        with opened() as source:
            source[0]
            assert files
        eventually(lambda: not files)
    finally:
        gc.enable()
