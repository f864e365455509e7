"""Places servers' actors on a Ray cluster, finds where they are, and removes them.

Each actor has a bundle of one placement group. A bundle stays on its node while that lives, so Ray
restarts an actor in place, and moves it only when the node is lost.
"""

import contextlib
import logging
import os
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardwire.entry import connect
from shardwire.ray.actor import ServerSpec, ShardwireServer
from shardwire.sources.source import Source
from shardwire.transport.credentials import Credentials
from shardwire_core.errors import ConfigError, UnavailableError

# An actor that takes longer to name its endpoint is being restarted.
_ANSWER_SECONDS = 1.0
# Longer than a server's own grace for running calls.
_STOP_SECONDS = 20.0

_log = logging.getLogger("shardwire")
# Ray ends an actor when its last handle is dropped, but sources hold only endpoints.
_running: set["Servers"] = set()


class Servers:
    """Servers on a Ray cluster. They run until `close`, or until the driver ends.

    A server that dies comes back at the same endpoint, unless another program holds its port for
    15 s. Those of a lost node move to new endpoints, which only a new `connect` learns.
    """

    def __init__(
        self,
        specs: list[ServerSpec],
        access: Credentials,
        resources: dict[str, float],
        timeout: float,
    ) -> None:
        self._owner, self._job = os.getpid(), _job()
        self._access = access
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
        except BaseException:
            self._remove()
            raise
        if specs[0].arguments["replicas"] > 1:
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
        """Calls `shardwire.connect` with the current endpoints and the servers' token.

        Without TLS, a random token is sent in clear text, and one of your own needs `tls=False`.
        """
        access = self._access
        if arguments.get("token") is None and arguments.get("token_file") is None:
            arguments |= {"token": access.given_token, "token_file": access.token_file}
        if arguments.get("tls") is None:
            arguments["tls"] = access.given_tls
        return connect.connect(self.endpoints, dataset, **arguments)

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
        calls = [actor.endpoints.remote() for actor in self._actors]
        answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
        up = []
        for part, call in enumerate(calls):
            with contextlib.suppress(RayError):
                if call in answered and (endpoints := ray.get(call)):
                    self._endpoints[part] = endpoints
                    up.append(self._actors[part])
        return up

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

    def _warn_of_shared_nodes(self) -> None:
        nodes = set(placement_group_table(self._group)["bundles_to_node_id"].values())
        if 1 < len(nodes) < len(self._actors):
            _log.warning(
                "%d servers share %d nodes, so one node may hold every replica of a shard; "
                "start at most one server a node.",
                len(self._actors),
                len(nodes),
            )

    def _owns_actors(self) -> bool:
        """False once closed, in a forked child, and after Ray was shut down."""
        here = self in _running and os.getpid() == self._owner
        return here and ray.is_initialized() and _job() == self._job

    def _remove(self) -> None:
        if self._owns_actors():
            for actor in self._actors:
                ray.kill(actor)
            remove_placement_group(self._group)
        _running.discard(self)


def _job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()  # each new cluster counts jobs from 1
