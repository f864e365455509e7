"""A source wastes neither bytes nor threads, and what hangs holds up nothing else."""

import asyncio
import logging
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwire
from shardwire import CorruptDataError, Plan, UnavailableError
from shardwire.prefetch import prefetcher
from shardwire.transport.cluster import retry
from support.cluster import Node, running
from support.programs import run_python
from support.shards import write_bag, write_shards
from support.waiting import eventually


@pytest.fixture(scope="module")
def compressible(tmp_path_factory):
    """8 MB on disk, and 16 times that once it is read."""
    rng = random.Random(0)
    records = [rng.randbytes(4000) * 16 for _ in range(2000)]
    return write_bag(tmp_path_factory.mktemp("zstd") / "a.bagz", records), records


@pytest.mark.parametrize("batch_size", [256, 2000])
@pytest.mark.parametrize("joined", [False, True])
def test_records_that_outgrow_their_budget_are_fetched_once(compressible, batch_size, joined):
    path, records = compressible
    for read in (lambda s, plan: map(s.get_batch, plan), lambda s, plan: s.stream(plan)):
        source = shardwire.open(path)
        if joined:
            source = shardwire.concat([source[:1000], source[1000:]])
        plan = Plan(source, batch_size, shuffle=False)
        assert [record for batch in read(source, plan) for record in batch] == records
        assert source.stats()["bytes"] < 1.2 * path.stat().st_size


def test_a_mix_of_a_thousand_parts_takes_few_threads(train_paths):
    with running(Node(f"t={train_paths}"), Node(f"t={train_paths}")) as nodes:
        result = run_python(
            f"""
            import threading, shardwire
            most, start = 0, threading.Thread.start
            def counting(thread):
                global most
                start(thread)
                most = max(most, threading.active_count())
            threading.Thread.start = counting
            whole = shardwire.connect({[node.endpoint for node in nodes]})
            mixed = shardwire.mix([whole[at : at + 5] for at in range(0, 5000, 5)], length=2000)
            read = [r for batch in mixed.stream(shardwire.Plan(mixed, 500)) for r in batch]
            print(len(set(read)), most)
            """
        )
    records, threads = map(int, result.split())
    assert records == 2000 and threads <= 48


async def test_a_dead_server_holds_up_no_other_source(train_paths, source, records):
    with running(Node(f"train={train_paths}")) as [lost]:
        sources = [shardwire.connect(lost.endpoint) for _ in range(20)]
    stuck = [asyncio.create_task(each.aget_batch([i])) for each in sources for i in range(5)]
    await asyncio.sleep(0.1)
    assert await asyncio.wait_for(source.aget_batch([3]), 60) == [records[3]]
    assert not any(task.done() for task in stuck)
    for task in stuck:
        task.cancel()


def test_a_long_wait_is_logged_once_with_its_cause(train_paths, caplog, monkeypatch):
    monkeypatch.setattr(retry, "_QUIET_SECONDS", 0.2)
    with running(Node(f"awaited={train_paths}")) as [lost]:
        source = shardwire.connect(lost.endpoint, timeout=1)
    with pytest.raises(UnavailableError) as caught:
        source[0]
    assert caught.value.reason == "timeout"
    [line] = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "Waiting for records of 'awaited'" in line and lost.endpoint in line


def test_unfinished_iterators_exit_in_silence(train_paths):
    result = run_python(
        f"""
        import os, sys, shardwire
        source = shardwire.open({train_paths!r})
        def batches():
            with source.stream(shardwire.Plan(source, epochs=None)) as stream:
                yield from stream
        for home in (os, sys, sys.modules[__name__]):
            home.kept = [iter(source), batches()]
            [next(each) for each in home.kept]
        print('done')
        """
    )
    assert result == "done\n"


def test_ctrl_c_while_a_stream_starts_leaves_no_thread(train_paths, monkeypatch):
    start, before = prefetcher._start, set(threading.enumerate())

    def interrupted(work, name):
        start(work, name)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    monkeypatch.setattr(prefetcher, "_start", interrupted)
    source = shardwire.open(train_paths)
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its traceback
        source.stream(Plan(source, epochs=None))
    eventually(lambda: set(threading.enumerate()) <= before)
    assert kept.traceback


def test_close_works_while_another_thread_starts_streams(train_paths, request):
    usual = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(usual))
    sys.setswitchinterval(1e-6)
    source = shardwire.open(train_paths)
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(lambda: [source.stream([]) for _ in range(200)])
        while not starting.done():
            source.close()
    source.close()
    for stream in starting.result():
        with pytest.raises(shardwire.ShardwireError, match="closed"):
            next(stream)


@pytest.mark.parametrize("served", [False, True])
def test_damage_names_its_shard_and_the_index_that_the_caller_used(tmp_path, served, request):
    paths = write_shards(tmp_path / "t@2.bag", [pickle.dumps(i) for i in range(40)])
    write_shards(tmp_path / "z@2.bagz", [b"record" * 20] * 40)
    damaged = tmp_path / "z-00001-of-00002.bagz"
    stored = bytearray(damaged.read_bytes())
    stored[int.from_bytes(stored[-8 * 15 : -8 * 14], "little")] ^= 1  # record 6's magic number
    damaged.write_bytes(stored)
    whole = shardwire.open(tmp_path / "z@2.bagz")
    if served:
        server = shardwire.serve({"z": tmp_path / "z@2.bagz"})
        request.addfinalizer(server.close)
        whole = shardwire.connect(server.endpoint)
    source = shardwire.concat([shardwire.open(paths)[:10], whole[::-1]]).map(len)
    for read in (
        lambda: source[23],
        lambda: source.get_batch(range(50)),
        lambda: list(source),
        lambda: asyncio.run(source.aget_batch([49, 23, 0])),
    ):
        with pytest.raises(CorruptDataError) as caught:
            read()
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.reason, error.shard, error.index) == ("corrupt", damaged.name, 23)
