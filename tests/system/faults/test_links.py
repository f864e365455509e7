"""Links that are cut, slow, or flip bits."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwire
from support.cluster import endpoints
from support.lanes import lane_is_on, offer, settled_on_transport
from support.links import DOWN, UP, Proxy, direct_through, isolated, why_not_isolated
from support.programs import python_path
from support.reading import counted
from support.shards import write_shards

pytestmark = pytest.mark.usefixtures("transport")

_PARTITION = """
import sys
import shardwire
from support.cluster import endpoints, parts, running
from support.lanes import offer
from support.links import cut_off
from support.programs import python_path
from support.reading import Reading, counted
from support.shards import make_records

with running(*parts(sys.argv[1], servers=3, replicas=2)) as nodes:
    source = shardwire.connect(endpoints(nodes))
    with Reading(source, make_records(5000)) as reading:
        reading.until_used(*nodes)
        with cut_off(nodes[0].port, offer(nodes[0].endpoint).port):
            reading.until(lambda: counted(source, "retries", nodes[0]))
            reading.take()
        reading.until_used(nodes[0])
    print(counted(source, "hedges", nodes[0]))
"""


def test_a_stream_is_unchanged_when_a_replica_is_cut_off(train_paths):
    if reason := why_not_isolated():
        pytest.skip(reason)
    hedges = subprocess.check_output(
        [*isolated(), sys.executable, "-c", _PARTITION, train_paths],
        env={**os.environ, "PYTHONPATH": python_path()},
        timeout=90,
    )
    assert int(hedges) > 0


def test_traffic_moves_away_from_a_replica_that_is_ten_times_slower(pair, records):
    with (
        Proxy(pair[0].endpoint, rate=5e6) as fast,
        Proxy(pair[1].endpoint, rate=5e5) as slow,
        shardwire.connect(endpoints([fast, slow]), direct=direct_through(fast, slow)) as source,
    ):
        for start in range(200):
            assert source.get_batch(range(start, 5000, 25)) == records[start::25]
        assert 0 < counted(source, "fetches", slow) < 30
        assert source.stats()["retries"] == 0


def test_a_huge_record_on_a_slow_link_is_not_taken_for_a_dead_server(tmp_path):
    record = random.Random(0).randbytes(24 << 20)
    with (
        shardwire.serve({"huge": write_shards(tmp_path / "huge.bag", [b"", record])}) as server,
        Proxy(server.endpoint, rate=3 << 20) as link,  # longer than pings may go unanswered
        shardwire.connect(link.endpoint, timeout=25, direct=direct_through(link)) as source,
    ):
        assert settled_on_transport(source)[1] == record
        assert source.stats()["retries"] == 0


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_flipped_bits_are_noticed_counted_and_fetched_again(server, records, direction):
    rng = random.Random(0)
    with (
        Proxy(server.endpoint) as link,
        shardwire.connect(link.endpoint, direct=direct_through(link)) as source,
    ):
        for flips in range(1, 7 if lane_is_on() else 31):  # after each the lane rests a moment
            settled_on_transport(source)
            link.flip(direction, rng.randrange(500, 11_000), rng.randrange(8))
            assert source.get_batch(range(0, 5000, 5)) == records[::5]
            assert counted(source, "checksum_failures", link) == source.stats()["retries"] == flips


def test_a_flipped_bit_anywhere_in_the_framing_changes_no_record(server, records):
    def failures(direction, offset, bit):
        with (
            Proxy(server.endpoint, lane=lane) as link,
            shardwire.connect(link.endpoint, timeout=6, direct=direct_through(link)) as source,
        ):
            settled_on_transport(source)
            link.flip(direction, offset, bit)
            for index in range(3):
                try:
                    record = source[index]
                except shardwire.UnavailableError:  # a lost message uses up the whole timeout
                    record = source[index]
                assert record == records[index]
            stats = source.stats()
            return stats["retries"] - (0 if lane_is_on() else stats["checksum_failures"])

    lane = offer(server.endpoint).port
    rng = random.Random(int(os.environ.get("SHARDWIRE_TEST_SEED", 0)))
    flips = [(way, offset, rng.randrange(8)) for way in (UP, DOWN) for offset in range(120)]
    with ThreadPoolExecutor(48) as threads:  # some flips leave a call waiting for its deadline
        assert sum(threads.map(failures, *zip(*flips, strict=True))) > 10


def test_a_link_that_damages_every_reply_is_named(server):
    with (
        Proxy(server.endpoint) as link,
        shardwire.connect(link.endpoint, timeout=1, direct=direct_through(link)) as source,
    ):
        settled_on_transport(source)
        for offset in range(50_000, 200_000_000, 400_000):  # a reply is 1 MB
            link.flip(DOWN, offset)
        with pytest.raises(shardwire.UnavailableError, match=f"{link.endpoint}.*checksum"):
            source.get_batch(range(5000))
        assert source.stats()["checksum_failures"] < 100
