import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwire_server.storage.remote import pieces as module
from shardwire_server.storage.remote.pieces import (
    BLOCK_BYTES,
    LEAST_NODE_BYTES,
    MOST_REQUEST_BYTES,
    Credit,
    Hurry,
    Piece,
    by_block,
    hinted_pieces,
    holders,
    into_requests,
    joined,
    with_neighbours,
)

FILE_BYTES = 3 * BLOCK_BYTES + 1000
DATA = np.random.default_rng(0).integers(0, 256, (2, FILE_BYTES), np.uint8)

places = st.integers(0, FILE_BYTES) | st.builds(
    lambda block, off: block * BLOCK_BYTES + off, st.integers(1, 3), st.integers(-2, 2)
)
ranges = st.builds(
    lambda file, a, b: Piece(file, min(a, b), abs(a - b)), st.integers(0, 1), places, places
)
pieces = st.builds(
    Piece, st.integers(0, 1), st.integers(0, 12 * BLOCK_BYTES), st.integers(1, BLOCK_BYTES)
)


def parts_of(wanted):
    return module.cut(*np.array([each[:3] for each in wanted], np.int64).reshape(-1, 3).T)


def cut(wanted):
    return list(by_block(parts_of(wanted), np.full(2, FILE_BYTES)))


def span(request):
    return max(piece.start + piece.size for piece in request) - request[0].start


@given(st.lists(ranges, max_size=6))
def test_ranges_cut_at_blocks_join_to_the_same_bytes(wanted):
    expected = b"".join(
        DATA[file, start : start + size].tobytes() for file, start, size, *_ in wanted
    )
    out, parts = np.zeros(len(expected), np.uint8), cut(wanted)
    for block, *columns in parts:
        assert block.start % BLOCK_BYTES == 0
        assert block.size == min(BLOCK_BYTES, FILE_BYTES - block.start)
        for start, size, place in zip(*columns, strict=True):
            assert block.holds(start, size)
            out[place : place + size] = DATA[block.file, start : start + size]
    assert out.tobytes() == expected
    assert len({part.block for part in parts}) == len(parts)


@given(st.lists(places, min_size=2, max_size=30, unique=True).map(sorted))
def test_hinted_neighbours_are_covered_by_pieces_with_nodes_of_their_own(borders):
    parts = parts_of([(0, start, end - start) for start, end in itertools.pairwise(borders)])
    found = hinted_pieces(parts, np.full(2, FILE_BYTES))
    for piece, start, size in zip(found, parts.starts, parts.sizes, strict=True):
        assert piece.holds(start, size) and piece.size <= max(size, LEAST_NODE_BYTES)
        assert Piece(0, *piece.node).holds(piece.start, piece.size)
        assert piece.node[1] <= BLOCK_BYTES and piece.start + piece.size <= FILE_BYTES
    assert len({piece.node for piece in found}) == len(set(found))


