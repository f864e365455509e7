"""Draws a cluster and all that will go wrong with it, before anything runs.

So a server's state is a function of time, which the network and the oracle both look up.
"""

import math
from dataclasses import dataclass, field, replace

from shardwire_server.config.placement import Placement, place
from simulation.data import DAMAGED, NAME, SHARDS

PORT = 7470
# What each kind of fault does to a server while it lasts.
KINDS = {
    "kill": "down",
    "move to another address": "down",
    "freeze": "silent",
    "partition": "silent",
    "slow replica": "slow",
    "flipped bits": "flips",
    "reset connections": "resets",
    "hung store": "loading",
    "failing store": "failing",
    "damaged records": "serving",
    "restart with other data": "serving",
    "restart with one other shard": "serving",
    "restart without the dataset": "serving",
    "restart with another part": "serving",
    "refused token": "refusing",
}
_COPIES = {
    "restart with other data": "other",
    "restart with one other shard": "other shard",
    "restart without the dataset": "none",
}
# Servers, and how many hold each shard.
_CLUSTERS = [(1, 1), (2, 1), (2, 2), (2, 2), (3, 2), (3, 2), (3, 3), (4, 2)]


@dataclass(eq=False)
class Fault:
    kind: str
    met: bool = False  # by a call


@dataclass(frozen=True)
class Phase:
    """A stretch of time in which a server stays the same."""

    start: float
    end: float
    address: str
    placement: Placement
    state: str = "serving"
    copy: str = "good"
    strength: float = 0  # from 0 to 1: a share of calls, or seconds
    fault: Fault | None = None


@dataclass
class Server:
    shards: frozenset[int]
    phases: list[Phase] = field(default_factory=list)

    def at(self, now):
        return next(phase for phase in self.phases if now < phase.end)

    def troubles(self, start, end):
        return [p for p in self.phases if p.fault and p.start <= end and start <= p.end]

    def _add(self, start, seconds, **changes):
        """Cuts a phase out of the last one, which is calm and has no end. Returns its end."""
        calm, end = self.phases.pop(), start + seconds
        if start > calm.start:
            self.phases.append(replace(calm, end=start))
        self.phases += [replace(calm, start=start, end=end, **changes), replace(calm, start=end)]
        return end

    def suffer(self, fault, start, seconds, rng):
        kind, last = fault.kind, self.phases[-1]
        start, changes = max(start, last.start), {"copy": _COPIES.get(kind, "good")}
        if kind == "damaged records":
            changes["copy"] = rng.choice(list(DAMAGED))
        elif kind == "restart with another part":
            own = last.placement
            changes["placement"] = replace(own, part=(own.part + 1) % own.parts)
        if restarts := kind.startswith("restart"):
            start = self._add(start, rng.uniform(0.01, 1), state="down", fault=fault)
        strength = min(1, rng.uniform(0.05, 1.2))
        end = self._add(
            start, seconds, state=KINDS[kind], strength=strength, fault=fault, **changes
        )
        if restarts:
            self._add(end, rng.uniform(0.01, 1), state="down", fault=fault)
        if kind == "move to another address":
            address = f"127.0.{len(self.phases)}.{last.placement.part + 1}:{PORT}"
            self.phases[-1] = replace(self.phases[-1], address=address)


@dataclass
class Scenario:
    servers: list[Server]
    faults: list[Fault]
    suffix: str  # of the files, which says whether records are compressed
    by_name: bool  # whether one name stands for all servers
    direct: bool
    timeout: float
    forgives_damage: bool

    @property
    def calm_from(self):
        return max(server.phases[-1].start for server in self.servers)


def calm_cluster(parts, replicas):
    servers = []
    for part, shards in enumerate(place(NAME, SHARDS, parts, replicas)):
        calm = Phase(0, math.inf, f"127.0.0.{part + 1}:{PORT}", Placement(part, parts, replicas))
        servers.append(Server(frozenset(shards), [calm]))
    return servers


def draw(rng, now):
    parts, replicas = rng.choice(_CLUSTERS)
    servers = calm_cluster(parts, replicas)
    suffix, by_name = rng.choice(["bag", "bagz", "bagz"]), rng.random() < 0.4
    timeout = rng.choice([1, 3, 6, 12])
    impossible = {
        "damaged records": suffix == "bag",  # nothing can tell that a plain record has changed
        "move to another address": not by_name,
        "restart with another part": parts == replicas,
    }
    kinds = [kind for kind in KINDS if not impossible.get(kind)]
    faults, start = [], now + 1
    if replicas > 1 and rng.random() < 0.2:  # the client connects without having seen this one
        faults.append(Fault("kill"))
        rng.choice(servers).suffer(faults[-1], 0, now + rng.uniform(1, 8), rng)
    # Where a single server suffers, and the others have its shards, no error is ever allowed.
    victims = servers if rng.random() < 0.7 else rng.sample(servers, 1)
    for _ in range(rng.randint(4, 12)):
        kind, start = rng.choice(kinds), start + rng.expovariate(1 / 2)
        seconds = math.exp(rng.uniform(math.log(0.2), math.log(timeout + 12)))
        faults.append(Fault(kind))
        for server in rng.sample(victims, len(victims) if rng.random() < 0.15 else 1):
            server.suffer(faults[-1], start, seconds, rng)
    direct, forgives = rng.random() < 0.5, rng.random() < 0.2
    return Scenario(servers, faults, suffix, by_name, direct, timeout, forgives)
