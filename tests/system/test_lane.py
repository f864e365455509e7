"""What is special to the direct lane. The fault, fork and access tests also run over it."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import shardwire
from shardwire.transport.lane import connection as lane_socket
from shardwire_protos.v1 import shardwire_pb2 as pb
from support.cluster import Node
from support.cluster import running as running_nodes
from support.lanes import (
    DECLINED,
    HELLO,
    REPLY,
    REQUEST,
    WAIT,
    dial,
    frame,
    offer,
    receive,
    settled_on_transport,
)
from support.links import DOWN, Proxy, direct_through, isolated, why_not_isolated
from support.processes import SERVE, SLOW_DISK, running
from support.programs import python_path
from support.scraping import metric
from support.shards import make_records, write_shards
from support.waiting import eventually, settled
from support.wire import Wire, checksum_of

LARGE = make_records(120, smallest=20_000, largest=200_000)
# Has a server copy its replies, instead of sending them from the file's pages.
COLD = "from shardwire_server.storage.local import readahead\nreadahead.Readahead.cold = True\n"


@contextlib.contextmanager
def serving(paths, *flags):
    with running_nodes(Node(f"a={paths}", *flags)) as [node]:
        yield node


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with serving(write_shards(tmp_path_factory.mktemp("large") / "a.bag", LARGE)) as node:
        yield node


def admitted(endpoint):
    found = offer(endpoint)
    connection = dial(found.port, frame(HELLO, found.ticket))
    assert receive(connection) == (HELLO, b"")
    return connection


def request_for(endpoint, dataset, places):
    with Wire(endpoint) as wire:
        return wire.fetch_request(dataset, places).SerializeToString()


def first_kind(connection):
    """That of the answer, whose body is left unread."""
    return next(kind for kind in iter(lambda: connection.recv(16)[3], None) if kind != WAIT)


def warmed(source):
    """Records are sent from the file's own pages only once reads have stopped reaching the disk."""
    for _ in range(40):
        source.get_batch([0])
    return settled_on_transport(source)


def test_a_client_written_from_the_docs_gets_the_same_reply_as_over_grpc(server, records):
    request = request_for(server.endpoint, "train", [(0, 5), (3, 0)])
    with admitted(server.endpoint) as connection, Wire(server.endpoint) as wire:
        connection.sendall(frame(REQUEST, request))
        kind, body = receive(connection)
        reply = pb.FetchResponse.FromString(body)
        assert (kind, reply.checksum) == (REPLY, checksum_of(body, request))
        other = wire.call("Fetch", request)
        assert (reply.count, reply.sizes, reply.data) == (2, other.sizes, other.data)
        assert reply.server_microseconds > 0 and other.server_microseconds > 0


def test_records_that_are_sent_in_place_have_the_same_checksum(large):
    warmed(shardwire.connect(large.endpoint))
    with admitted(large.endpoint) as connection:
        for indices in ([5, 9], [9, 6, 5], range(120)):
            request = request_for(large.endpoint, "a", [(0, at) for at in indices])
            connection.sendall(frame(REQUEST, request))
            kind, body = receive(connection)
            data = b"".join(LARGE[at] for at in indices)
            reply = pb.FetchResponse.FromString(body)
            assert (kind, reply.data) == (REPLY, data)
            assert reply.checksum == checksum_of(body, request)


def test_records_of_any_size_arrive_whole_in_any_mix(tmp_path):
    rng = random.Random(0)
    sizes = [rng.choice([0, 1, 2, 300, 5000, 70_000, 700_000]) for _ in range(150)]
    records = [rng.randbytes(size) for size in sizes] + [b""] * 3000 + [rng.randbytes(70 << 20)]
    paths = write_shards(tmp_path / "a@3.bag", records)
    # One shard holds only empty records, and so looks like a file that was never written.
    with shardwire.serve({"a": {"paths": paths, "allow_partial": True}}, metrics_port=0) as server:
        source = warmed(shardwire.connect(server.endpoint))
        batches = [rng.choices(range(150), k=rng.choice([1, 2, 9, 40])) for _ in range(100)]
        largest = [at for at, size in enumerate(sizes) if size == 700_000][:20]
        before = source.stats()
        for batch in [*batches, [-1], [*largest, *range(150, 3150)]]:
            assert source.get_batch(batch) == [records[at] for at in batch]
        after = source.stats()
        assert (
            after["direct_fetches"] - before["direct_fetches"]
            == after["fetches"] - before["fetches"]
        )
        assert metric(server.metrics_endpoint, "direct_bytes_total") > 70 << 20


