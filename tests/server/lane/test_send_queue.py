import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardwire_protos import fetch
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.format import Host
from shardwire_server.lane import send_queue
from shardwire_server.storage.listing import Listing
from support.waiting import eventually


def test_a_reply_waits_only_for_a_crowd_of_recent_ones_and_longer_if_either_is_larger():
    pause = functools.partial(send_queue.pause, now=10)
    assert pause(10**7, [9.999] * 5) == pause(10**7, [8.0] * 500) == pause(10**7, [9.5] * 60) == 0
    assert 0 < pause(10**6, [10.0] * 6) < pause(10**7, [10.0] * 6) < pause(10**7, [10.0] * 60)


def test_a_reply_is_weighed_by_the_tokens_asked_for_and_not_by_their_documents(tmp_path):
    np.save(tmp_path / "t.npy", np.ones(1 << 20, np.uint16))
    spec = spec_from_value({"paths": tmp_path / "t.npy"})
    dataset, first = Dataset("t", Listing(spec), Host()), np.zeros(8, np.int64)
    units = fetch.Units("tokens", first + 99)
    runs = fetch.request_for(dataset.description, first, first, 1 << 23, units)
    assert dataset.likely_size(runs) == dataset.select(runs).size == 8 * 99 * 2


def test_replies_start_in_order_as_soon_as_others_end(monkeypatch):
    monkeypatch.setattr(send_queue, "pause", lambda size, starts, now: 3600 * len(starts))
    queue, served = send_queue.SendQueue(), []

    def reply(number):
        with queue.slot(10**7):
            served.append(number)

    with ThreadPoolExecutor(20) as threads, queue.slot(10**7):
        for number in range(20):
            threads.submit(reply, number)
            eventually(lambda number=number: len(queue._queue) > number)
        with queue.slot(100):  # a small one passes them all
            assert served == []
    assert served == list(range(20))
