"""Keeps this process's list of a dataset's replicas, and tells a fetch which of them to ask.

A replica that fails is left alone until it answers a describe call again. Those probes and the
look-ups of names run in the background and are started by fetches, so an idle source has no thread.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwire.transport.call import CredentialsError, lacks_dataset
from shardwire.transport.cluster import routing, status
from shardwire.transport.cluster.assembly import compare
from shardwire.transport.endpoints import Address, is_name
from shardwire.transport.link import Link, LinkOptions
from shardwire.transport.lookup import look_up
from shardwire_core.arrays import Bytes, Ints, any_of, distinct
from shardwire_core.errors import AuthError, ShardwireError, list_some
from shardwire_core.threads import submit, to_server
from shardwire_protos.description import Description

_PROBE_DEADLINE_SECONDS = 5.0
# Before a record is given up, names must have been looked up this lately: a server may have come.
_FRESH_NAMES_SECONDS = 1.0
# While a server keeps a fetch waiting, they are looked up this often for the same reason.
_LATE_NAMES_SECONDS = 3.0
_NO_SHARDS = np.zeros(1, np.uint8)

_log = logging.getLogger("shardwire")


@dataclass(eq=False)
class Replica(status.Status):
    address: Address
    link: Link

    def mark_down(self, reason: str, now: float) -> None:
        if self.down_since is None:
            _log.info("%s is down: %s", self.address, reason)
        super().mark_down(reason, now)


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
    """Tracks replicas under `lock`, which is notified when a probe has ended.

    `holdings` has a bit for each shard that a server held at `connect`, so no worker asks again.
    """

    def __init__(
        self,
        endpoints: Sequence[str],
        options: LinkOptions,
        description: Description,
        holdings: Mapping[Address, Bytes],
        timeout: float,
    ) -> None:
        self.description, self._options, self._timeout = description, options, timeout
        self.lock, self._rng = threading.Condition(), random.Random()
        self._by_address: dict[str, Replica] = {}
        self._all = self._by_address.values()
        self._names = [endpoint for endpoint in endpoints if is_name(endpoint)]
        self._unresolved: dict[str, str] = {}  # why the last look-up of a name failed
        self._running: set[Replica | str] = set()
        self._looked_up_at = self._resolved_at = now = time.monotonic()
        self._hedges = routing.HedgeBudget(now)
        for address, bits in holdings.items():
            self._add(address, bits)
        for endpoint in endpoints:
            if not is_name(endpoint):
                self._add(Address(endpoint, endpoint))

    def route(self, shards: Ints, excluded: Collection[Replica]) -> Route:
        with self.lock:
            now = time.monotonic()
            self._start_due(now)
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

    def late_after(self, size: int) -> float:
        """Says after how long a fetch of about `size` bytes is to be hedged."""
        with self.lock:
            self._hedges.earn()
            return routing.late_after([r.pace for r in self._all], size)

    def has_others(self, replica: Replica, shards: Ints) -> bool:
        """Says whether others may have all these shards, now or before `replica` has answered."""
        with self.lock:
            self._start_due(time.monotonic())
            others = [r for r in self._all if r != replica]
        holdings = [r.held for r in others] + [r.changed for r in others]
        return bool(others) and routing.assign(shards, holdings).min() >= 0

    def may_hedge(self) -> bool:
        with self.lock:
            return self._hedges.spend(time.monotonic())

    def count(self, replica: Replica, running: int = 0, overdue: int = 0) -> None:
        with self.lock:
            replica.pace.running += running
            replica.pace.overdue += overdue

    def note_answer(self, replica: Replica, started: float, shards: Ints, size: int) -> None:
        now = time.monotonic()
        with self.lock:
            others = (r.pace for r in self._all if r != replica and r.down_since is None)
            replica.pace.record(now - started, size, now, others)
            replica.backoff.reset()
            replica.mark_held(shards)

    def may_return(self, shard: int, excluded: Collection[Replica]) -> bool:
        with self.lock:
            others = [r for r in self._all if r not in excluded]
            now = time.monotonic()
            stale = bool(self._names) and now - self._resolved_at > _FRESH_NAMES_SECONDS
            return stale or status.may_return(others, shard, now, self._timeout)

    def look_around(self) -> None:
        with self.lock:
            self._start_look_ups(time.monotonic(), _LATE_NAMES_SECONDS)

    def has_holder_down(self, shard: int, excluded: Collection[Replica]) -> bool:
        with self.lock:
            others = (r for r in self._all if r not in excluded and not r.dormant)
            return any(r.down_since is not None and r.held[shard] for r in others)

    def wait_for_probes(self, shards: Ints, seconds: float, since: float) -> bool:
        """Looks for holders, and returns whether every server has been probed since that moment.

        Raises AuthError if one that held any of the shards now refuses this client.
        """
        with self.lock:
            self._start_due(time.monotonic(), stranded=True)
            self.lock.wait(seconds)
            for replica in self._all:
                if replica.refusal and replica.probed_at >= since and replica.held[shards].any():
                    raise AuthError(replica.reason, reason=replica.refusal.reason)
            return all(r.probed_at >= since or r.dormant for r in self._all)

    def explain(self, shards: Ints) -> str:
        """Says why nobody can be asked for these shards."""
        with self.lock:
            replicas, unresolved = list(self._all), list(self._unresolved.items())
        down = [r for r in replicas if r.down_since is not None]
        culprits = [r for r in down if r.refusal or r.held[shards].any()] or down
        files = list_some(self.description.shard_map.names[shard] for shard in shards)
        if not culprits:
            return f"none of {list_some(str(r.address) for r in replicas)} holds {files}"
        silent = [*((r.address, r.reason) for r in culprits), *unresolved]
        reasons = list_some(f"{where} ({reason})" for where, reason in silent)
        return f"no answer from {reasons}, and no other server holds {files}"

    def close(self) -> None:
        for replica in list(self._all):
            replica.link.close()

    def _start_due(self, now: float, stranded: bool = False) -> None:
        """Starts the probes and look-ups that are due. The caller holds the lock."""
        due, look_up_interval = status.probes_due(self._all, now, stranded)
        for replica in due:
            self._start(replica, partial(self._probe, replica))
        self._start_look_ups(now, look_up_interval)

    def _start_look_ups(self, now: float, interval: float) -> None:
        if now - self._looked_up_at > interval:
            self._looked_up_at = now
            for name in self._names:
                self._start(name, partial(self._look_up, name))

    def _add(self, address: Address, bits: Bytes = _NO_SHARDS) -> None:
        """Lists a server. One without shards is down until a probe has found what it holds."""
        if bits.any() or address.numeric not in self._by_address:
            held = np.unpackbits(bits, count=len(self.description.shard_map)).view(np.bool_)
            link, now = Link(address, self._options), time.monotonic()
            replica = Replica(address, link, held=held, changed=np.zeros_like(held))
            replica.down_since, replica.probed_at = (None, now) if bits.any() else (now, 0.0)
            replica.listed_at = 0.0 if bits.any() else now
            self._by_address[address.numeric] = replica

    def _start(self, key: Replica | str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                with self.lock:
                    self._running.discard(key)
                    self.lock.notify_all()

        if key not in self._running:
            self._running.add(key)
            submit(to_server(key if isinstance(key, str) else key.address.numeric), run)

    def _probe(self, replica: Replica) -> None:
        ours, started = self.description, time.monotonic()
        try:
            [theirs] = replica.link.grpc.describe(ours.name, _PROBE_DEADLINE_SECONDS)
            (held, changed), lacks = compare(ours, theirs), False
        except ShardwireError as error:
            if not lacks_dataset(error):
                self._note_down(replica, error, started)
                return
            # It has retired the dataset, has yet to be given it, or could not open it.
            held, changed, lacks = np.zeros_like(replica.held), replica.held | replica.changed, True
        with self.lock:
            if (changed & ~replica.changed).any():
                _log.warning("%s now has other data for %r.", replica.address, ours.name)
            replica.held, replica.changed = held, changed
            replica.down_since, replica.probed_at, replica.refusal = None, started, None
            replica.lacked_at = time.monotonic() if lacks else None

    def _note_down(self, replica: Replica, error: ShardwireError, probed_at: float) -> None:
        with self.lock:
            replica.mark_down(str(error), now := time.monotonic())
            replica.probed_at, replica.lacked_at = probed_at, None
            replica.next_probe = now + replica.backoff.next()
            replica.refusal = error.replace() if isinstance(error, CredentialsError) else None

    def _look_up(self, name: str) -> None:
        try:
            addresses = look_up(name)
        except ShardwireError as error:
            with self.lock:
                self._resolved_at, self._unresolved[name] = time.monotonic(), str(error)
            return  # the addresses that are known may still work
        with self.lock:
            self._unresolved.pop(name, None)
            self._resolved_at = now = time.monotonic()
            for address in addresses:
                self._add(address)
            for numeric, replica in list(self._by_address.items()):
                if not replica.address.behind(name):
                    continue
                gone = replica.address not in addresses
                replica.dormant = gone and status.is_covered(replica, self._all)
                # Until it is replaced it stays, so that errors can say who is missing.
                if gone and status.is_replaced(replica, self._all, now, self._timeout):
                    del self._by_address[numeric]
                    submit(to_server(numeric), replica.link.close)
            for replica in self._all:
                if replica.listed_at >= now:
                    self._start(replica, partial(self._probe, replica))
