import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from shardwire_core.arrays import among, rising_set

lengths = st.integers(0, 20)
integers = st.sampled_from(["u1", "u2", "u8", "i4", "i8"])


@given(arrays(integers, lengths))
def test_rising_set_gives_what_unique_does(numbers):
    np.testing.assert_array_equal(rising_set(numbers), np.unique(numbers), strict=True)


@given(st.lists(st.integers(-5, 5)), st.lists(st.integers(-5, 5)))
def test_among_marks_the_wanted_numbers(numbers, wanted):
    assert among(np.array(numbers, np.int64), wanted).tolist() == [n in wanted for n in numbers]