def test_token_windows_and_objects_take_the_lane(tmp_path):
    tokens = np.arange(100_000, dtype=np.uint32)
    np.save(tmp_path / "t.npy", tokens)
    (tmp_path / "files").mkdir()
    for at, record in enumerate(LARGE[:9]):
        (tmp_path / "files" / str(at)).write_bytes(record)
    datasets = {
        "tokens": {"paths": tmp_path / "t.npy", "eos_token_id": 99_999},
        "files": {"paths": tmp_path / "files", "format": "objects"},
    }
    with shardwire.serve(datasets) as server:
        windows = warmed(shardwire.connect(server.endpoint, "tokens").windows(2000))
        assert [each["input_ids"][-1] for each in windows.get_batch([7, 0])] == [15_999, 1999]
        files = warmed(shardwire.connect(server.endpoint, "files"))
        assert [(each.key, each.data) for each in files.get_batch([8, 2])] == [
            ("8", LARGE[8]),
            ("2", LARGE[2]),
        ]


def test_without_a_valid_ticket_it_gives_nothing(server, large):
    found, request = offer(server.endpoint), request_for(server.endpoint, "train", [(0, 0)])
    foreign = offer(large.endpoint).ticket
    expiry, signature = int.from_bytes(found.ticket[:8], "little"), found.ticket[8:]
    later = (expiry + 1).to_bytes(8, "little") + signature
    for opening in (
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        frame(HELLO),
        *(frame(HELLO, ticket) for ticket in (bytes(40), foreign, later, found.ticket[:-1])),
    ):
        with dial(found.port, opening, frame(REQUEST, request)) as connection:
            assert receive(connection) is None


def test_silent_strangers_do_not_keep_a_client_out(server):
    port = offer(server.endpoint).port
    with contextlib.ExitStack() as stack:
        first, *_ = (stack.enter_context(dial(port)) for _ in range(200))
        admitted(server.endpoint).close()
        assert receive(first) is None


def test_a_bad_request_is_declined_and_a_bad_frame_ends_the_connection(server):
    good = request_for(server.endpoint, "train", [(0, 0)])
    with admitted(server.endpoint) as connection:
        for request in (b"\xff", b"", request_for(server.endpoint, "train", [(0, 10**9)])):
            connection.sendall(frame(REQUEST, request))
            kind, seal = receive(connection)
            assert (kind, int.from_bytes(seal[1:], "little")) == (
                DECLINED,
                checksum_of(seal, request),
            )
        connection.sendall(frame(REQUEST, good))
        assert receive(connection)[0] == REPLY
    for bad in (frame(REQUEST, size=(1 << 20) + 1), frame(REPLY), bytes(16)):
        with admitted(server.endpoint) as connection:
            connection.sendall(bad)
            assert receive(connection) is None


def test_clients_that_do_not_read_hold_no_more_than_the_memory_and_are_dropped(tmp_path):
    records = make_records(16_000, smallest=1000, largest=1000)
    impatient = "from shardwire_server.serving import memory\nmemory._SENDING_SECONDS = -9\n"
    code = impatient + COLD + "SETTINGS = {'memory': 64 << 20}" + SERVE
    paths = write_shards(tmp_path / "t.bag", records)
    with running(code, paths) as (_, endpoint), contextlib.ExitStack() as stack:
        request = request_for(endpoint, "t", [(0, at) for at in range(16_000)])
        kinds = []
        for _ in range(6):
            connection = stack.enter_context(admitted(endpoint))
            connection.sendall(frame(REQUEST, request))
            kinds.append(first_kind(connection))
        assert kinds == [REPLY] * 4 + [DECLINED] * 2
        assert shardwire.connect(endpoint, timeout=20).get_batch(range(16_000)) == records


@pytest.mark.parametrize("in_place", [True, False])
def test_clients_that_vanish_in_the_middle_of_a_reply_leave_nothing_behind(tmp_path, in_place):
    code = COLD * (not in_place) + "SETTINGS = {'memory': 64 << 20}" + SERVE
    with running(code, write_shards(tmp_path / "t.bag", LARGE)) as (server, endpoint):
        source = warmed(shardwire.connect(endpoint))
        request = frame(REQUEST, request_for(endpoint, "t", [(0, at) for at in range(120)]))
        found, descriptors = offer(endpoint), psutil.Process(server.pid).num_fds
        before = settled(descriptors)
        for _ in range(20):  # whose copied replies would fill the memory four times
            with dial(found.port, frame(HELLO, found.ticket)) as connection:
                assert receive(connection) == (HELLO, b"")
                connection.sendall(request)
                assert first_kind(connection) == REPLY
                assert connection.recv(1000)
            eventually(lambda: descriptors() <= before)
        assert source.get_batch(range(120)) == LARGE


