"""Starts a Ray cluster that holds up on a busy machine, for the tests and the benchmarks.

    apart = ray_cluster.apart()
    process = apart.fixture()
    pytestmark = ray_cluster.TIMEOUT

Ray probes outside addresses and listens on every interface, so it starts only in a network of its
own. Its time limits suit an idle machine. Those with a setting are raised, the fixed 15 s for each
agent to report its port are avoided by choosing the ports, and the fixed 30 s for a node to
register are met by starting again. A test that fails after one of Ray's own processes has crashed
is run once more, on a new cluster.
"""

import atexit
import contextlib
import itertools
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import psutil
import pytest

from support.apart import BEYOND, Apart

HEAD = "127.0.0.1"
PATIENCE = 120  # seconds for any one step
TIMEOUT = pytest.mark.timeout(900)  # the first test of a module waits for every try

ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PATIENT = {
    "gcs_server_port_wait_time_s": PATIENCE,  # for its port, and then for its first answer
    "gcs_rpc_server_connect_timeout_s": PATIENCE,
    "gcs_rpc_server_reconnect_timeout_s": PATIENCE,
    "gcs_server_request_timeout_seconds": PATIENCE,
    "py_gcs_connect_timeout_s": PATIENCE,
    "DASHBOARD_STARTUP_TIMEOUT_S": PATIENCE,  # that process starts even without a dashboard
    "agent_register_timeout_ms": PATIENCE * 1000,
    "worker_register_timeout_seconds": PATIENCE,
    "raylet_client_num_connect_attempts": PATIENCE,  # a second apart
    "grpc_keepalive_timeout_ms": PATIENCE * 1000,
    # A slow node has long to answer, while one that was killed refuses each check at once.
    "health_check_timeout_ms": PATIENCE * 1000,
    "health_check_period_ms": 300,
    "worker_niceness": 0,  # at Ray's 15, a worker gets 3% of a core that another process wants
    "memory_monitor_refresh_ms": 0,  # it would kill workers for what other programs use
}
_TRIES = 3
_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
_ports = itertools.count(10_000)  # free in this network, and below those that anything draws
_clusters = []


def apart():
    patient = {f"RAY_{name}": str(value) for name, value in _PATIENT.items()}
    return Apart(ENVIRONMENT | patient, only_loopback=True, inspect=_inspect)


def start(*nodes):
    """Returns a cluster that this process is connected to, and that ends with it.

    Each node is a dict of Ray's arguments, and the first is the head.
    """
    assert os.environ.items() >= ENVIRONMENT.items()
    addresses = {each.address for some in psutil.net_if_addrs().values() for each in some}
    assert BEYOND in addresses, "Ray must not start in the machine's own network"
    # In memory, as a busy disk holds up Ray's logs and port files. Short, as it holds Unix sockets.
    roomy = shutil.disk_usage("/dev/shm").free > 2 << 30
    folder = tempfile.mkdtemp(dir="/dev/shm" if roomy else "/tmp")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(RAY_TMPDIR=folder, HOME=folder)  # Ray leaves its address and a token there
    import ray
    from ray.cluster_utils import Cluster

    def connected():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            for node in nodes:
                _add(cluster, node)
            ray.init(cluster.address, log_to_driver=False, _node_ip_address=HEAD)
        except BaseException:
            ray.shutdown()
            ray.experimental.internal_kv._internal_kv_reset()
            raise
        return cluster

    _clusters.append(cluster := _retried(connected))
    atexit.register(lambda: (ray.shutdown(), end(_descendants())))
    return cluster


def add_node(cluster, **arguments):
    return _retried(lambda: _add(cluster, arguments))


def _add(cluster, arguments):
    from ray._private.node import Node
    from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port

    ports = {name: next(_ports) for name in _AGENT_PORTS}

    def start_raylet(node, *rest, start=Node.start_raylet, **named):
        # This one port the raylet takes only from the file that the agent will write.
        port = ports["dashboard_agent_listen_port"]
        persist_port(node._session_dir, node.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        start(node, *rest, **named)

    usual = {"node_ip_address": HEAD, "include_dashboard": False, "include_log_monitor": False}
    with mock.patch.object(Node, "start_raylet", start_raylet):
        # The node has registered when this returns, so Ray's further wait would add only a limit.
        return cluster.add_node(wait=False, no_monitor=True, **ports, **usual | arguments)


def _retried(step):
    failures = []
    for _ in range(_TRIES):
        before = _descendants()
        try:
            return step()
        except Exception:
            failures.append(traceback.format_exc() + _logs())
            print(failures[-1], file=sys.stderr)
            end(_descendants() - before)
    raise RuntimeError(f"Ray did not start in {_TRIES} tries.\n\n" + "\n\n".join(failures))


def _inspect():
    """Returns Ray's state, and whether a node has lost a process that no test has ended."""
    ended = [
        f"{kind} of {node.node_ip_address} with status {process.returncode}"
        for cluster in _clusters
        for node in cluster.list_all_nodes()
        for kind, process in node.dead_processes()
        if kind in ("raylet", "gcs_server")
    ]
    if ended:
        return f"{_logs()}\nRay has lost the {', the '.join(ended)}.", True
    if not _clusters:
        return "", False
    import ray

    actors = [
        (actor["ActorClassName"], actor["State"], actor["NumRestarts"], actor["DeathCause"])
        for actor in sorted(ray._private.state.actors().values(), key=lambda it: it["Timestamp"])
    ]
    groups = [group["state"] for group in ray.util.placement_group_table().values()]
    nodes = [(node["NodeManagerAddress"], node["Alive"]) for node in ray.nodes()]
    latest = [" ".join(str(actor).split())[:400] for actor in actors[-4:]]
    return f"Latest actors: {latest}\nPlacement groups: {groups}\nNodes: {nodes}", False


def _descendants():
    return set(psutil.Process().children(recursive=True))


def end(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _logs():
    """The last lines of each log of Ray's own processes, without native stack frames."""
    folder = Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs")
    ends = []
    for pattern in ("gcs_server*", "raylet*", "*agent*", "dashboard.*"):
        for file in sorted(folder.glob(pattern)):
            lines = file.read_text(errors="replace").splitlines()
            if lines := [line for line in lines if line.strip() and "[0x" not in line][-15:]:
                ends += [f"--- {file.name}", *(line[:300] for line in lines)]
    return "\n".join(ends)
