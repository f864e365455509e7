"""Sending and receiving, each against a plain socket and the xxhash package."""

import itertools
import os
import random
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from shardwire_core.native import _loops

DATA = random.Random(0).randbytes(2 << 20)
# Around a stripe, a block of stripes, and the buffers.
SIZES = [241, 256, 257, 1023, 1024, 1025, 1088, 2049, 70_000, 256 << 10, (1 << 20) + 1]


@pytest.fixture(params=["vectors", "portable"])
def each_way(request):
    _loops.run_portably(request.param == "portable")
    yield
    _loops.run_portably(False)


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield near, far


@pytest.fixture
def mappings(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with open(tmp_path / "data", "rb") as file:
        (mappings := _loops.Mappings(1)).map(0, file.fileno(), len(DATA), False)
    return mappings


def parts_of(total, rng):
    """Sizes that add up to `total`. Many are 0 where there are more of them than bytes."""
    cuts = sorted(rng.randint(0, total) for _ in range(rng.choice([1, 2, 9, 3000])))
    return np.diff([0, *cuts, total])


def cases():
    rng = random.Random(1)
    for size in [*SIZES, *SIZES, *(rng.randrange(241, 5000) for _ in range(30))]:
        yield size, rng.choice([0, 2**64 - 1, rng.getrandbits(64)]), rng


def send_all_of(mappings, to):
    return mappings.send(*np.array([[0], [0], [len(DATA)]]), to.fileno(), b"", b"", 0)


def test_what_is_sent_is_the_ranges_and_has_their_hash(each_way, mappings, ends):
    with ThreadPoolExecutor(1) as thread:
        for size, seed, rng in cases():
            parts = parts_of(size, rng)
            head, sizes, tail = DATA[: parts[0]], parts[1:-1], DATA[7 : 7 + parts[-1]]
            starts = np.array([rng.randint(0, len(DATA) - each) for each in sizes], np.int64)
            arrived = thread.submit(ends[1].recv, size, socket.MSG_WAITALL)
            digest = mappings.send(starts * 0, starts, sizes, ends[0].fileno(), head, tail, seed)
            ranges = map(slice, starts, starts + sizes)
            expected = b"".join([head, *(DATA[each] for each in ranges), tail])
            assert (arrived.result(), digest) == (expected, xxh3_64_intdigest(expected, seed))


def test_what_is_received_is_cut_and_hashed_however_it_arrives(each_way, ends):
    def send(data, sizes):
        for start, end in itertools.pairwise([0, *np.cumsum(sizes)]):
            ends[1].sendall(data[start:end])

    with ThreadPoolExecutor(1) as thread:
        for size, seed, rng in cases():
            head, unhashed = DATA[: rng.choice([0, 1, 200])], rng.choice([0, 9, 100])
            rest = DATA[len(head) : size + unhashed]
            sizes = parts_of(len(rest), rng)
            thread.submit(send, rest + b"next", [*parts_of(len(rest), rng), 4])
            pieces, digest = _loops.receive(ends[0].fileno(), sizes, head, unhashed, seed, 60)
            assert (list(map(len, pieces)), b"".join(pieces)) == (sizes.tolist(), rest)
            assert digest == xxh3_64_intdigest(DATA[:size], seed)
            assert ends[0].recv(4, socket.MSG_WAITALL) == b"next"


def test_a_file_that_is_cut_gets_no_hash(mappings, ends, tmp_path):
    os.truncate(tmp_path / "data", 1000)
    assert send_all_of(mappings, ends[0]) is None


def test_a_closed_connection_is_an_error_on_both_sides(mappings, ends):
    ends[1].sendall(bytes(10))
    ends[1].close()
    with pytest.raises(ConnectionError):
        _loops.receive(ends[0].fileno(), np.array([1000]), b"", 0, 0, 60)
    with pytest.raises(ConnectionError):
        while send_all_of(mappings, ends[0]):
            pass


def test_silence_and_a_trickle_both_end(mappings, ends):
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        ends[0].setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, 20_000))
    with pytest.raises(BlockingIOError):
        _loops.receive(ends[0].fileno(), np.array([1000]), b"", 0, 0, 600)
    with pytest.raises(BlockingIOError):
        while send_all_of(mappings, ends[0]):
            pass
    with pytest.raises(BlockingIOError):  # although the bytes are there
        _loops.receive(ends[1].fileno(), np.array([1000]), b"", 0, 0, -1)


@pytest.mark.parametrize("raises", [False, True])
def test_a_signal_runs_its_handler_which_may_end_the_wait(ends, raises):
    signals, done = [], threading.Event()

    def handle(*_):
        signals.append(None)
        if raises and len(signals) == 3:
            raise KeyError

    def interrupt():
        while len(signals) < 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.01)
        ends[1].sendall(DATA[500:1000])
        done.set()

    earlier = signal.signal(signal.SIGUSR1, handle)
    ends[1].sendall(DATA[:500])
    try:
        threading.Thread(target=interrupt).start()
        result = _loops.receive(ends[0].fileno(), np.array([1000]), b"", 0, 0, 60)
    except KeyError:
        result = None
    finally:
        done.wait(60)
        signal.signal(signal.SIGUSR1, earlier)
    assert result == (None if raises else ([DATA[:1000]], xxh3_64_intdigest(DATA[:1000])))


@pytest.mark.parametrize(
    ("sizes", "unhashed"), [([240], 0), ([249], 9), ([], 0), ([999, -1], 0), ([1], 2), ([999], -1)]
)
def test_wrong_sizes_are_refused_before_anything_is_read(sizes, unhashed):
    with pytest.raises(ValueError):
        _loops.receive(-1, np.array(sizes, np.int64), b"", unhashed, 0, 60)