def test_a_backlog_of_grpc_calls_keeps_nobody_off_the_lane(tmp_path):
    for name in ("slow", "quick"):
        write_shards(tmp_path / f"{name}.bag", [b"record"])
    arguments = "slow=slow.bag", "quick=quick.bag"
    with running(SLOW_DISK + SERVE, *arguments, cwd=tmp_path) as (server, endpoint):
        request = frame(REQUEST, request_for(endpoint, "quick", [(0, 0)]))
        with admitted(endpoint) as direct, Wire(endpoint) as wire, ThreadPoolExecutor(12) as pool:
            calls = [pool.submit(wire.get, "slow", [0]) for _ in range(12)]
            try:
                assert server.stdout.read(12 * len("reading\n")).count("reading") == 12
                direct.sendall(request)
                assert receive(direct)[0] == REPLY
            finally:
                (tmp_path / "go").touch()
            assert [call.result() for call in calls] == [[b"record"]] * 12


def test_replies_that_nobody_reads_do_not_block_the_queue(large):
    with contextlib.ExitStack() as stack:
        request = request_for(large.endpoint, "a", [(0, at) for at in range(120)])
        connections = [stack.enter_context(admitted(large.endpoint)) for _ in range(20)]
        for connection in connections:
            connection.settimeout(20)  # less than the server waits for any of them to read
            connection.sendall(frame(REQUEST, request))
        assert [first_kind(connection) for connection in connections] == [REPLY] * 20


