"""Waits for things that happen in the background."""

import time


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def settled(measure):
    """The value of `measure` once it has stopped changing."""
    previous = None
    while (value := measure()) != previous:
        previous = value
        time.sleep(0.3)
    return value
