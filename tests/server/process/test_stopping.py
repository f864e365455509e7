"""What SIGTERM does to health checks and to calls that are running."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardwire_protos.v1 import shardwire_pb2 as pb
from support.processes import SERVE, SLOW_DISK, children_of, has_ended, running
from support.shards import write_shards
from support.waiting import eventually
from support.wire import Wire

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
ANY = health_pb2.HealthCheckRequest()
NO_DRAIN = "SETTINGS = {'drain_seconds': 0}\n"
SHORT_GRACE = "from shardwire_server.process import worker; worker._GRACE_SECONDS = 0.2\n"


@pytest.fixture(autouse=True)
def bag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards("a.bag", [b"a", b"b"])


def start_get(wire):
    get = wire.channel.unary_unary("/shardwire.v1.Shardwire/Get")
    return get.future(pb.GetRequest(dataset="slow", indices=[1]).SerializeToString(), timeout=60)


def refuses_calls(wire):
    try:
        # gRPC may leave a call that arrives at the very moment of stopping without any answer.
        health_pb2_grpc.HealthStub(wire.channel).Check(ANY, timeout=2)
    except grpc.RpcError:
        return True
    return False


def test_a_server_that_is_leaving_says_so_and_still_answers():
    code = "SETTINGS = {'drain_seconds': 600}" + SERVE
    with running(code, "a=a.bag") as (server, endpoint), Wire(endpoint) as wire:
        health = health_pb2_grpc.HealthStub(wire.channel)
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=30)
        server.terminate()
        eventually(lambda: health.Check(ANY, timeout=30).status == NOT_SERVING)
        assert wire.get("a", [0]) == [b"a"]
        server.terminate()  # a second signal ends the wait
        assert server.wait(30) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_watchers_are_told_and_every_process_ends_quietly(workers):
    code = f"SETTINGS = {{'workers': {workers}, 'drain_seconds': 0.2}}" + SERVE
    with running(code, "a=a.bag") as (server, endpoint), Wire(endpoint) as wire:
        children = children_of(server.pid)
        gone, watch = (health_pb2_grpc.HealthStub(wire.channel).Watch(ANY) for _ in range(2))
        assert next(gone).status == next(watch).status == SERVING
        gone.cancel()
        server.terminate()
        assert [reply.status for reply in watch] == [NOT_SERVING]
        assert server.communicate(timeout=30) == ("", "")
        assert server.returncode == 0
        assert all(map(has_ended, children))


def test_a_running_call_finishes_after_new_ones_are_refused(tmp_path):
    with (
        running(NO_DRAIN + SLOW_DISK + SERVE, "slow=a.bag") as (server, endpoint),
        Wire(endpoint) as wire,
    ):
        call = start_get(wire)
        assert server.stdout.readline() == "reading\n"
        server.terminate()
        eventually(lambda: refuses_calls(wire))
        (tmp_path / "go").touch()
        assert pb.GetResponse.FromString(call.result()).records == [b"b"]
        assert server.communicate(timeout=30) == ("", "")
        assert server.returncode == 0


def test_a_stuck_read_does_not_keep_the_server_alive():
    with (
        running(NO_DRAIN + SHORT_GRACE + SLOW_DISK + SERVE, "slow=a.bag") as (server, endpoint),
        Wire(endpoint) as wire,
    ):
        call = start_get(wire)
        assert server.stdout.readline() == "reading\n"
        server.terminate()
        assert "the disk has not answered" in server.communicate(timeout=30)[1]
        assert server.returncode == 0
        assert call.code() == grpc.StatusCode.UNAVAILABLE
