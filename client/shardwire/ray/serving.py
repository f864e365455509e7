"""Runs servers as Ray actors, spread over the nodes of a cluster.

Each actor has a bundle of one placement group. A bundle stays on its node while that lives, so Ray
restarts an actor in place, and moves it only when the node is lost.
"""

import contextlib
import inspect
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardwire.entry import connect
from shardwire.entry.serve import serve as serve_here
from shardwire.ray.actor import Order, ShardwireServer
from shardwire.sources.source import Source
from shardwire.transport.cluster.retry import checked_seconds
from shardwire.transport.credentials import Credentials, tls_switch
from shardwire_core.arguments import is_set
from shardwire_core.errors import ConfigError, UnavailableError, unknown_name
from shardwire_core.secrets import find_tokens

# A bundle must reserve something, and any share of a CPU would keep a whole one from tasks.
_RESERVED = {"memory": float(256 << 20)}
# An actor that takes longer to name its endpoint is being restarted.
_ANSWER_SECONDS = 1.0
# Longer than a server's own grace for running calls.
_STOP_SECONDS = 20.0
# Servers may share a node, so each adds its number to these.
_PORT_ARGUMENTS = ("port", "direct_port", "metrics_port")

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

    Each shard is on `replicas` of them: two by default, if there are two. Each server reserves the
    Ray `resources`. The other arguments are those of `shardwire.serve`. Servers that are given no
    credentials get a random token.
    """
    if type(servers) is not int or servers < 1:
        raise ConfigError(f"servers must be an integer from 1 up, not {servers!r}.")
    replicas = min(2, servers) if replicas is None else replicas
    if type(replicas) is not int or not 1 <= replicas <= servers:
        raise ConfigError(
            f"replicas must be an integer from 1 to the {servers} of servers, not {replicas!r}."
        )
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError("serve takes datasets by name, as in {'train': 'train@8.bagz'}.")
    known = inspect.signature(serve_here).parameters.keys() - {"datasets", "part"}
    for name in arguments.keys() - known:
        raise unknown_name("argument", name, sorted({*known, "servers", "resources"}))
    placement_timeout = checked_seconds("placement_timeout", placement_timeout)
    datasets = _sendable(datasets)
    arguments, access = _with_token(arguments)
    if not ray.is_initialized():
        ray.init()
    if arguments.get("host") is None:
        arguments.pop("host", None)
        if _on_one_machine():
            arguments["host"] = "127.0.0.1"
    orders = [
        Order(datasets, _arguments_of(part, servers, replicas, arguments), os.getcwd())
        for part in range(servers)
    ]
    return Servers(orders, access, dict(resources or _RESERVED), placement_timeout)


class Servers:
    """Servers on a Ray cluster. They run until `close`, or until the driver ends."""

    def __init__(
        self, orders: list[Order], access: Credentials, resources: dict[str, float], timeout: float
    ) -> None:
        self._owner, self._job = os.getpid(), _job()
        self._access = access
        self._endpoints: list[tuple[str, str | None]] = []
        self._actors: list[Any] = []
        try:
            self._group = placement_group([resources] * len(orders), strategy="SPREAD")
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Ray cannot reserve the resources {resources}: {error}") from None
        _running.add(self)
        try:
            if not ray.wait([self._group.ready()], timeout=timeout)[0]:
                raise UnavailableError(
                    f"Ray found no room for {len(orders)} servers with {resources} each in "
                    f"{timeout:g} s; add nodes, ask for less, or raise placement_timeout."
                )
            self._start(orders)
        except BaseException:
            self._remove()
            raise
        if orders[0].arguments["replicas"] > 1:
            self._warn_of_shared_nodes()

    def __repr__(self) -> str:
        return f"Servers({[endpoint for endpoint, _ in self._endpoints]!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("Servers stay in the driver; pass on their endpoints, or a source.")

    @property
    def endpoints(self) -> list[str]:
        """Where each server is now. For one that is being restarted, where it last was."""
        self._ask()
        return [endpoint for endpoint, _ in self._endpoints]

    @property
    def metrics_endpoints(self) -> list[str]:
        """The same for their metrics, if `metrics_port` was given."""
        self._ask()
        return [metrics for _, metrics in self._endpoints if metrics]

    @property
    def token(self) -> str | None:
        """The servers' token, for clients that `connect` does not make."""
        return self._access.token

    def connect(self, dataset: str | None = None, **arguments: Any) -> Source:
        """`shardwire.connect` to the current endpoints, with the servers' token."""
        access = self._access
        if arguments.get("token") is None and arguments.get("token_file") is None:
            arguments |= {"token": access.given_token, "token_file": access.token_file}
        if arguments.get("tls") is None:
            arguments["tls"] = access.given_tls
        return connect.connect(self.endpoints, dataset, **arguments)

    def close(self) -> None:
        """Lets running calls finish, and removes the actors."""
        try:
            if stops := [actor.stop.remote() for actor in self._ask()]:
                ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        finally:
            self._remove()

    def _ask(self) -> list[Any]:
        """Notes where the servers are, and returns the actors that said so."""
        if not self._in_charge():
            return []
        calls = [actor.endpoints.remote() for actor in self._actors]
        answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
        up = []
        for part, call in enumerate(calls):
            with contextlib.suppress(RayError):
                if call in answered and (endpoints := ray.get(call)):
                    self._endpoints[part] = endpoints
                    up.append(self._actors[part])
        return up

    def _start(self, orders: list[Order]) -> None:
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(ShardwireServer)
        for part, order in enumerate(orders):
            bundle = PlacementGroupSchedulingStrategy(self._group, part)
            self._actors.append(actor_class.options(scheduling_strategy=bundle).remote(order))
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

    def _warn_of_shared_nodes(self) -> None:
        nodes = set(placement_group_table(self._group)["bundles_to_node_id"].values())
        if 1 < len(nodes) < len(self._actors):
            _log.warning(
                "%d servers share %d nodes, so one node may hold every replica of a shard; "
                "start at most one server a node.",
                len(self._actors),
                len(nodes),
            )

    def _in_charge(self) -> bool:
        """False once closed, in a forked child, and after Ray was shut down."""
        here = self in _running and os.getpid() == self._owner
        return here and ray.is_initialized() and _job() == self._job

    def _remove(self) -> None:
        if self._in_charge():
            for actor in self._actors:
                ray.kill(actor)
            remove_placement_group(self._group)
        _running.discard(self)


