"""Starts servers on a Ray cluster, finds where they are, and removes them, all from the driver.

Each actor has a bundle of one placement group. A bundle stays on its node while that lives, so Ray
restarts an actor in place, and moves it only when the node is lost. Sources then learn its new
endpoint from a directory in the driver, which lives as long as the actors do.
"""

import contextlib
import inspect
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardwire.entry import connect
from shardwire.entry.open_files import is_open_file
from shardwire.entry.serve import serve as serve_here
from shardwire.ray.actor import ServerSpec, ShardwireServer
from shardwire.ray.job import Job, node_address
from shardwire.sources.source import Source
from shardwire.transport.cluster.retry import checked_seconds
from shardwire.transport.credentials import Credentials, tls_switch
from shardwire.transport.directory import Directory
from shardwire.transport.endpoints import is_loopback
from shardwire_core.arguments import checked_integer, is_set
from shardwire_core.errors import ConfigError, UnavailableError, unknown_name
from shardwire_core.secrets import find_tokens

# A bundle must reserve something, and any share of a CPU would keep a whole one from tasks.
_RESERVED = {"memory": float(256 << 20)}
# Servers may share a node, so each adds its number to these.
_PORT_ARGUMENTS = ("port", "direct_port", "metrics_port")
# An actor that takes longer to name its endpoint is being restarted.
_ANSWER_SECONDS = 1.0
# Every worker of a job may ask the directory, which asks the actors at most this often.
_FRESH_SECONDS = 0.5
# Longer than a server's own grace for running calls.
_STOP_SECONDS = 20.0

_log = logging.getLogger("shardwire")
# Ray ends an actor when its last handle is dropped, but sources hold only endpoints.
_running: set["Servers"] = set()


def serve(
    datasets: Mapping[str, Any],
    servers: int = 3,
    replicas: int | None = None,
    *,
    resources: Mapping[str, float] | None = None,
    placement_timeout: float = 120,
    **arguments: Any,
) -> "Servers":
    """Starts servers on the Ray cluster, and returns once all of them can answer.

        with shardwire.ray.serve({"train": "data/train@8.bagz"}, servers=3, replicas=2) as servers:
            source = servers.connect("train")

    Every node needs shardwire, and must see the files under the same path or in a store. Relative
    paths start at the driver's working folder; `~` and environment variables are each node's own.
    Servers that are given no credentials get a random token. Tokens travel through Ray, so its
    network must be trusted; of `token_file` only the path does.

    Args:
        servers: How many actors, each with one server.
        replicas: How many of them hold each shard: two by default, if there are two.
        resources: What each reserves, 256 MiB of `memory` by default. A custom resource, as in
            `{"disk": 1}`, keeps servers on the nodes that have it.
        placement_timeout: Seconds to wait for those resources.
        **arguments: Those of `shardwire.serve` except `part`. `host` defaults to the node's
            address, or to loopback on a cluster of one machine. Server i adds i to each port that
            is given, and without `port` takes one from 20000 to 29999.
    """
    servers = checked_integer("servers", servers, least=1)
    replicas = min(2, servers) if replicas is None else checked_integer("replicas", replicas, 1)
    if replicas > servers:
        raise ConfigError(f"replicas must be at most the {servers} of servers, not {replicas}.")
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError("serve takes datasets by name, as in {'train': 'train@8.bagz'}.")
    known = inspect.signature(serve_here).parameters.keys() - {"datasets", "part"}
    for name in arguments.keys() - known:
        raise unknown_name("argument", name, sorted({*known, "servers", "resources"}))
    placement_timeout = checked_seconds("placement_timeout", placement_timeout)
    datasets = _sendable(datasets)
    arguments, access = _with_token(arguments)
    job = Job()
    if arguments.get("host") is None:
        arguments.pop("host", None)
        if _on_one_machine():
            arguments["host"] = "127.0.0.1"
    ports = {name: port for name in _PORT_ARGUMENTS if type(port := arguments.get(name)) is int}
    specs = []
    for part in range(servers):
        own = {name: port + part for name, port in ports.items() if port > 0}
        place = {"part": f"{part}/{servers}", "replicas": replicas}
        specs.append(ServerSpec(datasets, arguments | own | place, os.getcwd()))
    return Servers(job, specs, access, dict(resources or _RESERVED), placement_timeout)


