"""Which server holds which shard. Releases must agree, so the pinned values may never change."""

import hashlib
import os
from collections import Counter

import bagz
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from shardwire_core.arguments import parse_size
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.paths import shard_names
from shardwire_server.config.placement import Placement, place
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.format import Host
from shardwire_server.storage.listing import Listing
from support.cluster import Node, endpoints, parts, running
from support.shards import make_records, write_shards
from support.wire import Wire


@st.composite
def clusters(draw):
    servers = draw(st.integers(1, 24))
    return (
        draw(st.text(max_size=5)),
        draw(st.integers(1, 150)),
        servers,
        draw(st.integers(1, servers)),
    )


@given(clusters())
def test_every_shard_has_exactly_its_replicas_and_loads_differ_by_one_at_most(cluster):
    _, shards, servers, replicas = cluster
    holdings = place(*cluster)
    holders = Counter(shard for held in holdings for shard in set(held))
    assert holders == dict.fromkeys(range(shards), replicas)
    assert len(holdings) == servers
    assert max(map(len, holdings)) - min(map(len, holdings)) <= 1


@given(clusters())
def test_one_more_server_moves_only_the_copies_that_it_takes(cluster):
    name, shards, servers, replicas = cluster
    *kept, taken = place(name, shards, servers + 1, replicas)
    assert all(set(new) <= set(old) for new, old in zip(kept, place(*cluster), strict=True))
    assert len(taken) <= -(-shards * replicas // (servers + 1))


def test_datasets_of_one_shard_spread_over_the_servers():
    homes = Counter(place(f"set{number}", 1, 4, 1).index([0]) for number in range(400))
    assert min(homes[server] for server in range(4)) > 60


def test_a_placement_never_changes():
    def placed(*cluster):
        return [sorted(held) for held in place(*cluster)]

    assert placed("train", 8, 3, 1) == [[1, 4, 7], [0, 2, 3], [5, 6]]
    assert placed("train", 8, 3, 2) == [[0, 1, 3, 4, 5, 6], [0, 2, 5, 6, 7], [1, 2, 3, 4, 7]]
    assert placed("eval", 5, 4, 2) == [[0, 3], [1, 2, 4], [0, 2, 3], [1, 4]]
    large = repr(placed("données", 1000, 37, 3)).encode()
    assert hashlib.sha256(large).hexdigest().startswith("bafdb69618170d7a")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"part": "3/3"}, "counts from 0"),
        ({"part": "0/0"}, "counts from 0"),
        ({"part": "0/5000"}, "at most 4,096"),
        ({"part": "-1/3"}, "written I/N"),
        ({"part": 1}, "written I/N"),
        ({"replicas": 2}, "as many servers"),
        ({"part": "0/3", "replicas": 0}, "from 1 up"),
        ({"part": "0/3", "replicas": "2"}, "from 1 up"),
        ({"workers": 0}, "from 1 to 256"),
        ({"memory": "1MiB"}, "at least 64MiB"),
        ({"memory": "lots"}, "written like"),
    ],
)
def test_a_wrong_setting_is_named(train_paths, settings, words):
    with pytest.raises(shardwire.ConfigError, match=words):
        shardwire.serve({"train": train_paths}, **settings)


def test_sizes_are_read_as_people_write_them():
    sizes = [parse_size(size) for size in (7, "2Gi", "1.5 MiB", "500mb")]
    assert sizes == [7, 2 << 30, 3 << 19, 500_000_000]


def test_interleaved_shards_keep_their_order_across_servers(tmp_path):
    records, name = make_records(103), str(tmp_path / "t@5.bagz")
    for shard, path in enumerate(shard_names(name)):
        with bagz.Writer(path) as writer:
            for record in records[shard::5]:
                writer.write(record)
    nodes = [Node(*node.arguments, "--option", "layout=interleaved") for node in parts(name, 2, 1)]
    with running(*nodes), shardwire.connect(endpoints(nodes), timeout=30) as source:
        assert list(source) == records
        assert source.fingerprint == shardwire.open(name, layout="interleaved").fingerprint


def test_a_server_that_holds_nothing_answers_and_is_no_obstacle(tmp_path):
    path = write_shards(tmp_path / "one.bagz", [b"a", b"b"])
    with running(*parts(path, 2, 1)) as nodes:
        with Wire(nodes[place("train", 1, 2, 1).index([])].endpoint) as wire:
            assert wire.describe("train").shard_lengths == [-1]
            refusal = wire.refusal("Fetch", wire.fetch_request("train", [(0, 0)]))
            assert refusal == ("UNAVAILABLE", "This server does not hold one.bagz.")
            assert "holds every shard" in wire.refusal("Get", pb.GetRequest(indices=[0]))[1]
        with shardwire.connect(endpoints(nodes), timeout=30) as source:
            assert list(source) == [b"a", b"b"]


def test_hosts_with_some_files_each_serve_the_whole_dataset(tmp_path):
    records, nodes = make_records(40), []
    for host, absent in (("a", [0, 3]), ("b", [1])):
        (tmp_path / host).mkdir()
        name = write_shards(tmp_path / host / "t@4.bagz", records)
        files = shard_names(name)
        for shard in absent:
            os.remove(files[shard])
        nodes.append(Node(f"t={name if host == 'a' else ','.join(files)}", "--present-only"))
    with running(*nodes):
        with shardwire.connect(endpoints(nodes), timeout=30) as source:
            assert list(source) == records
        with pytest.raises(shardwire.UnavailableError, match="No server holds t-00001-of-00004"):
            shardwire.connect(nodes[1].endpoint, timeout=30)


@pytest.mark.parametrize("paths", ["t-*.bagz", ".", "t@*.bagz", "t@2.bagz,t-0000[01]*.bagz"])
def test_present_only_refuses_paths_that_would_hide_a_missing_host(tmp_path, paths):
    write_shards(tmp_path / "t@2.bagz", [b"a", b"b"])
    host = Host(placement=Placement(present_only=True))
    with pytest.raises(shardwire.ConfigError, match="would hide a missing host"):
        Dataset("t", Listing(spec_from_value(paths, str(tmp_path))), host)


def test_a_part_needs_only_its_own_files_and_names_those_that_it_lacks(tmp_path):
    name = write_shards(tmp_path / "train@8.bagz", make_records(8))
    os.remove(shard_names(name)[0])

    def held(*placement):
        dataset = Dataset(
            "train", Listing(spec_from_value(name)), Host(placement=Placement(*placement))
        )
        return dataset.description.shard_map.held.nonzero()[0].tolist()

    assert held(0, 3) == [1, 4, 7]
    assert held(1, 3, 1, True) == [2, 3]
    with pytest.raises(shardwire.ConfigError, match="train-00000-of-00008"):
        held(1, 3)
