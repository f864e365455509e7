import contextlib
import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
from pathlib import Path

import pytest

import shardwire
from support import ray_cluster, waiting
from support.apart import BEYOND
from support.processes import has_ended
from support.programs import run_python
from support.ray_cluster import PATIENCE
from support.shards import make_records, write_shards

apart = ray_cluster.apart()
process = apart.fixture()
pytestmark = ray_cluster.TIMEOUT

RECORDS = make_records(3000, 4096, 4096)
TOKEN = "a-token-that-no-log-may-show"
HEAD, *WORKERS = NODES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
eventually = functools.partial(waiting.eventually, seconds=PATIENCE)


@functools.cache
def cluster():
    """Three nodes, with an address each."""
    return ray_cluster.start(*({"node_ip_address": address} for address in NODES))


def serve(datasets, *counts, **arguments):
    cluster()
    return shardwire.ray.serve(datasets, *counts, **arguments)


def host_of(endpoint):
    return endpoint.partition(":")[0]


def listens(endpoint):
    with socket.socket() as probe:
        return probe.connect_ex((host_of(endpoint), int(endpoint.partition(":")[2]))) == 0


def process_ids(servers, part):
    """Of an actor and of its server, once the actor knows that server to be running."""
    import ray

    call = servers._actors[part].__ray_call__.remote(lambda it: (os.getpid(), it._server.pid))
    actor, server = ray.get(call, timeout=PATIENCE)
    return not has_ended(server) and (actor, server)


def nothing_is_left():
    import ray

    actors = [actor["State"] for actor in ray._private.state.actors().values()]
    groups = [group["state"] for group in ray.util.placement_group_table().values()]
    return set(actors) <= {"DEAD"} and set(groups) <= {"REMOVED"}


@apart
def test_wrong_arguments_are_refused_before_ray_is_started():
    import ray

    for wrong, words in [
        ({"servers": 0}, "servers must be"),
        ({"servers": 2, "replicas": 3}, "replicas must be"),
        ({"part": "0/3"}, "'part'"),
        ({"worker": 2}, "workers"),
    ]:
        running = ray.is_initialized()
        with pytest.raises(shardwire.ConfigError, match=words):
            shardwire.ray.serve({"train": "x.bagz"}, **wrong)
        assert ray.is_initialized() == running


@apart
def test_a_bad_dataset_or_a_lack_of_room_is_an_error_that_leaves_nothing(tmp_path):
    with pytest.raises(shardwire.ConfigError, match=r"On the node .*'train'.*missing\.bagz"):
        serve({"train": tmp_path / "missing.bagz"}, 2)
    with pytest.raises(shardwire.UnavailableError, match="no room for 3 servers"):
        serve({"train": "x.bagz"}, resources={"GPU": 1}, placement_timeout=0.2)
    eventually(nothing_is_left)


@apart
def test_servers_that_share_a_node_get_a_lane_port_each(tmp_path):
    write_shards(tmp_path / "train@2.bag", RECORDS)
    # On one address, as on one node. The test's own network has these ports free.
    with serve({"train": tmp_path / "train@2.bag"}, 2, host=HEAD, direct_port=7471):
        assert listens(f"{HEAD}:7471") and listens(f"{HEAD}:7472")
    eventually(nothing_is_left)


@apart
def test_a_server_and_its_actor_come_back_at_the_same_endpoint(tmp_path):
    write_shards(tmp_path / "train@2.bag", RECORDS)
    cluster()
    with contextlib.chdir(tmp_path):  # not the folder in which the nodes were started
        servers = serve({"train": iter(["train@2.bag"])}, 1, token=TOKEN, metrics_port=0)
    with servers, servers.connect(timeout=PATIENCE) as source:
        endpoints = servers.endpoints
        assert listens(*servers.metrics_endpoints)
        for victim in (1, 0):
            processes = eventually(functools.partial(process_ids, servers, 0))
            os.kill(processes[victim], signal.SIGKILL)
            eventually(functools.partial(has_ended, processes[1]))
            assert source[7] == RECORDS[7]
            assert servers.endpoints == endpoints
        with pytest.raises(shardwire.AuthError):
            shardwire.connect(endpoints)
        with pytest.raises(TypeError, match="pass on their endpoints"):
            pickle.dumps(servers)
    servers.close()
    eventually(lambda: not listens(endpoints[0]))
    eventually(nothing_is_left)
    logs = [file for file in Path(os.environ["RAY_TMPDIR"]).rglob("logs/**/*") if file.is_file()]
    written = b"".join(file.read_bytes() for file in logs).decode(errors="replace")
    assert "restarting" in written
    assert TOKEN not in written + repr(servers)


