"""Who gets memory, and that greedy clients starve nobody. `benchmarks/greedy.py` has the sizes."""

import asyncio
import contextlib
import signal
import threading

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire_protos.methods import FETCH
from shardwire_server.serving import reads as reads_module
from shardwire_server.serving.admission import Admission
from shardwire_server.serving.memory import MemoryBudget
from shardwire_server.serving.reads import Reads
from support.processes import SERVE, running
from support.shards import make_records, write_shards
from support.wire import OPTIONS, Wire

MIB = 1 << 20
RECORDS = make_records(64, smallest=MIB // 4, largest=MIB // 4)
SMALL_AND_IMPATIENT = """
from shardwire_server.serving import memory
memory._SENDING_SECONDS, memory._SLOWEST_BYTES_PER_SECOND = 0.5, 64 << 20
SETTINGS = {"memory": 64 << 20}
"""
GREEDY = """
import sys, time, grpc
from support.wire import OPTIONS, Wire
request = Wire(sys.argv[1]).fetch_request("t", [(0, 0)] * 16).SerializeToString()
channels = [grpc.insecure_channel(sys.argv[1], OPTIONS) for _ in range(5)]
fetches = [channel.unary_unary("/shardwire.v1.Shardwire/Fetch", None, len) for channel in channels]
calls = [fetch.future(request) for _ in range(200) for fetch in fetches]
print(calls[0].result(), flush=True)
time.sleep(600)
"""


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(1, 1200)) | st.integers(0, 99)))
def test_holds_stay_within_the_limit_but_for_one_that_could_never_fit(steps):
    budget, holds = MemoryBudget(1000), []
    for step in steps:
        if isinstance(step, tuple):
            holds += filter(None, [budget.take(*step)])
        elif holds:
            budget.release(holds.pop(step % len(holds)))
        assert sum(hold.cost for hold in holds if hold.cost <= 500) <= 1000
        assert sum(hold.cost > 500 for hold in holds) <= 1
    for hold in holds:
        budget.release(hold)
    assert all(budget.take(peer, cost) for peer, cost in [("a", 500), ("b", 500), ("c", 501)])


def test_greedy_connections_stop_at_their_share_and_leave_half_to_the_others():
    budget = MemoryBudget(800)
    taken = [sum(bool(budget.take(peer, 10)) for _ in range(99)) for peer in "abcde"]
    assert taken == [10, 10, 10, 10, 1]
    assert budget.take("normal", 390)


def test_only_who_leaves_a_reply_unread_for_long_is_in_the_way():
    budget = MemoryBudget(1024 * MIB)
    budget.take("loading", MIB)
    budget.send(budget.take("asked first", 99 * MIB), "stalled", MIB, now=0)
    for _ in range(10):
        budget.send(budget.take("slow link", 8 * MIB), "slow link", 4 * MIB, now=0)
    assert not budget.holds_any("asked first")
    assert budget.in_the_way("normal", MIB, now=3) == set()
    assert budget.in_the_way("normal", MIB, now=5) == {"stalled"}
    assert budget.in_the_way("normal", MIB, now=14) == {"stalled", "slow link"}
    assert budget.in_the_way("slow link", 100 * MIB, now=14) == set()  # its own share stops it


async def test_connections_take_turns_however_many_calls_they_have_and_whenever_those_came():
    admission, order = Admission(MemoryBudget(100)), []

    async def call(peer):
        hold = await admission.take(peer, 60, seconds=60)
        order.append(peer)
        admission.release(hold)

    first = admission.budget.take("first", 60)
    calls = [asyncio.create_task(call(peer)) for peer in "aaabbbc"]
    await asyncio.sleep(0)
    admission.release(first)
    await asyncio.gather(*calls)
    assert "".join(order) == "abcabab"


