"""Tells a fetch which replicas to ask for its records, or why there are none."""

import random
import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from shardwire.transport.cluster import routing, status
from shardwire.transport.cluster.probes import Prober, Replica
from shardwire_core.arrays import Ints, any_of, distinct
from shardwire_core.errors import AuthError, list_some


class Route(NamedTuple):
    """`owners` says whom to ask for each record, or -1. It is None if one replica has them all."""

    replicas: list[Replica]
    owners: Ints | None

    @property
    def complete(self) -> bool:
        return self.owners is None or not any_of(self.owners < 0)

    @property
    def asked(self) -> set[Replica]:
        if self.owners is None:
            return set(self.replicas)
        return {self.replicas[at] for at in distinct(self.owners, len(self.replicas))}


class Replicas:
    """The replicas of one dataset, in this process. Hold `lock` to change the status of one."""

    def __init__(self, prober: Prober) -> None:
        self.description, self.lock = prober.description, prober.lock
        self._prober, self._all = prober, prober.replicas.values()
        self._rng = random.Random()
        self._hedges = routing.HedgeBudget(time.monotonic())

    def route(self, shards: Ints, excluded: Collection[Replica]) -> Route:
        with self.lock:
            now = time.monotonic()
            self._prober.start_due(now)
            up = [r for r in self._all if r.down_since is None and r not in excluded]
            if len(up) > 1:
                up = [up[at] for at in routing.preference([r.pace for r in up], now, self._rng)]
        if up and not any_of(~up[0].held[shards]):
            return Route(up[:1], None)
        owners = routing.assign(shards, [r.held for r in up] + [r.changed for r in up])
        return Route(up, np.where(owners < len(up), owners, owners - len(up)))

    def up(self) -> list[Replica]:
        with self.lock:
            return [replica for replica in self._all if replica.down_since is None]

    def late_after(self, replica: Replica, shards: Ints, size: int) -> float | None:
        """Says when to hedge a fetch from `replica`, or None if no others hold all its shards."""
        with self.lock:
            self._hedges.earn()
            # Also those that are down, since they may be back before the answer is.
            others = [r for r in self._all if r != replica]
        if not others or routing.assign(shards, [r.held for r in others]).min() < 0:
            return None
        return routing.late_after([r.pace for r in (replica, *others)], size)

    def may_hedge(self) -> bool:
        with self.lock:
            return self._hedges.spend(time.monotonic())

    def count(self, replica: Replica, running: int = 0, overdue: int = 0) -> None:
        with self.lock:
            replica.pace.running += running
            replica.pace.overdue += overdue

    def may_return(self, shard: int, excluded: Collection[Replica], timeout: float) -> bool:
        with self.lock:
            others = [r for r in self._all if r not in excluded]
            return status.may_return(others, shard, time.monotonic(), timeout)

    def wait_for_probes(self, shards: Ints, seconds: float, since: float) -> bool:
        """Looks for holders, and returns whether every server has been probed since that moment.

        Raises AuthError if one that held any of the shards now refuses this client.
        """
        with self.lock:
            self._prober.start_due(time.monotonic(), stranded=True)
            self.lock.wait(seconds)
            for replica in self._all:
                if replica.refusal and replica.probed_at >= since and replica.held[shards].any():
                    raise AuthError(replica.reason, reason=replica.refusal.reason)
            return all(r.probed_at >= since for r in self._all)

    def explain(self, shards: Ints) -> str:
        """Says why nobody can be asked for these shards."""
        with self.lock:
            replicas = list(self._all)
        down = [r for r in replicas if r.down_since is not None]
        culprits = [r for r in down if r.refusal or r.held[shards].any()] or down
        files = list_some(self.description.shard_map.names[shard] for shard in shards)
        if not culprits:
            return f"none of {list_some(str(r.address) for r in replicas)} holds {files}"
        reasons = list_some(f"{r.address} ({r.reason})" for r in culprits)
        return f"no answer from {reasons}, and no other server holds {files}"

    def close(self) -> None:
        for replica in list(self._all):
            replica.link.close()
