"""Decides which shards a server holds, from nothing but its own arguments.

The cluster is imagined to grow one server at a time, each newcomer taking its fair share of copies
from whoever has most. So loads differ by one shard at most, and going from N to N + 1 servers moves
only the copies that the new server needs. Servers of different releases must agree on every step.
"""

import heapq
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from shardwire_core.errors import ConfigError
from shardwire_server.config.paths import is_address, open_ended

MAX_PARTS = 4096


@dataclass(frozen=True)
class Placement:
    """This server is number `part` of `parts`, and each shard is on `replicas` of them."""

    part: int = 0
    parts: int = 1
    replicas: int = 1
    present_only: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.part < self.parts <= MAX_PARTS:
            raise ConfigError(
                f"The part {self.part}/{self.parts} does not exist: in I/N, I counts from 0 to "
                f"N - 1, and N is at most {MAX_PARTS:,}."
            )
        if type(self.replicas) is not int or self.replicas < 1:
            raise ConfigError(f"replicas must be an integer from 1 up, not {self.replicas!r}.")
        if self.replicas > self.parts:
            raise ConfigError(
                f"{self.replicas} replicas need at least as many servers, but the part is "
                f"{self.part}/{self.parts}; give each server its own part I/N."
            )

    @classmethod
    def parse(cls, part: str | None, replicas: int = 1, present_only: bool = False) -> "Placement":
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", "0/1" if part is None else str(part))
        if not match:
            raise ConfigError(f"A part is written I/N, such as 0/3, not {part!r}.")
        return cls(int(match[1]), int(match[2]), replicas, present_only)

    def check(self, paths: Sequence[str], folder: str) -> None:
        """Refuses paths that `present_only` cannot divide among hosts."""
        if self.present_only and any(is_address(path.strip()) for path in paths):
            raise ConfigError("Every host sees all of a store, so divide it with a part I/N.")
        if self.present_only and (item := open_ended(paths, folder)):
            raise ConfigError(
                f"To take only the shards that are present, name them all as name@N or in a "
                f"list; {item} finds only this host's, and would hide a missing host."
            )

    def held(self, dataset: str, paths: Sequence[str]) -> list[int]:
        """Returns the numbers of this server's shards, in no order."""
        shards = place(dataset, len(paths), self.parts, self.replicas)[self.part]
        return [at for at in shards if not self.present_only or os.path.lexists(paths[at])]


def place(dataset: str, shards: int, servers: int, replicas: int) -> list[list[int]]:
    """Returns the shards of each server."""
    # Keyed by the dataset, so that those with few shards do not all land on the first servers.
    seeds = itertools.count()

    def draw(bound: int) -> int:
        return xxhash.xxh3_64_intdigest(dataset.encode(), next(seeds)) % bound

    holdings = [list(range(shards)) for _ in range(replicas)]
    fullest = [(-shards, draw(1 << 32), server) for server in range(replicas)]
    heapq.heapify(fullest)
    for newcomer in range(replicas, servers):
        share = (shards * replicas + draw(newcomer + 1)) // (newcomer + 1)  # rounded by lot
        taken: dict[int, None] = {}
        while len(taken) < min(share, -fullest[0][0]):
            giver = holdings[fullest[0][2]]
            while giver[at := draw(len(giver))] in taken:
                pass
            taken[giver[at]] = None
            giver[at] = giver[-1]
            giver.pop()
            heapq.heapreplace(fullest, (-len(giver), draw(1 << 32), fullest[0][2]))
        holdings.append(list(taken))
        heapq.heappush(fullest, (-len(taken), draw(1 << 32), newcomer))
    return holdings
