import threading

import pytest

from shardwire_core.threads import map_in_threads


@pytest.mark.parametrize("width", [1, 4])
def test_results_keep_their_order_and_are_counted(width):
    counts = []
    assert map_in_threads(str, range(50), width, advance=counts.append) == [*map(str, range(50))]
    assert counts == [1] * 50


def test_ctrl_c_while_threads_start_interrupts_the_calls_that_have_begun(monkeypatch):
    begun, stopped, ended = threading.Event(), threading.Event(), []
    start = threading.Thread.start

    def start_only_one(thread):
        if begun.is_set():
            raise KeyboardInterrupt
        start(thread)
        begun.wait()

    def work(item):
        begun.set()
        ended.append((item, stopped.wait(10)))

    monkeypatch.setattr(threading.Thread, "start", start_only_one)
    with pytest.raises(KeyboardInterrupt):
        map_in_threads(work, range(5), 2, interrupt=stopped.set)
    assert ended == [(0, True)]
