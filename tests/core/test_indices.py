import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire_core.indices import checked_indices

numbers = st.integers(-25, 25)
ranges = st.builds(range, numbers, numbers, numbers.filter(bool) | st.just(10**30))


def assert_reads_like_a_list(indices, plain, length):
    try:
        expected = [range(length)[index] for index in plain]
    except IndexError:
        with pytest.raises(IndexError, match="out of range for 'train'"):
            checked_indices(indices, length, "train")
    else:
        found = checked_indices(indices, length, "train")
        assert (found.dtype, found.tolist()) == (np.int64, expected)


@given(
    st.lists(numbers, max_size=5),
    st.integers(0, 30),
    st.sampled_from(
        [
            list,
            tuple,
            iter,
            lambda items: [np.int16(item) for item in items],
            lambda items: np.array(items, np.int8),
            lambda items: np.array(items, ">i8"),
            lambda items: np.repeat(np.array(items, np.int64), 2)[::2],
        ]
    ),
)
def test_indices_mean_what_they_mean_to_a_list(indices, length, form):
    assert_reads_like_a_list(form(indices), indices, length)


@given(ranges, st.integers(0, 30))
def test_a_range_means_its_items(indices, length):
    assert_reads_like_a_list(indices, indices, length)


@pytest.mark.parametrize(
    "indices",
    [[1 << 64], np.array([(1 << 64) - 1], np.uint64), range(10**12), range(-(10**30), 0)],
)
def test_huge_indices_neither_wrap_around_nor_fill_memory(indices):
    with pytest.raises(IndexError):
        checked_indices(indices, 10, "train")


@pytest.mark.parametrize(
    "indices", [[1.0], [True], np.array([True]), np.zeros((1, 1), int), "1", b"1", 1, [None]]
)
def test_what_is_no_sequence_of_integers_is_a_type_error(indices):
    with pytest.raises(TypeError, match="integer"):
        checked_indices(indices, 10, "train")


def test_the_callers_array_is_not_shared():
    mine = np.arange(3)
    assert not np.shares_memory(checked_indices(mine, 10, "train"), mine)
