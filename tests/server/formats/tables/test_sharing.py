import multiprocessing
import os
import signal
import threading

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from shardwire_core import counters
from shardwire_server.formats.parquet.file import ParquetFile
from shardwire_server.formats.tables import page_cache, sharing
from shardwire_server.storage.cache import entries
from support.parquet_files import count_decodes, numbered, write_parts

TABLE = numbered(0, 1200, width=20)
ORDER = np.random.default_rng(0).permutation(len(TABLE))
GROUPS = 12


@pytest.fixture
def opened(tmp_path):
    folder = write_parts(tmp_path / "table", TABLE, 2, row_group_size=100)
    return lambda **options: shardwire.open(folder, **{"cache_dir": tmp_path / "cache", **options})


def on_disk(tmp_path):
    return list((tmp_path / "cache").rglob("*.entry"))


def assert_shuffles(source):
    tables = [source.get_table(part) for part in np.split(ORDER, 12)]
    assert pa.concat_tables(tables) == TABLE.take(ORDER)


def read_and_report(source, start, reports):
    start.wait(60)
    assert_shuffles(source)
    pages = source._view.transport._opened()._reader._decoder()._cache
    reports.put((counters.own().count("decoded_bytes"), pages.held_bytes))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes_decode_each_page_once_and_keep_no_copy(opened, tmp_path, method):
    before = counters.own().count("decoded_bytes")
    assert_shuffles(opened(cache_dir=tmp_path / "another"))
    once = counters.own().count("decoded_bytes") - before
    context = multiprocessing.get_context(method)
    arguments = opened(), context.Barrier(2), context.Queue()
    workers = [context.Process(target=read_and_report, args=arguments) for _ in range(2)]
    for worker in workers:
        worker.start()
    decoded, held = zip(*(arguments[2].get(timeout=60) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    assert (sum(decoded), held) == (once, (0, 0))


@pytest.mark.parametrize(("owner", "step"), [(ParquetFile, "read"), (os, "replace")])
def test_a_process_that_is_killed_in_a_page_holds_nobody_up(opened, monkeypatch, owner, step):
    source = opened()

    def die_at_that_step():
        setattr(owner, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        source[0]

    victim = multiprocessing.get_context("fork").Process(target=die_at_that_step)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    monkeypatch.setattr(page_cache, "_CLAIM_SECONDS", threading.TIMEOUT_MAX)
    assert_shuffles(source)


def test_pages_stay_in_memory_when_the_disk_is_full(opened, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(entries, "write_entry", full)
    decodes = count_decodes(monkeypatch)
    assert_shuffles(opened())
    assert decodes.total() == GROUPS and not on_disk(tmp_path)


@pytest.mark.parametrize("size", [0, 60_000])
def test_pages_stay_in_memory_when_the_disk_cache_is_too_small(opened, monkeypatch, tmp_path, size):
    decodes = count_decodes(monkeypatch)
    assert_shuffles(opened(cache_size=size))
    assert decodes.total() == GROUPS and not on_disk(tmp_path)


def test_pages_stay_in_memory_when_the_folder_cannot_be_written(opened, monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file, which not even root can write in as a folder")
    decodes, source = count_decodes(monkeypatch), opened()
    assert_shuffles(source)
    assert decodes.total() == GROUPS
    assert source._view.transport._opened()._reader._decoder()._cache.held_bytes > 0


@pytest.mark.parametrize(("kind", "shared"), [("nfs4", 0), ("fuse.gcsfuse", 0), ("xfs", GROUPS)])
def test_pages_are_not_shared_through_a_network_disk(opened, monkeypatch, tmp_path, kind, shared):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    mounts.write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /x rw - {kind} a:/b rw\n")
    monkeypatch.setattr(sharing, "_MOUNTS", mounts)
    assert_shuffles(opened())
    assert len(on_disk(tmp_path)) == shared


def test_shared_pages_are_private_to_their_user(opened, tmp_path):
    assert_shuffles(opened())
    modes = {(page.stat().st_mode, page.parents[1].stat().st_mode) for page in on_disk(tmp_path)}
    assert {(page & 0o777, folder & 0o777) for page, folder in modes} == {(0o400, 0o700)}


def test_processes_decode_different_groups_of_one_file_at_once(opened, monkeypatch):
    monkeypatch.setattr(page_cache, "_CLAIM_SECONDS", 600)
    source, context = opened(), multiprocessing.get_context("fork")
    both, read = context.Barrier(2), ParquetFile.read

    def meet_and_read(*arguments):
        both.wait(20)
        return read(*arguments)

    monkeypatch.setattr(ParquetFile, "read", meet_and_read)
    workers = [context.Process(target=source.__getitem__, args=(row,)) for row in (0, 100)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