async def test_a_large_reply_is_not_starved_by_smaller_ones():
    admission = Admission(MemoryBudget(100 * MIB))
    holds = [admission.budget.take(peer, 20 * MIB) for peer in "abcde"]
    large = asyncio.create_task(admission.take("large", 40 * MIB, seconds=60))
    await asyncio.sleep(0)
    admission.release(holds[0])
    assert not await admission.take("a", 20 * MIB, seconds=0)
    admission.release(await admission.take("tiny", 100, seconds=0))
    admission.release(holds[1])
    assert await large


@pytest.mark.parametrize("granted", [False, True])
async def test_a_cancelled_wait_keeps_no_memory(granted):
    admission = Admission(MemoryBudget(100))
    first = admission.budget.take("first", 60)
    waiting = asyncio.create_task(admission.take("a", 60, seconds=60))
    await asyncio.sleep(0)
    waiting.cancel()
    if not granted:
        await asyncio.wait([waiting])
    admission.release(first)
    await asyncio.wait([waiting])
    assert admission.budget.take("b", 60)


async def test_reads_behind_a_stuck_disk_count_until_they_end(monkeypatch):
    monkeypatch.setattr(reads_module, "LOADING_SECONDS", 0.01)
    reads, disk = Reads(64 * MIB), threading.Event()
    stuck, other = ("Fetch", bytes(2 * MIB)), ("Fetch", bytes(2 * MIB + 1))
    try:
        release = await reads.admit(stuck, "a", 0)
        assert await reads.answer(stuck, "a", lambda: (disk.wait(60), bytes)) is None
        release()
        assert not await reads.admit(other, "a", 0)
        assert await reads.admit(stuck, "a", 0), "asking again must stay possible"
    finally:
        disk.set()
    assert await reads.admit(other, "a", 60)
    reads.close()


async def test_twin_requests_each_get_their_slow_read_back(monkeypatch):
    monkeypatch.setattr(reads_module, "LOADING_SECONDS", 0.01)
    reads, disk, replies = Reads(64 * MIB), threading.Event(), iter([b"1", b"2"])

    def both():
        call = ("Fetch", b"same"), "a", lambda: (disk.wait(60), replies.__next__)
        return asyncio.gather(reads.answer(*call), reads.answer(*call))

    assert await both() == [None, None]
    disk.set()
    monkeypatch.setattr(reads_module, "LOADING_SECONDS", 60)
    assert {reply.message for reply in await both()} == {b"1", b"2"}
    reads.close()


@pytest.fixture
def small_server(tmp_path):
    path = write_shards(tmp_path / "t.bag", RECORDS)
    with running(SMALL_AND_IMPATIENT + SERVE, path) as started:
        yield started


def reads_everything(endpoint):
    with shardwire.connect(endpoint, timeout=30) as source:
        return source.get_batch(range(len(RECORDS))) == RECORDS


@pytest.mark.parametrize("number", [signal.SIGCONT, signal.SIGSTOP], ids=["greedy", "frozen"])
def test_a_client_progresses_beside_1000_futures(small_server, number):
    _, endpoint = small_server
    with running(GREEDY, endpoint) as (greedy, _):
        greedy.send_signal(number)
        assert reads_everything(endpoint)


def test_clients_that_do_not_read_are_dropped_when_they_are_in_the_way(small_server):
    server, endpoint = small_server
    with Wire(endpoint) as wire, contextlib.ExitStack() as stack:
        request = wire.fetch_request("t", [(0, 0)] * 60).SerializeToString()
        calls = []
        for _ in range(2):  # 15 MiB each, in two copies: nearly all that the server has
            channel = grpc.insecure_channel(endpoint, [*OPTIONS, ("grpc.http2.bdp_probe", 0)])
            calls.append(stack.enter_context(channel).unary_stream(FETCH)(request))
            calls[-1].initial_metadata()
        assert wire.get("t", range(16)) == RECORDS[:16]
        assert "does not read its replies" in server.stderr.readline()


def test_requests_that_exceed_the_memory_wait_and_are_not_refused(small_server):
    with Wire(small_server[1]) as wire:
        request = wire.fetch_request("t", [(0, 0)] * (1 << 18), 1).SerializeToString()
        calls = [wire.channel.unary_unary(FETCH).future(request) for _ in range(20)]
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}
