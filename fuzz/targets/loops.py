"""The C extension's loops, given any places, offsets and sizes, against plain slices.

The input is a list of ranges: three 16-bit numbers each, of which the outermost stand for extremes.
"""

import functools
import random
import socket

import numpy as np
import xxhash

from shardwire_core.native import _loops
from shardwire_core.temporary import memory_file

# One ends with a page, so that a byte too many would lie outside its mapping.
_FILES = [random.Random(size).randbytes(size) for size in (1, 4096, 30_000)]
_UNMAPPED, _SKIPPED = len(_FILES), -1
_EXTREMES = {32767: 2**63 - 1, 32766: 2**62, 32765: 2**32, -32768: -(2**63)}
_LEAST_HASHED_BYTES = 241
_SOCKET_BYTES = 60_000  # a pair of sockets holds this much with nobody reading


def seeds() -> list[bytes]:
    cases = [
        [(0, 0, 1), (1, 4000, 96), (2, 7, 1025)],
        [(2, at, at % 70) for at in range(200)],
        [(1, 0, 4096), (_SKIPPED, 0, 5), (2, 30_000, 0)],
        [(_UNMAPPED, 0, 1)],
        [(2, 32767, 32767), (2, 1, 32766)],
    ]
    return [np.array(case, "<i2").tobytes() for case in cases]


def run(data: bytes) -> None:
    numbers = np.frombuffer(data, "<i2", len(data) // 6 * 3).tolist()
    ranges = np.array([_EXTREMES.get(each, each) for each in numbers], np.int64).reshape(-1, 3)
    _loops.run_portably(len(data) % 2 == 1)
    try:
        _gather(ranges)
        _send_and_receive(ranges, data[:300])
        _cut(data, ranges)
    finally:
        _loops.run_portably(False)


@functools.cache
def _mappings() -> _loops.Mappings:
    mappings = _loops.Mappings(_UNMAPPED + 1)
    for place, content in enumerate(_FILES):
        with memory_file() as file:
            file.write(content)
            assert mappings.map(place, file.fileno(), len(content), False)
    return mappings


def _expected(ranges: np.ndarray, may_skip: bool) -> list[bytes] | None:
    """Slices the ranges out, or returns None if any must be refused."""
    pieces = []
    for place, start, size in ranges.tolist():
        if may_skip and place == _SKIPPED and 0 <= size < 2**32:
            pieces.append(bytes(size))
        elif 0 <= place <= _UNMAPPED and start >= 0 and size == 0:
            pieces.append(b"")
        elif 0 <= place < _UNMAPPED and 0 <= start < start + size <= len(_FILES[place]):
            pieces.append(_FILES[place][start : start + size])
        else:
            return None
    return pieces


def _unless_refused(call, *arguments):
    try:
        return call(*arguments)
    except ValueError:
        return None


def _gather(ranges: np.ndarray) -> None:
    pieces = _expected(ranges, may_skip=True)
    out = np.zeros(sum(size for size in ranges[:, 2].tolist() if 0 < size < 2**32), np.uint8)
    assert bool(_unless_refused(_mappings().gather, *ranges.T, out)) == (pieces is not None)
    assert pieces is None or out.tobytes() == b"".join(pieces)
    sound = _expected(ranges, may_skip=False) is not None
    for call in (_mappings().touch, _mappings().announce):
        assert bool(_unless_refused(call, *ranges.T)) == sound


def _send_and_receive(ranges: np.ndarray, head: bytes) -> None:
    pieces, seed = _expected(ranges, may_skip=False), xxhash.xxh3_64_intdigest(head)
    message = b"".join([head, *(pieces or ()), b"tail"])
    if len(message) > _SOCKET_BYTES:
        return
    sender, receiver = socket.socketpair()
    with sender, receiver:
        sent = _unless_refused(_mappings().send, *ranges.T, sender.fileno(), head, b"tail", seed)
        if pieces is None or len(message) < _LEAST_HASHED_BYTES:
            assert sent is None
            return
        assert sent == xxhash.xxh3_64_intdigest(message, seed)
        assert receiver.recv(len(head), socket.MSG_WAITALL) == head
        sizes = np.append(ranges[:, 2], 4)
        assert _loops.receive(receiver.fileno(), sizes, head, 0, seed, 5.0) == (
            [*pieces, b"tail"],
            sent,
        )


def _cut(data: bytes, ranges: np.ndarray) -> None:
    if not len(ranges):
        return
    start, sizes = int(ranges[0, 1]), ranges[:, 2].tolist()
    records = _unless_refused(_loops.cut, data, start, ranges[:, 2])
    if min(start, *sizes) < 0 or start + sum(sizes) > len(data):
        assert records is None
    else:
        assert list(map(len, records)) == sizes
        assert b"".join(records) == data[start : start + sum(sizes)]
