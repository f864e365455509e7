import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwire import CorruptDataError
from shardwire.prefetch.window import RECORD_OVERHEAD_BYTES, Window
from shardwire_core.arrays import fitting


def play(window, plan, sizes, seed, damaged=None, consume=True):
    """Feeds, fetches and takes in a random order until nothing moves, and yields the batches."""
    rng, unfed, in_flight, idle = random.Random(seed), [*plan, None], [], 0
    while idle < 100:
        idle += 1
        step = rng.choice(["feed", "claim", "land", "take"])
        if step == "feed" and unfed and window.wanted:
            batch, idle = unfed.pop(0), 0
            window.end() if batch is None else window.feed(np.array(batch, np.int64))
        elif step == "claim" and (span := window.claim()):
            in_flight.append(span)
            idle = 0
        elif step == "land" and in_flight:
            span, idle = in_flight.pop(rng.randrange(len(in_flight))), 0
            count = fitting(sizes[span.indices], span.max_bytes)
            served = span.indices[: rng.choice([count, count, rng.randint(1, count)])]
            if damaged in served.tolist():
                window.fail(span, CorruptDataError())
            else:
                window.deliver(span, served.tolist(), int(sizes[served].sum()))
        elif step == "take" and consume:
            try:
                if rng.random() < 0.5:
                    window.cut_ahead()
                taken = window.take()
            except StopIteration:
                return
            if taken:
                idle = 0
                yield taken[1]
    assert not consume, "the stream is stuck"


plans = st.lists(st.lists(st.integers(0, 49), max_size=40), max_size=30)
sizes = st.lists(st.sampled_from([0, 10, 1000, 10**5, 10**8]), min_size=50, max_size=50)
budgets = st.sampled_from([1, 5000, 10**6, 10**9])


@settings(max_examples=150)
@given(plans, sizes, budgets, st.integers())
def test_batches_leave_as_planned_whatever_the_timing(plan, sizes, max_bytes, seed):
    assert list(play(Window(max_bytes), plan, np.array(sizes), seed)) == plan


@given(plans, sizes, budgets, st.integers())
def test_every_batch_before_a_damaged_record_is_delivered(plan, sizes, max_bytes, seed):
    plan = [*plan, [7], [1]]
    received = []
    with pytest.raises(CorruptDataError):
        received.extend(play(Window(max_bytes), plan, np.array(sizes), seed, damaged=7))
    assert received == plan[: [7 in batch for batch in plan].index(True)]


@given(st.lists(st.integers(0, 10_000), min_size=50, max_size=50), st.integers())
def test_a_stalled_window_stays_within_max_bytes(sizes, seed):
    window, plan = Window(200_000), [range(50)] * 100
    list(play(window, plan, np.array(sizes), seed, consume=False))
    assert 50 * RECORD_OVERHEAD_BYTES <= window.used_bytes <= 200_000