class Servers(contextlib.AbstractContextManager["Servers"]):
    """Servers on a Ray cluster. They run until `close`, or until the driver ends.

    A server that dies comes back at the same endpoint, unless another program holds its port for
    15 s. Those of a lost node move to new endpoints, which the sources of `connect` find,
    also in other processes.
    """

    def __init__(
        self,
        job: Job,
        specs: list[ServerSpec],
        access: Credentials,
        resources: dict[str, float],
        timeout: float,
    ) -> None:
        self._job, self._access = job, access
        self._directory: Directory | None = None
        self._fresh_until = 0.0
        self._endpoints: list[tuple[str, str | None]] = []
        self._actors: list[Any] = []
        try:
            self._group = placement_group([resources] * len(specs), strategy="SPREAD")
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray cannot reserve the resources {resources}: {error}") from None
        _running.add(self)
        try:
            if not ray.wait([self._group.ready()], timeout=timeout)[0]:
                raise UnavailableError(
                    f"Ray found no room for {len(specs)} servers with {resources} each in "
                    f"{timeout:g} s; add nodes, ask for less, or raise placement_timeout."
                )
            self._start(specs)
            self._directory = self._start_directory()
        except BaseException:
            self._remove()
            raise
        nodes = len(set(placement_group_table(self._group)["bundles_to_node_id"].values()))
        if specs[0].arguments["replicas"] > 1 and 1 < nodes < len(specs):
            _log.warning(
                f"{len(specs)} servers share {nodes} nodes, so one node may hold every replica of "
                "a shard; start at most one server a node."
            )

    def __repr__(self) -> str:
        return f"Servers({[endpoint for endpoint, _ in self._endpoints]!r})"

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("Servers stay in the driver; pass on their endpoints, or a source.")

    @property
    def endpoints(self) -> list[str]:
        """Each server's `HOST:PORT`, or its last one while it restarts. Waits 1 s at most."""
        self._refresh()
        return [endpoint for endpoint, _ in self._endpoints]

    @property
    def metrics_endpoints(self) -> list[str]:
        """The endpoints of the servers' metrics, if `metrics_port` was given."""
        self._refresh()
        return [metrics for _, metrics in self._endpoints if metrics]

    @property
    def token(self) -> str | None:
        """The servers' token, for clients that `connect` does not make."""
        return self._access.token

    def connect(self, dataset: str | None = None, **arguments: Any) -> Source:
        """Calls `shardwire.connect` with the servers' token, for a source that follows them.

        Without TLS, a random token is sent in clear text, and one of your own needs `tls=False`.
        """
        access = self._access
        if arguments.get("token") is None and arguments.get("token_file") is None:
            arguments |= {"token": access.given_token, "token_file": access.token_file}
        if arguments.get("tls") is None:
            arguments["tls"] = access.given_tls
        endpoints = self._directory.name if self._directory else self.endpoints
        return connect.connect(endpoints, dataset, **arguments)

    def close(self) -> None:
        """Lets running calls finish, and removes the actors."""
        try:
            if stops := [actor.stop.remote() for actor in self._refresh()]:
                ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        finally:
            self._remove()

    def _refresh(self) -> list[Any]:
        """Notes where the servers are, and returns the actors that said so."""
        if not self._owns_actors():
            return []
        # Futures, since a thread that waits inside Ray ends the process if Ray is shut down.
        calls = [actor.endpoints.remote().future() for actor in self._actors]
        answered, _ = futures.wait(calls, _ANSWER_SECONDS)
        up = []
        for part, call in enumerate(calls):
            with contextlib.suppress(RayError):
                if call in answered and (endpoints := call.result()):
                    self._endpoints[part] = endpoints
                    up.append(self._actors[part])
        return up

    def _start_directory(self) -> Directory | None:
        """It listens beyond loopback only if the servers do."""
        local = all(is_loopback(endpoint) for endpoint, _ in self._endpoints)
        try:
            return Directory("127.0.0.1" if local else node_address(), self._listed)
        except OSError as error:  # as with Ray Client, whose driver is outside the cluster
            _log.warning("Sources will not find servers that move: %s", error)
            return None

    def _listed(self) -> list[str]:
        if time.monotonic() > self._fresh_until:
            self._refresh()
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return [endpoint for endpoint, _ in self._endpoints]

    def _start(self, specs: list[ServerSpec]) -> None:
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(ShardwireServer)
        for part, spec in enumerate(specs):
            bundle = PlacementGroupSchedulingStrategy(self._group, part)
            self._actors.append(actor_class.options(scheduling_strategy=bundle).remote(spec))
        starting = [actor.started.remote() for actor in self._actors]
        try:
            while starting:  # one by one, so that an error does not wait for another's long scan
                [done], starting = ray.wait(starting)
                if failure := ray.get(done):
                    raise failure
            self._endpoints = ray.get([actor.endpoints.remote() for actor in self._actors])
        except RayError as error:
            raise UnavailableError(
                f"A server's actor ended at its start. Is shardwire on every node? {error}"
            ) from None

    def _owns_actors(self) -> bool:
        """Says no once closed, in a forked child, and after Ray was shut down."""
        return self in _running and self._job.is_current

    def _remove(self) -> None:
        if self._directory and os.getpid() == self._job.process:
            self._directory.close()
            self._directory = None
        if self._owns_actors():
            for actor in self._actors:
                ray.kill(actor)
            remove_placement_group(self._group)
        _running.discard(self)


