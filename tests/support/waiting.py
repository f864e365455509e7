"""Waits for things that happen in the background."""

import time


def eventually(condition, seconds=30):
    """The first true value of `condition`. It is asked less often as the wait grows."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "it never happened"
        time.sleep(min(0.005 + waited / 10, 0.1))
    return result


def settled(measure):
    """The value of `measure` once it has stopped changing."""
    previous = None
    while (value := measure()) != previous:
        previous = value
        time.sleep(0.3)
    return value
