import json
import re

import pytest

import shardwire
from shardwire_server.config.paths import shard_names
from support.cluster import Node, endpoints, parts, running
from support.commands import run, succeeds
from support.processes import SERVE
from support.processes import running as running_code
from support.shards import make_records, write_shards
from support.waiting import eventually

NAMES = shard_names("train@8.bagz")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("ls") / "train@8.bagz", make_records(80))


@pytest.fixture(scope="module")
def trio(paths):
    """They hold the shards 013456, 02567 and 12347."""
    with running(*parts(paths, 3, 2)) as nodes:
        yield endpoints(nodes)


def listed(status, servers, *flags):
    result = run("ls", ",".join(servers), "--json", *flags)
    assert result.returncode == status, result.stderr
    assert b"Unexpected" not in result.stderr
    document = json.loads(result.stdout)
    return document["datasets"], {each["endpoint"]: each["health"] for each in document["servers"]}


def test_a_cluster_is_one_dataset_with_its_holders(trio, paths):
    [train], health = listed(0, trio, "--replicas", 2)
    local, shards = shardwire.open(paths), train.pop("shards")
    assert health == dict.fromkeys(trio, "serving")
    assert train == {
        "idle_seconds": None,
        "name": "train",
        "format": "bagz",
        "records": 80,
        "bytes": local.shard_map.sizes.sum(),
        "fingerprint": local.fingerprint,
        "replicas": 2,
        "holders": dict(zip(trio, [6, 5, 5], strict=True)),
        "missing": [],
        "too_few_holders": [],
        "disagreement": None,
    }
    assert shards[7] == {
        "name": NAMES[7],
        "records": 10,
        "bytes": local.shard_map.sizes[7],
        "holders": sorted(trio[1:]),
        "copies_differ": False,
    }


def test_the_table_shows_a_server_that_is_down_and_the_shards_at_risk(trio, dead, paths):
    table = succeeds("ls", ",".join([*trio[:2], dead]), "--shards", env={"COLUMNS": "20"})
    for line in (
        rf"train +bagz +80 +[\d.]+ kB +8 +2 +{shardwire.open(paths).fingerprint} +never",
        rf"{trio[0]} +serving +train 6",
        rf"{dead} +down \(connection refused\) +-",
        rf"train +{NAMES[7]} +10 +[\d.]+ kB +{trio[1]}",
        rf"train: fewer than 2 servers hold 5 shards: {NAMES[1]}, .* and 2 more",
    ):
        assert re.search(f"^{line}$", table, re.MULTILINE), table


def test_too_few_holders_fail_only_when_a_number_is_demanded(trio):
    [train], _ = listed(1, trio[:2], "--replicas", 2)
    assert train["too_few_holders"] == [NAMES[shard] for shard in (1, 2, 3, 4, 7)]


def test_shards_that_nobody_holds_are_a_failure(trio):
    [train], _ = listed(1, trio[:1])
    assert (train["missing"], train["records"]) == ([NAMES[2], NAMES[7]], None)


def test_servers_are_listed_also_when_all_are_down(dead):
    assert listed(1, [dead], "--timeout", 0.3) == ([], {dead: "down"})


def test_disagreement_is_named_and_hides_no_other_dataset(trio, tmp_path):
    other = write_shards(tmp_path / "train@8.bagz", make_records(80, seed=1))
    with running(Node(f"train={other}", f"eval={other}")) as [odd]:
        datasets, _ = listed(1, [trio[0], odd.endpoint])
    extra, train = sorted(datasets, key=lambda each: each["name"])
    assert (extra["records"], extra["holders"]) == (80, {odd.endpoint: 8})
    assert trio[0] in train["disagreement"] and odd.endpoint in train["disagreement"]
    assert [at for at, each in enumerate(train["shards"]) if not each["copies_differ"]] == [2, 7]


def test_a_server_that_is_leaving_is_not_serving(paths):
    with running_code("SETTINGS = {'drain_seconds': 600}" + SERVE, paths) as (server, endpoint):
        server.terminate()
        eventually(lambda: run("health", endpoint).returncode)
        assert listed(0, [endpoint])[1] == {endpoint: "not serving"}
