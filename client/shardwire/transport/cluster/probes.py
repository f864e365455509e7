"""Keeps this process's list of a dataset's replicas current, by probes and look-ups of names.

A replica that fails is left alone until it answers a describe call again. Those calls run in the
background and are started by fetches, so an idle source has no threads.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardwire.transport.cluster.assembly import compare
from shardwire.transport.cluster.status import Status, is_replaced, probes_due
from shardwire.transport.endpoints import Address, is_name
from shardwire.transport.failures import CredentialsError, lacks_dataset
from shardwire.transport.link import Link, LinkOptions
from shardwire.transport.lookup import look_up
from shardwire_core.arrays import Mask
from shardwire_core.errors import ShardwireError
from shardwire_core.threads import submit, to_server
from shardwire_protos.description import Description

_PROBE_DEADLINE_SECONDS = 5.0

_log = logging.getLogger("shardwire")


@dataclass(eq=False)
class Replica(Status):
    address: Address
    link: Link

    def mark_down(self, reason: str, now: float) -> None:
        if self.down_since is None:
            _log.info("%s is down: %s", self.address, reason)
        super().mark_down(reason, now)


class Prober:
    """`lock` guards `replicas` and the status of each, and is notified when a probe has ended."""

    def __init__(
        self,
        endpoints: Sequence[str],
        options: LinkOptions,
        description: Description,
        holdings: Mapping[Address, Mask],
    ) -> None:
        self.description, self._options = description, options
        self.lock = threading.Condition()
        self.replicas: dict[str, Replica] = {}
        self._names = [endpoint for endpoint in endpoints if is_name(endpoint)]
        self._running: set[Replica | str] = set()
        self._looked_up_at = now = time.monotonic()
        for address, held in holdings.items():
            if held.any():
                self.replicas[address.numeric] = Replica(
                    address,
                    Link(address, options),
                    held=held,
                    changed=np.zeros_like(held),
                    probed_at=now,
                )
            else:
                self._add(address)
        for endpoint in endpoints:
            if not is_name(endpoint):
                self._add(Address(endpoint, endpoint))

    def start_due(self, now: float, stranded: bool = False) -> None:
        """Starts the probes and look-ups that are due. The caller holds the lock."""
        due, look_up_interval = probes_due(self.replicas.values(), now, stranded)
        for replica in due:
            self._start(replica, partial(self._probe, replica))
        if now - self._looked_up_at > look_up_interval:
            self._looked_up_at = now
            for name in self._names:
                self._start(name, partial(self._look_up, name))

    def _add(self, address: Address) -> None:
        """Lists an address if it is new, as down until a probe has found what it holds."""
        if address.numeric not in self.replicas:
            nothing = np.zeros(len(self.description.shard_map), np.bool_)
            link = Link(address, self._options)
            self.replicas[address.numeric] = Replica(
                address, link, held=nothing, changed=nothing, down_since=time.monotonic()
            )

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
        except ShardwireError:
            return  # the addresses that are known may still work
        with self.lock:
            for address in addresses:
                self._add(address)
            for numeric, replica in list(self.replicas.items()):
                gone = replica.address.endpoint == name and replica.address not in addresses
                # Until it is replaced it stays, so that errors can say who is missing.
                if gone and is_replaced(replica, self.replicas.values()):
                    del self.replicas[numeric]
                    submit(to_server(numeric), replica.link.close)