def _with_token(arguments: dict[str, Any]) -> tuple[dict[str, Any], Credentials]:
    """Returns the servers' arguments with their token, and the credentials of their clients.

    The driver's variables become arguments, since other nodes need not have them.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in ("tls_cert", "tls_key", "tls_client_ca"):
        if path := os.environ.get(f"SHARDWIRE_{name.upper()}"):
            given.setdefault(name, path)
    given.setdefault("allow_anonymous", is_set("SHARDWIRE_ALLOW_ANONYMOUS"))
    tokens = find_tokens(given.get("token"), given.get("token_file"))
    made = not (tokens or given["allow_anonymous"] or "tls_client_ca" in given)
    if "token_file" not in given and (tokens or made):
        given["token"] = secrets.token_urlsafe() if made else tokens[0]
    # A token that was made here opens nothing else, and crosses Ray's own network in any case.
    clear_text = "tls_cert" not in given and (made or tls_switch() is False)
    tls = False if clear_text else None
    return given, Credentials(given.get("token"), tls, given.get("token_file")).checked()


def _sendable(value: Any) -> Any:
    """Lists iterators, such as that of `Path.glob`, which can be neither pickled nor used twice."""
    if isinstance(value, Mapping):
        return {key: _sendable(item) for key, item in value.items()}
    if is_open_file(value):
        raise ConfigError("An open file can be read only by shardwire.open; give its path here.")
    return list(value) if isinstance(value, Iterator) else value


def _on_one_machine() -> bool:
    """Says whether the cluster is all on this machine and will stay there.

    A lone node that this process did not start may be the head of a cluster that will grow.
    """
    nodes = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    addresses = [node["NodeManagerAddress"] for node in nodes if node["Alive"]]
    own_node = getattr(ray._private.worker, "_global_node", None)
    return len(set(addresses)) == 1 and (len(addresses) > 1 or getattr(own_node, "head", False))