def _with_token(arguments: dict[str, Any]) -> tuple[dict[str, Any], Credentials]:
    """The servers' arguments with their token, and the credentials of their clients.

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


def _arguments_of(part: int, parts: int, replicas: int, shared: dict[str, Any]) -> dict[str, Any]:
    ports = {
        name: port + part
        for name in _PORT_ARGUMENTS
        if type(port := shared.get(name)) is int and port > 0
    }
    return {**shared, **ports, "part": f"{part}/{parts}", "replicas": replicas}


def _sendable(value: Any) -> Any:
    """Lists iterators, such as that of `Path.glob`, which can be neither pickled nor used twice."""
    if isinstance(value, Mapping):
        return {key: _sendable(item) for key, item in value.items()}
    if hasattr(value, "read"):
        raise ConfigError("An open file can be read only by shardwire.open; give its path here.")
    return list(value) if isinstance(value, Iterator) else value


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()  # each new cluster counts jobs from 1


def _on_one_machine() -> bool:
    """A lone node that this process did not start may be the head of a cluster that will grow."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    addresses = [node["NodeManagerAddress"] for node in nodes if node["Alive"]]
    own_node = getattr(ray._private.worker, "_global_node", None)
    return len(set(addresses)) == 1 and (len(addresses) > 1 or getattr(own_node, "head", False))
