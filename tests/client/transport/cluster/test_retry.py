"""When a fetch gives up, on a clock that the test moves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwire.transport.cluster import retry
from shardwire.transport.cluster.retry import RetryTimer, Step, next_step


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def test_the_timeout_counts_from_the_last_progress():
    timer = RetryTimer(10, clock := Clock())
    clock.now += 9
    timer.progressed()
    clock.now += 9
    assert (timer.left, timer.expired(all_tried=True)) == (1, False)
    clock.now += 1
    assert timer.expired(all_tried=True)


def test_a_timeout_of_zero_still_gives_every_replica_a_try():
    timer = RetryTimer(0, clock := Clock())
    assert (timer.expired(), timer.expired(all_tried=True), timer.deadline) == (False, True, 2)
    clock.now += 2
    assert timer.expired()


def test_a_server_that_loads_and_fails_again_and_again_makes_no_progress():
    timer, left = RetryTimer(10, clock := Clock()), []
    for _ in range(3):
        clock.now += 5
        timer.progressed()
        timer.load_failed()
        left.append(timer.left)
    assert left == [10, 5, 0]


@pytest.mark.parametrize(("spent", "deadline"), [(0, 30), (100, 130), (550, 50), (700, 2)])
def test_the_deadline_of_a_call_grows_but_stays_within_the_timeout(spent, deadline):
    timer = RetryTimer(600, clock := Clock())
    clock.now += spent
    assert timer.deadline == deadline


def test_a_wait_is_logged_after_5_s_and_then_every_30_s_for_all_fetches(caplog, monkeypatch):
    monkeypatch.setattr(retry, "_next_logs", {})
    clock = Clock()
    timers = [RetryTimer(600, clock) for _ in range(3)]
    for _ in range(60):
        clock.now += 1
        for timer in timers:
            timer.log_wait("train", lambda: "it is down")
    assert caplog.messages == [
        f"Waiting for records of 'train' for {seconds} s: it is down." for seconds in (5, 35)
    ]


@given(st.integers(1, 1000), st.booleans())
def test_without_a_refusal_a_fetch_waits_until_its_timeout(records, may_return):
    assert next_step(records, False, False, may_return) is Step.WAIT
    assert next_step(records, False, True, may_return) is Step.TIME_OUT


@given(st.integers(2, 1000), st.booleans(), st.booleans())
def test_a_refusal_is_narrowed_to_one_record_before_it_is_raised(records, expired, may_return):
    assert next_step(records, True, expired, may_return) is Step.HALVE


def test_a_refusal_is_held_back_only_while_another_holder_may_return_in_time():
    assert next_step(1, refused=True, expired=False, may_return=True) is Step.WAIT
    assert next_step(1, refused=True, expired=True, may_return=True) is Step.RAISE_REFUSAL
    assert next_step(1, refused=True, expired=False, may_return=False) is Step.RAISE_REFUSAL
