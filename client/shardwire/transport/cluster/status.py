"""Keeps what is known about each replica, and decides when to probe it. No I/O and no clock."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from shardwire.transport.call import CredentialsError
from shardwire.transport.cluster import routing
from shardwire_core.arrays import Ints, Mask
from shardwire_core.backoff import Backoff

# How often to look for changes that no failure reveals, such as more servers behind a name...
CALM_SECONDS = 30.0
# ...and how often to look up names while records have no holder, or just after a server failed.
_URGENT_SECONDS = 0.5
# As a failure ages, look-ups are this share of its age apart: every worker of a job makes them.
_LOOK_UP_SHARE = 0.25


@dataclass(eq=False, kw_only=True)
class Status:
    """What is known of a replica. Masks are replaced and never changed, so reads need no lock."""

    held: Mask
    # Shards for which it has other data. It is asked for them last, and then says what is wrong.
    changed: Mask
    listed_at: float = 0.0  # unless it has been there from the start
    probed_at: float = 0.0
    next_probe: float = 0.0
    lacked_at: float | None = None  # when its last probe ended, if that found no such dataset
    down_since: float | None = None
    dormant: bool = False  # its name no longer lists it and others cover it, so it is not probed
    reason: str = "not asked yet"
    refusal: CredentialsError | None = None  # if that is the reason
    pace: routing.Pace = field(default_factory=routing.Pace)
    backoff: Backoff = field(default_factory=Backoff)

    def mark_down(self, reason: str, now: float) -> None:
        self.reason = reason
        if self.down_since is None:
            self.down_since, self.next_probe = now, now + self.backoff.next()

    def mark_changed(self, shards: int | slice) -> None:
        """Notes that its copies of these shards are no longer the source's."""
        held, changed = self.held.copy(), self.changed.copy()
        changed[shards] |= held[shards]
        held[shards] = False
        self.held, self.changed = held, changed

    def mark_held(self, shards: Ints) -> None:
        """Notes that it has given records of these shards, and so has the source's copies."""
        if self.changed[shards].any():
            held, changed = self.held.copy(), self.changed.copy()
            held[shards], changed[shards] = True, False
            self.held, self.changed, self.lacked_at = held, changed, None


_S = TypeVar("_S", bound=Status)


def probes_due(replicas: Iterable[_S], now: float, stranded: bool) -> tuple[list[_S], float]:
    """Returns the replicas to probe now, and the seconds to leave between look-ups of names.

    `stranded` means that some shard has no holder, so any server may have taken it over.
    """
    chosen, interval = [], 0.0 if stranded else CALM_SECONDS
    for each in replicas:
        if each.down_since is not None:
            # An address that never held anything may be the other family of the same host.
            if each.held.any():
                interval = min(interval, (now - each.down_since) * _LOOK_UP_SHARE)
            due = now >= each.next_probe and not each.dormant
        elif stranded:
            due = now - each.probed_at > (1 if each.lacked_at else 2) * _URGENT_SECONDS
        else:
            due = now - each.probed_at > CALM_SECONDS and bool(
                each.changed.any() or not each.held.any()
            )
        if due:
            chosen.append(each)
    return chosen, max(interval, _URGENT_SECONDS)


def may_return(replicas: Collection[Status], shard: int, now: float, timeout: float) -> bool:
    """Says whether one of the replicas may yet serve the shard.

    That is one that has it and has been down for less than `timeout`, one that lacked the dataset
    a while ago and may have been given it since, or a new one that has yet to be probed.
    """
    if any(each.listed_at and not (each.probed_at or each.dormant) for each in replicas):
        return True
    down = (each.down_since for each in replicas if each.held[shard] or each.changed[shard])
    return any(since is not None and now - since < timeout for since in down) or any(
        now - each.lacked_at > _URGENT_SECONDS for each in replicas if each.lacked_at
    )


def is_covered(replica: Status, replicas: Iterable[Status]) -> bool:
    """Says whether a replica is down, and those that are up answer for all of its shards."""
    up = [each.held | each.changed for each in replicas if each.down_since is None]
    owners = routing.assign(np.flatnonzero(replica.held | replica.changed), up)
    return replica.down_since is not None and bool((owners >= 0).all())


def is_replaced(replica: Status, replicas: Iterable[Status], now: float, timeout: float) -> bool:
    """Says whether a replica that its name no longer lists is not expected back.

    Until newer servers cover it, it may just be restarting, with the only sound copy of a record.
    """
    if replica.down_since is not None and now - replica.down_since < timeout:
        seen_at = max(replica.listed_at, replica.pace.measured_at)
        replicas = [each for each in replicas if each.listed_at > seen_at]
    return is_covered(replica, replicas)
