import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire import DatasetChangedError
from shardwire.transport.scatter import read_parts
from shardwire_protos.fetch import Records


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 50)), min_size=1), st.integers(1, 1000))
def test_a_scattered_read_gives_leading_records_in_order(places, max_bytes):
    parts, sizes = np.array(places).T

    def read(part, at, budget):
        assert (parts[at] == part).all()
        count = max(1, int((np.cumsum(sizes[at]) <= budget).sum()))
        return Records(at[:count].tolist(), int(sizes[at[:count]].sum()))

    values = read_parts(parts, read, max_bytes).values
    assert values == list(range(max(1, len(values))))
    assert len(values) == len(parts) or sizes.sum() >= max_bytes


def test_a_scattered_read_that_fails_leaves_nothing_running():
    started, ended = threading.Event(), threading.Event()

    def read(part, at, budget):
        if part == 0:
            started.wait(30)
            raise DatasetChangedError("part 0")
        started.set()
        ended.wait(0.1)
        ended.set()

    with pytest.raises(DatasetChangedError):
        read_parts(np.array([0, 1]), read, 100)
    assert ended.is_set()