@apart
def test_servers_make_a_token_that_their_sources_take_into_tasks(tmp_path):
    import ray

    name = write_shards(tmp_path / "train@2.bag", RECORDS[:8])
    with serve({"train": name}, 1, host=BEYOND) as servers:
        assert (
            ray.get(ray.remote(lambda source: list(source)).remote(servers.connect()))
            == RECORDS[:8]
        )
        with pytest.raises(shardwire.AuthError, match="demands a token"):
            shardwire.connect(servers.endpoints)
        assert len(shardwire.connect(servers.endpoints, token=servers.token, tls=False)) == 8
    (tmp_path / "token").write_text(TOKEN)
    with serve({"train": name}, 1, host=BEYOND, token_file=tmp_path / "token") as servers:
        with pytest.raises(shardwire.AuthError, match="in clear text"):
            servers.connect()
        source = servers.connect(tls=False)
        assert source[7] == RECORDS[7] and TOKEN.encode() not in pickle.dumps(source)


@apart
def test_a_server_whose_drawn_port_is_taken_draws_another(tmp_path):
    from shardwire.ray.actor import ServerSpec, ShardwireServer

    name = write_shards(tmp_path / "train.bag", RECORDS[:1])
    with socket.create_server((HEAD, 0)) as other:
        actor = object.__new__(ShardwireServer)
        actor._spec, actor._node_address = ServerSpec({"train": name}, {}, "."), HEAD
        actor._port, actor._ports = other.getsockname()[1], iter([7470])
        actor._restarting = False
        with actor._start() as server:
            assert server.endpoint == f"{HEAD}:7470"


@apart
def test_relative_paths_find_nothing_on_a_node_without_the_drivers_folder(tmp_path):
    write_shards(tmp_path / "train.bag", RECORDS[:1])
    with contextlib.chdir(tmp_path):
        from shardwire.ray.actor import _enter

        stand_in = _enter(str(tmp_path / "absent"))
        assert not os.path.exists("train.bag") and not os.path.exists("../train.bag")
    shutil.rmtree(stand_in)


@apart
def test_only_a_cluster_that_cannot_grow_beyond_this_machine_is_served_on_loopback():
    from types import SimpleNamespace

    import ray

    from shardwire.ray.serving import _on_one_machine

    for addresses, started_here, expected in [
        ("a", True, True),
        ("aa", False, True),
        ("a", False, False),
        ("ab", True, False),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            nodes = [{"NodeManagerAddress": address, "Alive": True} for address in addresses]
            patch.setattr(ray, "nodes", nodes.copy)
            patch.setattr(ray._private.worker, "_global_node", SimpleNamespace(head=started_here))
            assert _on_one_machine() == expected


@apart
def test_sources_find_a_server_that_has_moved_also_in_forks_and_other_programs(tmp_path):
    import ray

    name = write_shards(tmp_path / "train.bag", RECORDS[:8])
    room = {"disk": 1}
    first = ray_cluster.add_node(cluster(), node_ip_address="127.0.0.4", resources=room)
    with serve({"train": name}, 1, resources=room) as servers:
        source = servers.connect(timeout=PATIENCE)
        (tmp_path / "source").write_bytes(pickle.dumps(source))
        assert source[0] == RECORDS[0]
        [old] = servers.endpoints
        cluster().remove_node(first, allow_graceful=False)
        eventually(lambda: not listens(old))
        second = ray_cluster.add_node(cluster(), node_ip_address="127.0.0.5", resources=room)
        forked = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(source[1] != RECORDS[1])
        )
        forked.start()  # before this process has learnt anything
        forked.join()
        assert forked.exitcode == 0
        program = """
            import logging, pickle, sys
            logging.disable()
            print(pickle.load(open(sys.argv[1], "rb"))[2].hex(), "ray" in sys.modules)
        """
        assert run_python(program, tmp_path / "source").split() == [RECORDS[2].hex(), "False"]
        assert source[3] == RECORDS[3]
        assert list(map(host_of, servers.endpoints)) == ["127.0.0.5"]
    cluster().remove_node(second, allow_graceful=False)
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == len(NODES))


@apart
def test_a_stream_is_unchanged_when_a_node_is_lost(tmp_path):
    name = write_shards(tmp_path / "train@6.bag", RECORDS)
    with serve({"train": name}, 3, 2) as servers, servers.connect("train") as source:
        before = servers.endpoints
        assert sorted(map(host_of, before)) == NODES
        node = next(iter(cluster().worker_nodes))
        lost = list(map(host_of, before)).index(node.node_ip_address)
        plan = shardwire.Plan(source, batch_size=64, epochs=None)
        after_loss = 0
        with source.stream(plan, max_bytes=1 << 20) as batches:
            for step, batch in enumerate(batches):
                assert batch == [RECORDS[index] for index in plan[step]]
                if step == 20:
                    cluster().remove_node(node, allow_graceful=False)
                after_loss += step > 20 and not listens(before[lost])
                if after_loss == 200:
                    break
        assert source.stats()["retries"]

        eventually(lambda: servers.endpoints[lost] != before[lost])
        others = servers.endpoints
        moved = others.pop(lost)
        assert others == before[:lost] + before[lost + 1 :]
        assert host_of(moved) in map(host_of, others)
        # The other alone lacks some shards.
        with shardwire.connect([moved, others[0]], token=servers.token) as again:
            assert list(again) == RECORDS