def test_only_the_first_cold_reads_after_a_calm_are_hurried():
    hurry, batch = Hurry(), [4096] * 128
    assert not hurry.allows([4096], BLOCK_BYTES, now=0)
    assert not hurry.allows([BLOCK_BYTES // 2] * 200, 200 * BLOCK_BYTES, now=0)
    hurried = [hurry.allows(batch, 200 * BLOCK_BYTES, now) for now in (0, 1, 2, 6, 60)]
    assert hurried == [True, True, False, False, True]
    assert not hurry.allows(batch * 2, 400 * BLOCK_BYTES, now=61)
    assert hurry.allows(batch * 8, 2000 * BLOCK_BYTES, now=70)


def test_a_stream_that_keeps_waiting_for_a_few_pieces_is_not_hurried_again():
    hurry, batch = Hurry(), [4096] * 256
    assert hurry.allows(batch, 200 * BLOCK_BYTES, now=0)
    assert not any(hurry.may_allow(BLOCK_BYTES, now) for now in range(60))
    assert not hurry.allows(batch, 200 * BLOCK_BYTES, now=60)


def test_a_repeated_range_does_not_make_its_block_dense():
    assert not cut([(0, 0, BLOCK_BYTES // 2)] * 4)[0].dense
    assert cut([(0, 0, BLOCK_BYTES // 2), (0, BLOCK_BYTES // 2, BLOCK_BYTES // 4)])[0].dense


@given(st.lists(pieces, max_size=40, unique=True))
def test_requests_cover_every_piece_and_little_else(wanted):
    requests = list(into_requests(wanted))
    assert [piece for request in requests for piece in request] == sorted(wanted)
    for request in requests:
        assert len({piece.file for piece in request}) == 1
        assert span(request) <= min(MOST_REQUEST_BYTES, 1.25 * sum(p.size for p in request))


def test_neighbours_are_merged_up_to_the_largest_request():
    blocks = [Piece(0, at * BLOCK_BYTES, BLOCK_BYTES) for at in range(10)]
    assert list(map(span, into_requests(blocks))) == [MOST_REQUEST_BYTES] * 2 + [2 * BLOCK_BYTES]


def bytes_of(parts):
    covered = np.zeros(DATA.shape, np.bool_)
    for file, start, size, *_ in parts:
        covered[file, start : start + size] = True
    return covered


@given(st.lists(ranges.filter(lambda each: each.size), min_size=1, max_size=8))
def test_joined_parts_cover_the_same_bytes_within_blocks_and_keep_the_first_in_front(wanted):
    parts = list(zip(*parts_of(wanted), strict=True))
    found = [Piece(*part[:3]) for part in zip(*joined(parts_of(wanted)), strict=True)]
    assert np.array_equal(bytes_of(found), bytes_of(parts))
    assert all(each.start % BLOCK_BYTES + each.size <= BLOCK_BYTES for each in found)
    assert found[0].file == parts[0][0] and found[0].holds(*parts[0][1:3])


@given(st.lists(places, min_size=2, max_size=9, unique=True), st.lists(ranges, max_size=6))
def test_holders_are_the_pieces_with_a_whole_part(borders, wanted):
    spans = [(1, a, b - a) for a, b in itertools.pairwise(sorted(borders))][::2]
    coming = [Piece(*map(int, part[:3])) for part in zip(*parts_of(spans), strict=True)]
    parts = parts_of(wanted)
    found, held = holders(
        parts,
        np.array([0, FILE_BYTES]),
        lambda block: [c for c in coming if c.file == block.file and block.holds(*c[1:3])],
    )
    each = [
        [c for c in coming if c.file == file and c.holds(start, size)]
        for file, start, size, _ in zip(*parts, strict=True)
    ]
    assert held.tolist() == list(map(bool, each))
    assert found == sorted({*itertools.chain(*each)})


def test_a_request_takes_the_neighbours_on_both_sides_up_to_a_gap_or_its_size():
    waiting = {at: Piece(0, at * BLOCK_BYTES, BLOCK_BYTES) for at in (0, 1, 2, 3, 4, 5, 7)}

    def request_of(first):
        run = with_neighbours(waiting[first], lambda _, at: waiting.get(at // BLOCK_BYTES))
        return sorted(piece.start // BLOCK_BYTES for piece in run)

    assert list(map(request_of, [0, 4, 7])) == [[0, 1, 2, 3], [2, 3, 4, 5], [7]]


def test_data_that_does_not_fit_gets_no_credit():
    credit = Credit(data_bytes=1000, cache_bytes=1000)
    credit.earn(10**6, [])
    assert not credit.spend(Piece(0, 0, 1))


def test_a_block_is_paid_for_once_until_it_arrives():
    credit, first, second = Credit(200, 1000), Piece(0, 0, 100), Piece(0, 100, 100)
    assert all(credit.spend(block) for block in [first] * 5 + [second])


def test_a_block_that_was_evicted_must_be_earned_again():
    credit, block = Credit(100, 1000), Piece(0, 0, 100)
    assert credit.spend(block)
    credit.earn(396, [block])
    assert not credit.spend(block)
    credit.earn(4, [])
    assert credit.spend(block)
