"""The rounds of the shuffle, against Python's own integers."""

import random

import numpy as np
import pytest

from shardwire_core.native import _loops


def mixed(word, steps, bits):
    for shift, factor in steps:
        word = (word ^ word >> shift) * factor % 2**bits
    return word


def reference(cell, epoch, length, key, column_bits, double_rounds):
    splitmix = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
    murmur = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
    step, first = divmod(mixed((key + epoch * 0x9E3779B97F4A7C15) % 2**64, splitmix, 64), 2**32)
    keys = [(first + at * step) % 2**32 for at in range(2 * double_rounds)]
    columns = 2**column_bits
    while True:
        row, column = divmod(cell, columns)
        for one, other in zip(keys[::2], keys[1::2], strict=True):
            row = (row + mixed(column ^ one, murmur, 32) // 2) % -(-length // columns)
            column = (column + mixed(row ^ other, murmur, 32)) % columns
        if (cell := row * columns + column) < length:
            return cell


@pytest.mark.parametrize("portable", [False, True])
def test_any_position_of_any_length_goes_where_it_should(portable, request):
    request.addfinalizer(lambda: _loops.run_portably(False))
    _loops.run_portably(portable)
    rng = random.Random(0)
    for length in [1, 2, 3, 2**32, 2**63 - 1, *(rng.randint(1, 2**bits) for bits in range(1, 63))]:
        column_bits = (max(length - 1, 1).bit_length() + 1) // 2
        grid = length, rng.getrandbits(64), column_bits, rng.choice([3, 8])
        positions = [length - 1, *(rng.randrange(length) for _ in range(rng.choice([0, 31, 70])))]
        epochs = [rng.getrandbits(64) for _ in range(rng.choice([1, len(positions)]))]
        out = np.empty(len(positions), np.int64)
        assert _loops.permute(np.array(positions), np.array(epochs, np.uint64), out, *grid)
        pairs = zip(positions, epochs * len(positions), strict=False)
        assert out.tolist() == [reference(*pair, *grid) for pair in pairs]


def test_many_positions_are_a_permutation():
    positions = np.arange(100_001)
    assert _loops.permute(positions, positions[:1], out := positions * 0, 100_001, 7, 9, 3)
    assert (np.sort(out) == positions).all() and (out != positions).any()


@pytest.mark.parametrize(("position", "length"), [(-1, 9), (9, 9), (0, 0)])
def test_a_position_out_of_range_is_reported(position, length):
    one = np.array([position])
    assert not _loops.permute(one, one, one * 0, length, 0, 2, 3)


@pytest.mark.parametrize(
    ("epochs", "out", "length", "column_bits"),
    [(0, 3, 9, 2), (2, 3, 9, 2), (1, 2, 9, 2), (1, 3, -1, 2), (1, 3, 9, 33), (1, 3, 2**40, 2)],
)
def test_wrong_sizes_are_refused(epochs, out, length, column_bits):
    with pytest.raises(ValueError):
        _loops.permute(np.arange(3), np.arange(epochs), np.arange(out), length, 0, column_bits, 3)
