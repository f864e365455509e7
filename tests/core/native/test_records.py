"""Making `bytes`, against slices."""

import itertools
import random

import numpy as np
import pytest

from shardwire_core.native import _loops

DATA = random.Random(0).randbytes(20_000)


def test_a_buffer_is_cut_as_slices_would_cut_it():
    rng = random.Random(0)
    for _ in range(300):
        most = rng.choice([5, 300, len(DATA)])
        cuts = sorted(rng.randint(0, most) for _ in range(rng.choice([1, 2, 50])))
        buffer = DATA[: rng.choice([cuts[-1], most])]
        expected = [DATA[start:end] for start, end in itertools.pairwise(cuts)]
        assert _loops.cut(buffer, cuts[0], np.diff(cuts)) == expected


@pytest.mark.parametrize(
    ("start", "sizes"), [(0, [11]), (0, [5, 6]), (11, [0]), (-1, [1]), (5, [-1]), (1, [2**63 - 1])]
)
def test_a_record_outside_the_buffer_is_refused(start, sizes):
    with pytest.raises(ValueError, match="hold no"):
        _loops.cut(bytes(10), start, np.array(sizes))


@pytest.mark.parametrize("size", [0, 1, 2, len(DATA)])
def test_blank_bytes_are_filled_through_a_view_that_keeps_them_alive(size):
    blank, other = _loops.Blank(size), memoryview(_loops.Blank(size))
    memoryview(blank)[:], other[:] = DATA[:size], bytes(size)
    assert (blank.bytes, other.tobytes()) == (DATA[:size], bytes(size))


def test_blank_bytes_need_a_size():
    with pytest.raises(ValueError):
        _loops.Blank(-1)
