import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire.order.feistel import CHUNK, Permutation
from shardwire.order.order import MAX_LENGTH
from shardwire_core.errors import ConfigError


@pytest.fixture(scope="module")
def index_at():
    """The definition of the order that the manual gives."""
    manual = (Path(__file__).parents[3] / "docs" / "specification.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(import hashlib.*?)```", manual, re.DOTALL)[1], names)
    return names["index_at"]


def assert_uniform(outcomes, kinds):
    """A chi-squared test with a bound that chance alone very rarely exceeds."""
    counts = np.unique(outcomes, return_counts=True)[1]
    assert len(counts) == kinds
    expected, freedom = counts.mean(), kinds - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 4.5 * math.sqrt(2 * freedom) + 10


# Checkpoints depend on these numbers. If this test fails, the code is wrong.
@pytest.mark.parametrize(
    ("length", "seed", "epoch", "stream", "begins"),
    [
        (1, 0, 0, "", [0]),
        (5, 0, 0, "", [0, 2, 3, 4, 1]),
        (10, 0, 0, "", [5, 9, 7, 2, 8, 3, 0, 1, 4, 6]),
        (10, 0, 1, "", [7, 4, 5, 9, 1, 2, 6, 3, 0, 8]),
        (10, 0, 0, "mix/1", [5, 9, 2, 4, 7, 6, 1, 0, 3, 8]),
        (200, -1, 0, "", [165, 14, 20, 29, 111, 41, 129, 174]),
        (60_000, 42, 3, "", [20317, 46055, 9230, 19915, 15443, 2032]),
        (10**6, 2**80, 0, "", [177967, 525246, 189166, 624742, 474926]),
        (10**12, 7, 10**6, "", [612249500863, 364766916634, 974040774470]),
        (2**63 - 1, 0, 0, "", [758458097965111615, 5040608945139791078]),
    ],
)
def test_orders_never_change(length, seed, epoch, stream, begins):
    assert Permutation(length, seed, stream).take(np.arange(len(begins)), epoch).tolist() == begins


@pytest.mark.parametrize("bits", range(64))
def test_order_is_the_one_in_the_manual_at_every_size(index_at, bits):
    for length in (min(2**bits, MAX_LENGTH), 2**bits // 2 + 1):
        positions = [0, length // 3, length // 2, length - 1]
        taken = Permutation(length, -bits, "mix/é").take(np.array(positions), 7**bits)
        assert taken.tolist() == [index_at(p, length, -bits, 7**bits, "mix/é") for p in positions]


@given(st.integers(0, 3000), st.integers(), st.integers(0, 2**70))
def test_every_index_comes_once(length, seed, epoch):
    order = Permutation(length, seed).take(np.arange(length), epoch)
    assert order.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(length))


@pytest.mark.parametrize("length", [3, 1000, 5 * CHUNK + 1])
def test_each_position_may_have_its_own_epoch(length):
    order = Permutation(length, 5)
    epochs, positions = np.divmod(np.arange(3 * length), length)
    one_by_one = np.stack([order.take(np.arange(length), epoch) for epoch in range(3)])
    assert np.array_equal(np.sort(one_by_one), positions.reshape(3, -1))
    assert np.array_equal(order.take(positions, epochs), one_by_one.ravel())
    assert np.array_equal(order.take(positions.reshape(3, -1), np.arange(3)[:, None]), one_by_one)
    assert np.array_equal(order.take(np.arange(length), np.int64(2)), one_by_one[2])
    assert np.array_equal(epochs * length + positions, np.arange(3 * length))  # both untouched


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6])
def test_all_orders_of_a_tiny_dataset_are_equally_likely_over_epochs(length):
    epochs = np.arange(50_000)[:, None]
    orders = Permutation(length).take(np.tile(np.arange(length), epochs.shape), epochs)
    assert_uniform(orders @ length ** np.arange(length), math.factorial(length))


@pytest.mark.parametrize("length", [2, 3, 4])
def test_all_orders_of_a_tiny_dataset_are_equally_likely_over_seeds(length):
    orders = np.stack([Permutation(length, seed).take(np.arange(length)) for seed in range(400)])
    assert_uniform(orders @ length ** np.arange(length), math.factorial(length))


@pytest.mark.parametrize(
    ("length", "stride"),
    [(10**6, 1), (10**12, 1), (10**12, 2**20), (3 * 2**61, 1), (MAX_LENGTH, 2**32)],
)
def test_neighbours_land_independently_in_a_large_dataset(length, stride):
    indices = Permutation(length).take(np.arange(100_000) * stride)
    for digit in (indices // -(-length // 16), indices % 16):
        assert_uniform(digit[::2] * 16 + digit[1::2], 256)


def test_seeds_epochs_streams_and_lengths_give_unrelated_orders():
    positions = np.arange(1000)
    orders = [
        Permutation(10**12, seed, stream).take(positions, epoch)
        for seed in (0, 1, -1, 2**64)
        for epoch in (0, 1)
        for stream in ("", "0")
    ]
    orders.append(Permutation(10**12 + 1).take(positions))
    assert len(np.unique(orders)) == np.size(orders)


@pytest.mark.parametrize("position", [-1, 10])
def test_a_position_out_of_range_is_refused(position):
    with pytest.raises(IndexError, match="10 records"):
        Permutation(10).take(np.array([3, position]))


@pytest.mark.parametrize("length", [-1, 2**63])
def test_a_length_out_of_range_is_refused(length):
    with pytest.raises(ConfigError, match="length must be from 0"):
        Permutation(length)
