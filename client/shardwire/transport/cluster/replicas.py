"""What this process knows about a dataset's servers: who holds what, who is up, and how fast.

A replica that fails is left alone until it answers a describe call again. Those calls, and name
look-ups, run in the background and are started by fetches, so an idle source has no threads.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwire.transport.cluster import routing
from shardwire.transport.cluster.assembly import compare
from shardwire.transport.failures import CredentialsError
from shardwire.transport.link import Link, LinkOptions
from shardwire.transport.lookup import Address, is_name, look_up
from shardwire_core.arrays import Ints, Mask, any_of, distinct
from shardwire_core.backoff import Backoff
from shardwire_core.errors import AuthError, ConfigError, ShardwireError, list_some
from shardwire_core.threads import in_turn, to_server
from shardwire_protos.description import Description

_PROBE_DEADLINE_SECONDS = 5.0
# How often to look for changes that no failure reveals, such as more servers behind a name...
_CALM_SECONDS = 30.0
# ...and how often to look up names while records have no holder, or just after a server failed.
_URGENT_SECONDS = 0.5
# As a failure ages, look-ups are this share of its age apart: every worker of a job makes them.
_LOOK_UP_SHARE = 0.25

_log = logging.getLogger("shardwire")


@dataclass(eq=False)
class Replica:
    address: Address
    link: Link
    held: Mask
    # Shards for which it has other data. It is asked for them last, and then says what is wrong.
    changed: Mask
    lacked_at: float | None = None  # when its last probe ended, if that found no such dataset
    down_since: float | None = None
    reason: str = "not asked yet"
    refusal: CredentialsError | None = None  # if that is the reason
    pace: routing.Pace = field(default_factory=routing.Pace)
    backoff: Backoff = field(default_factory=Backoff)
    probed_at: float = field(default_factory=time.monotonic)
    next_probe: float = 0.0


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
    def __init__(
        self,
        endpoints: Sequence[str],
        link_options: LinkOptions,
        description: Description,
        holdings: Mapping[Address, Mask],
    ) -> None:
        self._link_options = link_options
        self._description = description
        self._names = [endpoint for endpoint in endpoints if is_name(endpoint)]
        self._changes = threading.Condition()
        self._rng = random.Random()
        self._hedges = routing.HedgeBudget(time.monotonic())
        self._replicas: dict[str, Replica] = {}
        self._probing: set[Replica | str] = set()
        self._looked_up_at = time.monotonic()
        for address, held in holdings.items():
            if held.any():
                link = Link(address, link_options)
                self._replicas[address.numeric] = Replica(address, link, held, np.zeros_like(held))
            else:
                self._add(address)
        for endpoint in endpoints:
            if not is_name(endpoint):
                self._add(Address(endpoint, endpoint))

    def route(self, shards: Ints, excluded: Collection[Replica]) -> Route:
        with self._changes:
            now = time.monotonic()
            self._start_probes(now)
            up = [r for r in self._replicas.values() if r.down_since is None and r not in excluded]
            if len(up) > 1:
                up = [up[at] for at in routing.preference([r.pace for r in up], now, self._rng)]
        if up and not any_of(~up[0].held[shards]):
            return Route(up[:1], None)
        holdings = [r.held for r in up] + [r.changed for r in up]
        owners = routing.assign(shards, holdings)
        return Route(up, np.where(owners < len(up), owners, owners - len(up)))

    def late_after(self, replica: Replica, shards: Ints, size: int) -> float | None:
        """When to hedge a fetch from `replica`, or None if no others hold all its shards."""
        with self._changes:
            self._hedges.earn()
            # Also those that are down, since they may be back before the answer is.
            others = [r for r in self._replicas.values() if r != replica]
        if not others or routing.assign(shards, [r.held for r in others]).min() < 0:
            return None
        return routing.late_after([r.pace for r in (replica, *others)], size)

    def may_hedge(self) -> bool:
        with self._changes:
            return self._hedges.spend(time.monotonic())

    def count(self, replica: Replica, running: int = 0, overdue: int = 0) -> None:
        with self._changes:
            replica.pace.running += running
            replica.pace.overdue += overdue

    def answered(self, replica: Replica, seconds: float, size: int) -> None:
        with self._changes:
            replica.pace.record(seconds, size, time.monotonic())
            replica.backoff.reset()

    def failed(self, replica: Replica, reason: str) -> None:
        with self._changes:
            now = time.monotonic()
            replica.reason = reason
            if replica.down_since is None:
                _log.info("%s is down: %s", replica.address, reason)
                replica.down_since, replica.next_probe = now, now + replica.backoff.next()

    def doubt(self, replica: Replica, shard: int, error: Exception) -> None:
        """Notes that a replica's copy of a shard has changed."""
        with self._changes:
            if replica.held[shard]:
                _log.warning("%s", error)
                replica.held, replica.changed = replica.held.copy(), replica.changed.copy()
                replica.held[shard], replica.changed[shard] = False, True

    def doubt_all(self, replica: Replica) -> None:
        """Notes that a rollout has yet to reach a replica, or has retired the dataset there."""
        with self._changes:
            replica.changed = replica.held | replica.changed
            replica.held = np.zeros_like(replica.held)

    def may_return(self, shard: int, excluded: Collection[Replica], timeout: float) -> bool:
        """Whether another server with the shard is down, but not yet for `timeout` seconds, or
        one that had nothing may since have been given the dataset."""
        with self._changes:
            now = time.monotonic()
            others = [r for r in self._replicas.values() if r not in excluded]
            since = [r.down_since for r in others if r.held[shard] or r.changed[shard]]
            heard = [r.lacked_at for r in others if r.lacked_at]
        return any(at is not None and now - at < timeout for at in since) or any(
            now - at > _URGENT_SECONDS for at in heard
        )

    def wait_for_news(self, shards: Ints, seconds: float, since: float) -> bool:
        """Looks for holders. Returns whether every server has been probed since that moment.

        Raises AuthError if one that held any of the shards now refuses this client.
        """
        with self._changes:
            self._start_probes(time.monotonic(), stranded=True)
            self._changes.wait(seconds)
            for replica in self._replicas.values():
                if replica.refusal and replica.probed_at >= since and replica.held[shards].any():
                    raise AuthError(replica.reason, reason=replica.refusal.reason)
            return all(r.probed_at >= since for r in self._replicas.values())

    def explain(self, shards: Ints) -> str:
        """Says why nobody can be asked for these shards."""
        with self._changes:
            replicas = list(self._replicas.values())
        names = self._description.shard_map.names
        down = [r for r in replicas if r.down_since is not None]
        culprits = [r for r in down if r.refusal or r.held[shards].any()] or down
        files = list_some(names[shard] for shard in shards)
        if not culprits:
            return f"none of {list_some(str(r.address) for r in replicas)} holds {files}"
        reasons = list_some(f"{r.address} ({r.reason})" for r in culprits)
        return f"no answer from {reasons}, and no other server holds {files}"

    def close(self) -> None:
        for replica in list(self._replicas.values()):
            replica.link.close()

    def _add(self, address: Address) -> None:
        if address.numeric not in self._replicas:
            nothing = np.zeros(len(self._description.shard_map), np.bool_)
            link = Link(address, self._link_options)
            self._replicas[address.numeric] = Replica(
                address, link, nothing, nothing, down_since=time.monotonic(), probed_at=0.0
            )

    def _start_probes(self, now: float, stranded: bool = False) -> None:
        """`stranded` means that some shard has no holder, so any server may have taken it over."""
        look_up_after = 0.0 if stranded else _CALM_SECONDS
        for replica in self._replicas.values():
            if replica.down_since is not None:
                # An address that never held anything may be the other family of the same host.
                if replica.held.any():
                    look_up_after = min(look_up_after, (now - replica.down_since) * _LOOK_UP_SHARE)
                due = now >= replica.next_probe
            elif stranded:
                due = now - replica.probed_at > (1 if replica.lacked_at else 2) * _URGENT_SECONDS
            else:
                due = now - replica.probed_at > _CALM_SECONDS and bool(
                    replica.changed.any() or not replica.held.any()
                )
            if due:
                self._in_background(replica, partial(self._probe, replica))
        if now - self._looked_up_at > max(look_up_after, _URGENT_SECONDS):
            self._looked_up_at = now
            for name in self._names:
                self._in_background(name, partial(self._look_up, name))

    def _in_background(self, key: Replica | str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                with self._changes:
                    self._probing.discard(key)
                    self._changes.notify_all()

        if key not in self._probing:
            self._probing.add(key)
            in_turn(to_server(key if isinstance(key, str) else key.address.numeric), run)

    def _probe(self, replica: Replica) -> None:
        ours, started = self._description, time.monotonic()
        try:
            [theirs] = replica.link.grpc.describe(ours.name, _PROBE_DEADLINE_SECONDS)
            (held, changed), lacks = compare(ours, theirs), False
        except ConfigError:  # it has retired the dataset, or has yet to be given it
            held, changed, lacks = np.zeros_like(replica.held), replica.held | replica.changed, True
        except ShardwireError as error:
            with self._changes:
                self.failed(replica, str(error))
                replica.probed_at, replica.lacked_at = started, None
                replica.next_probe = time.monotonic() + replica.backoff.next()
                replica.refusal = error.replace() if isinstance(error, CredentialsError) else None
            return
        with self._changes:
            if (changed & ~replica.changed).any():
                _log.warning("%s now has other data for %r.", replica.address, ours.name)
            replica.held, replica.changed = held, changed
            replica.down_since, replica.probed_at, replica.refusal = None, started, None
            replica.lacked_at = time.monotonic() if lacks else None

    def _look_up(self, name: str) -> None:
        try:
            addresses = look_up(name)
        except ShardwireError:
            return  # the addresses that are known may still work
        with self._changes:
            for address in addresses:
                self._add(address)
            for numeric, replica in list(self._replicas.items()):
                gone = replica.address.endpoint == name and replica.address not in addresses
                if gone and replica.down_since is not None and self._replaced(replica):
                    del self._replicas[numeric]
                    in_turn(to_server(numeric), replica.link.close)

    def _replaced(self, replica: Replica) -> bool:
        """Until then it stays, so that errors can say who is missing."""
        up = [r.held | r.changed for r in self._replicas.values() if r.down_since is None]
        return bool(routing.assign(np.flatnonzero(replica.held), up).min(initial=0) >= 0)
