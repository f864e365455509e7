import multiprocessing
import pickle
import socket

import pytest

import shardwire
from support.cluster import Node, endpoints, frozen, running
from support.reading import Reading, counted

NAME = "data.invalid"


@pytest.fixture
def addresses(monkeypatch):
    """The addresses of NAME. No look-up leaves the process."""
    hosts = []

    def look_up(host, port, *arguments, **options):
        if host != NAME or not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, int(port))) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return hosts


def test_parts_make_one_dataset_and_share_its_load(trio, train_paths, records):
    with shardwire.connect(",".join(endpoints(trio))) as source:
        local = shardwire.open(train_paths)
        assert (source.fingerprint, source.shard_map) == (local.fingerprint, local.shard_map)
        assert source.get_batch([4999, 0, 2500, 0]) == [records[at] for at in (4999, 0, 2500, 0)]
        with Reading(source, records) as reading:
            reading.until_used(*trio)
        assert source.stats()["retries"] == 0


def test_a_server_that_is_down_at_connect_is_used_once_it_is_back(trio, records):
    trio[0].kill()
    with shardwire.connect(endpoints(trio)) as source, Reading(source, records) as reading:
        reading.take()
        trio[0].start()
        reading.until_used(trio[0])


def test_a_server_that_is_frozen_at_connect_is_used_once_it_is_back(trio, records):
    with frozen(trio[1]):
        source = shardwire.connect(endpoints(trio), connect_timeout=600)
        assert list(source) == records
    with source, Reading(source, records) as reading:
        reading.until_used(trio[1])


def test_files_that_nobody_holds_are_named(trio):
    with pytest.raises(shardwire.UnavailableError, match=r"holds train-0000\d.*--part I/N"):
        shardwire.connect(trio[0].endpoint)


def test_silent_servers_are_named_with_the_files_that_are_missing(trio):
    trio[1].kill()
    with frozen(trio[2]), pytest.raises(shardwire.UnavailableError) as raised:
        shardwire.connect(endpoints(trio), connect_timeout=1)
    for part in ("holds train-0000", f"{trio[1].endpoint} (connection refused)", trio[2].endpoint):
        assert part in str(raised.value)


def test_a_frozen_server_is_named_if_it_is_the_only_one(trio):
    with frozen(trio[0]), pytest.raises(shardwire.UnavailableError, match=trio[0].endpoint):
        shardwire.connect(trio[0].endpoint, connect_timeout=0.3)


def test_servers_that_disagree_are_named(trio, other_paths):
    with (
        running(Node(f"train={other_paths}", "--part", "0/2")) as [other],
        pytest.raises(shardwire.DatasetChangedError, match="copies of train-0000") as raised,
    ):
        shardwire.connect(endpoints([*trio, other]))
    assert other.endpoint in str(raised.value)
    assert any(node.endpoint in str(raised.value) for node in trio)


def test_a_name_stands_for_all_its_addresses_as_they_change(
    addresses, train_paths, other_paths, records
):
    with running(Node(f"train={train_paths}", host="127.0.0.2")) as [first]:
        second, third, other = (
            Node(f"train={paths}", host=f"127.0.0.{number}", port=first.port)
            for number, paths in ((3, train_paths), (4, train_paths), (5, other_paths))
        )
        addresses[:] = first.host, second.host
        with shardwire.connect(f"{NAME}:{first.port}") as source, running(second, third, other):
            pickled = pickle.dumps(source)
            with Reading(source, records) as reading:
                reading.until(lambda: counted(source, "records", second), seconds=15)
                addresses[:] = [third.host]
                first.kill()
                second.kill()
                reading.until_used(third)
            assert pickle.loads(pickled)[7] == records[7]

            addresses[:] = [other.host]
            third.kill()
            with pytest.raises(shardwire.DatasetChangedError, match=f"{NAME}.* at {other.host}"):
                source[7]


def test_a_name_without_an_address_is_named_unless_the_rest_suffice(addresses, server, records):
    with pytest.raises(shardwire.UnavailableError, match=f"{NAME}:7470.*does not resolve"):
        shardwire.connect(NAME, connect_timeout=0.2)
    with shardwire.connect([NAME, server.endpoint]) as source:
        assert source[7] == records[7]


def test_a_pickled_source_outlives_a_server_that_it_knew(trio, records):
    with shardwire.connect(endpoints(trio)) as source:
        pickled = pickle.dumps(source)
    trio[2].kill()
    with pickle.loads(pickled) as copy:
        assert list(copy) == records


def test_children_forked_in_the_middle_of_a_fault_read_everything(transport, trio, records):
    def child():
        assert list(source) == records

    with shardwire.connect(endpoints(trio)) as source, Reading(source, records) as reading:
        reading.until_used(*trio)
        trio[0].kill()
        for _ in range(5):
            reading.take(5)
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(30)
            process.kill()
            assert process.exitcode == 0
