import asyncio
import contextlib
import gc
import itertools
import queue
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwire
from support.cluster import Node, running
from support.programs import run_python, start_python
from support.shards import make_records, write_shards
from support.waiting import eventually, settled


@pytest.mark.parametrize("batch_size", [1, 16, 3000])
@pytest.mark.parametrize("max_bytes", [200_000, 64 << 20])
def test_a_stream_yields_the_plan_in_order(source, records, batch_size, max_bytes):
    plan = shardwire.Plan(source, batch_size, seed=1, epochs=2)
    with source.stream(plan, max_bytes=max_bytes) as batches:
        assert list(batches) == [[records[index] for index in batch] for batch in plan]
        assert next(batches, "the end") == "the end"


def test_a_plan_is_any_iterable_of_index_sequences(source, records):
    plan = [[1, -1], [], (2,), range(3), np.array([7, 7], np.uint16), []]
    assert list(source.stream(iter(plan))) == [[records[at] for at in batch] for batch in plan]
    assert list(source.stream([])) == []


def test_a_plan_may_reuse_its_array(source, records):
    def plan():
        batch = np.zeros(1, np.int64)
        for batch[0] in range(200):
            yield batch

    assert list(source.stream(plan())) == [[record] for record in records[:200]]


def test_a_plan_may_wait_for_the_consumer(source, records):
    wishes = queue.SimpleQueue()
    with source.stream(iter(wishes.get, None)) as batches:
        for index in range(50):
            wishes.put([index])
            assert next(batches) == [records[index]]
        wishes.put(None)
        assert list(batches) == []


def test_small_batches_share_messages(remote):
    assert sum(1 for _ in remote.stream(shardwire.Plan(remote, 2, epochs=4))) == 10_000
    assert remote.stats()["fetches"] < 1000


@pytest.mark.parametrize("suffix", ["bag", "bagz"])
def test_a_stalled_stream_reads_ahead_but_only_within_max_bytes(tmp_path, suffix):
    """The first records are tiny, so every guess at a size is far too low."""
    records = [b"x"] * 2000 + [bytes(50_000)] * 500
    source = shardwire.open(write_shards(tmp_path / f"a.{suffix}", records))
    with source.stream(shardwire.Plan(source, 4, shuffle=False), max_bytes=2 << 20) as batches:
        taken = list(itertools.islice(batches, 501))
        window = batches._prefetcher._window
        eventually(lambda: window.used_bytes > 1 << 20)
        assert 1 << 20 < settled(lambda: window.used_bytes) <= 2 << 20
        assert [record for batch in [*taken, *batches] for record in batch] == records


def test_a_batch_larger_than_max_bytes_is_let_in(tmp_path):
    records = [*make_records(3, 9 << 20, 9 << 20), b""]
    with running(Node(write_shards(tmp_path / "a.bag", records))) as [server]:
        source = shardwire.connect(server.endpoint)
        assert list(source.stream([range(4), [1]], max_bytes=1)) == [records, [records[1]]]


@pytest.mark.parametrize(
    ("bad", "error"), [([5000], IndexError), (np.array([1, 5000]), IndexError), ([0.5], TypeError)]
)
def test_an_error_takes_the_place_of_its_batch_and_stays(source, records, bad, error):
    good = [[index] for index in range(300)]
    batches = source.stream([*good, bad, *good])
    assert list(itertools.islice(batches, 300)) == [[record] for record in records[:300]]
    for _ in range(2):
        with pytest.raises(error):
            next(batches)


def test_an_error_in_the_plan_follows_its_good_batches(source, records):
    def plan():
        yield [1]
        raise KeyError("no more")

    batches = source.stream(plan())
    assert next(batches) == [records[1]]
    with pytest.raises(KeyError, match="no more"):
        next(batches)


@pytest.mark.parametrize("max_bytes", [0, -1, float("nan"), "64MiB", None])
def test_a_wrong_max_bytes_is_named(source, max_bytes):
    with pytest.raises(shardwire.ConfigError, match="max_bytes"):
        source.stream([], max_bytes=max_bytes)


def test_a_dropped_stream_ends_its_threads(source):
    before = set(threading.enumerate())
    batches = source.stream(shardwire.Plan(source, 16, epochs=None))
    next(batches)
    assert set(threading.enumerate()) - before
    del batches
    eventually(lambda: not set(threading.enumerate()) - before)


async def test_an_async_stream_yields_the_plan_in_order(source, records):
    plan = shardwire.Plan(source, 64, seed=2)
    async with source.astream(plan) as batches:
        received = [batch async for batch in batches]
    assert received == [[records[index] for index in batch] for batch in plan]


def test_threads_share_a_stream_to_its_end(source, records):
    batches = source.stream([at] for at in range(2000))
    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(list, [batches] * 4))
    assert sorted(batch[0] for share in shares for batch in share) == sorted(records[:2000])


async def test_tasks_share_a_stream_to_its_end(remote, records):
    async def take(batches):
        return [batch[0] async for batch in batches]

    async with remote.astream([at] for at in range(300)) as batches:
        shares = await asyncio.gather(*(take(batches) for _ in range(3)))
    assert sorted(itertools.chain(*shares)) == sorted(records[:300])


def test_streams_that_the_garbage_collector_ends_do_not_hang_it(train_paths):
    program = """
        import gc, sys, shardwire
        source = shardwire.open(sys.argv[1])
        gc.freeze()  # or each collection would walk every module
        gc.set_threshold(20, 1, 1)
        for _ in range(200):
            cycle = [source.stream([[1]] * 50)]
            cycle.append(cycle)
        print(len(list(source.stream([[1]] * 50))))
    """
    assert run_python(program, train_paths, timeout=60) == "50\n"


async def test_a_cancelled_wait_loses_no_batch(source, records):
    wishes = queue.SimpleQueue()
    async with source.astream(iter(wishes.get, None)) as batches:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.05)
        for wish in ([1], [2], None):
            wishes.put(wish)
        assert [batch async for batch in batches] == [[records[1]], [records[2]]]


def locals_of_a_reader(source):
    """Reads a stream to its end or its error, and returns a weak reference to a local."""
    local = np.zeros(1)
    with contextlib.suppress(ZeroDivisionError), source.stream([[0], [1]]) as batches:
        list(batches)
    return weakref.ref(local)


def test_a_stream_that_has_ended_keeps_no_locals_of_its_reader(source):
    gc.disable()
    try:
        assert locals_of_a_reader(source)() is None
    finally:
        gc.enable()
    failed = locals_of_a_reader(source.map(lambda record: 1 / 0))
    eventually(lambda: gc.collect() >= 0 and failed() is None)


ABANDON = """
    import shardwire, sys
    source = shardwire.connect(sys.argv[1])
    batches = source.stream(shardwire.Plan(source, 64, epochs=None))
    records = iter(source)
    print(len(next(batches)), len(next(records)) > 0, flush=True)
"""


def test_a_process_with_abandoned_streams_exits(server):
    for _ in range(5):
        assert run_python(ABANDON, server.endpoint, timeout=30) == "64 True\n"


@pytest.mark.parametrize("wait", ["for _ in batches: pass", "source[0]", "source.get_batch([0])"])
def test_ctrl_c_ends_a_process_that_waits_for_a_lost_server(train_paths, wait):
    program = ABANDON + f"    input()\n    print(flush=True)\n    {wait}"
    with running(Node(f"train={train_paths}")) as [server]:
        process = start_python(program, server.endpoint, stdin=-1)
        process.stdout.readline()
    with process:
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