@pytest.mark.parametrize("record_bytes", [1024, 65_536], ids=["whole", "apart"])
def test_the_last_bytes_of_any_reply_wake_its_reader(tmp_path, monkeypatch, record_bytes):
    monkeypatch.setattr(lane_socket, "silence_allowed", lambda _: 3600)  # or it hides a missed one
    count = (5 << 20) // record_bytes
    records = make_records(count, smallest=record_bytes, largest=record_bytes)
    with serving(write_shards(tmp_path / "a.bag", records)) as server:
        source = warmed(shardwire.connect(server.endpoint))
        before = source.stats()["direct_fetches"]
        ends = [count * mib // 5 + more for mib in range(1, 5) for more in (-1, 0, 1)]
        for end in ends:
            assert (source.get_batch(range(end)), source[end]) == (records[:end], records[end])
        assert source.stats()["direct_fetches"] == before + 2 * len(ends)


def test_a_slow_read_says_so_and_finishes_although_the_server_is_stopping(tmp_path):
    write_shards(tmp_path / "slow.bag", [b"late"])
    with running(SLOW_DISK + SERVE, "slow.bag", cwd=tmp_path) as (server, endpoint):
        request = request_for(endpoint, "slow", [(0, 0)])
        with admitted(endpoint) as busy, admitted(endpoint) as idle:
            busy.sendall(frame(REQUEST, request))
            assert receive(busy) == (WAIT, b"")
            server.send_signal(signal.SIGINT)
            assert receive(idle) is None
            (tmp_path / "go").touch()
            kind, body = next(each for each in iter(lambda: receive(busy), None) if each[0] != WAIT)
        assert (kind, pb.FetchResponse.FromString(body).data) == (REPLY, b"late")
        assert server.wait(30) == 0


def test_an_error_from_a_signal_handler_is_not_taken_for_the_servers(train_paths):
    def time_out(*_):
        raise TimeoutError("the user's own")

    with running_nodes(Node(train_paths)) as [node]:
        source = settled_on_transport(shardwire.connect(node.endpoint))
        earlier = signal.signal(signal.SIGUSR1, time_out)
        node.freeze()
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        try:
            with pytest.raises(TimeoutError, match="user's own"):
                source[0]
        finally:
            signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("seed", range(3))
def test_a_file_that_is_cut_while_its_pages_are_sent_is_named_and_kills_nothing(tmp_path, seed):
    paths = write_shards(tmp_path / "a@2.bag", LARGE)
    with serving(paths) as server:
        source, victim = (
            warmed(shardwire.connect(server.endpoint)),
            tmp_path / "a-00000-of-00002.bag",
        )
        threading.Timer(0.05, os.truncate, (victim, random.Random(seed).randrange(5 << 20))).start()
        with pytest.raises(shardwire.DatasetChangedError, match="was cut"):
            while True:
                assert source.get_batch(range(60)) == LARGE[:60]
        assert settled_on_transport(source[60:]).get_batch(range(60)) == LARGE[60:]


def test_records_that_change_in_the_middle_of_a_reply_get_no_checksum(tmp_path):
    paths = write_shards(tmp_path / "a.bag", LARGE)
    with serving(paths) as server:
        warmed(shardwire.connect(server.endpoint))
        with admitted(server.endpoint) as connection:
            connection.sendall(
                frame(REQUEST, request_for(server.endpoint, "a", [(0, at) for at in range(120)]))
            )
            size = int.from_bytes(connection.recv(16)[4:8], "little")  # more than a socket holds
            with open(paths, "r+b") as file:
                file.write(b"other")
            assert sum(map(len, iter(lambda: connection.recv(1 << 20), b""))) == size - 9


def test_a_flipped_bit_in_a_record_of_its_own_is_noticed(large):
    with (
        Proxy(large.endpoint) as link,
        shardwire.connect(link.endpoint, direct=direct_through(link)) as source,
    ):
        for flips, offset in enumerate((20, 30, 100_000), 1):
            warmed(source)
            link.flip(DOWN, offset)
            assert source.get_batch(range(20)) == LARGE[:20]
            assert source.stats()["checksum_failures"] == flips


def test_more_threads_than_connections_all_get_their_records(remote, records):
    with ThreadPoolExecutor(48) as threads:
        batches = list(threads.map(remote.get_batch, [range(at, 5000, 500) for at in range(500)]))
    assert batches == [records[at::500] for at in range(500)]
    assert remote.stats()["direct_fetches"] and not remote.stats()["retries"]


def test_a_proxy_is_not_gone_around(server, records):
    with Proxy(server.endpoint) as link, shardwire.connect(link.endpoint) as source:
        assert [source[at] for at in range(200)] == records[:200]
        assert source.stats()["direct_fetches"] == 0


def test_either_side_can_turn_it_off(server, train_paths, records):
    with running_nodes(Node(train_paths, "--no-direct")) as [node]:
        assert offer(node.endpoint) == pb.Lane()
        for source in (
            shardwire.connect(node.endpoint),
            shardwire.connect(server.endpoint, direct=False),
        ):
            assert [source[at] for at in range(200)] == records[:200]
            assert source.stats()["direct_fetches"] == 0
    with pytest.raises(shardwire.ConfigError, match="direct is True, False"):
        shardwire.connect(server.endpoint, direct="no")


def test_every_worker_honours_every_ticket(train_paths):
    with serving(train_paths, "--workers=2") as server:
        for _ in range(20):
            admitted(server.endpoint).close()
        with pytest.raises(shardwire.ConfigError, match="already in use"):
            shardwire.serve({"train": train_paths}, direct_port=offer(server.endpoint).port)


_FIREWALL = """
import sys, shardwire
from support.lanes import settled_on_transport
from support.links import cut_off
from support.shards import make_records

records = make_records(5000)
with shardwire.serve({"train": sys.argv[1]}, direct_port=7471) as server:
    source = shardwire.connect(server.endpoint)
    with cut_off(7471):
        assert [source[at] for at in range(300)] == records[:300]
        print(source.stats()["direct_fetches"], source.stats()["retries"])
    source = settled_on_transport(shardwire.connect(server.endpoint))
    with cut_off(7471):
        assert list(source) == records
        print(source.stats()["retries"])
    source.close()
    source = settled_on_transport(shardwire.connect(server.endpoint, timeout=2.5))
    with cut_off(7471):
        assert source[7] == records[7]  # a short timeout leaves time to ask gRPC
"""


def test_a_firewall_before_the_lane_costs_nothing_and_a_new_one_a_retry_of_each_fetch(train_paths):
    if reason := why_not_isolated():
        pytest.skip(reason)
    output = subprocess.check_output(
        [*isolated(), sys.executable, "-c", _FIREWALL, train_paths],
        env={**os.environ, "PYTHONPATH": python_path()},
        timeout=90,
    )
    direct, retries, later_retries = map(int, output.split())
    assert direct == retries == 0 and 1 <= later_retries <= 3  # a stream has three under way
