"""Finds this process's place among the data-parallel ranks.

A loader is often made before torch.distributed is initialised, so the answer is looked up late.
Spawned workers have no process group, so it is also looked up just before pickling. Until
there is a group, the launcher's RANK and WORLD_SIZE stand in for it.
"""

import os
from typing import Any

import torch.distributed as dist

from shardwire_core.arguments import checked_integer
from shardwire_core.errors import ConfigError


class Ranks:
    """Holds the rank and world size that were given, and takes the rest from the process group."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        self._rank = None if rank is None else checked_integer("rank", rank, least=0)
        self._world_size = (
            None if world_size is None else checked_integer("world_size", world_size, least=1)
        )
        self._group = group
        if self._world_size == 1 and self._rank is None:
            self._rank = 0
        self._check_range()

    def __getstate__(self) -> dict[str, Any]:
        self._look_up()
        return {**vars(self), "_group": None}

    def so_far(self) -> tuple[int, int]:
        """Returns rank and world size, with stand-ins until torch.distributed is initialised."""
        self._look_up()
        if self._rank is None and self._world_size is None:
            rank, world_size = _launched()
            return rank or 0, world_size
        rank = self._rank or 0
        return rank, self._world_size or rank + 1

    def for_reading(self) -> tuple[int, int]:
        """Returns rank and world size, and refuses stand-ins that would give the wrong records."""
        rank, world_size = self.so_far()
        only_size = self._rank is None and self._world_size is not None
        only_rank = self._world_size is None and self._rank is not None
        if only_size or (only_rank and (rank or _launched()[1] > 1)):
            given, missing = ("rank", "world_size") if only_rank else ("world_size", "rank")
            raise ConfigError(
                f"{given} was given without {missing}, and torch.distributed is not initialised; "
                "pass both, or call init_process_group first."
            )
        if self._world_size is None and world_size > 1 and _launched()[0] is None:
            raise ConfigError(
                f"WORLD_SIZE is {world_size}, but RANK is not set and torch.distributed is not "
                "initialised, so this process's share is unknown. Call init_process_group first, "
                "or pass rank and world_size; world_size=1 reads every record."
            )
        return rank, world_size

    def _look_up(self) -> None:
        if self._rank is not None and self._world_size is not None:
            return
        if not (dist.is_available() and dist.is_initialized()):
            return
        if (rank := dist.get_rank(self._group)) < 0:
            raise ConfigError(
                f"Rank {dist.get_rank()} is not a member of `group`; "
                "pass each process its own data-parallel group."
            )
        if self._rank is None:
            self._rank = rank
        if self._world_size is None:
            self._world_size = dist.get_world_size(self._group)
        self._check_range()

    def _check_range(self) -> None:
        if self._rank and self._world_size and self._rank >= self._world_size:
            raise ConfigError(
                f"rank must be below world_size={self._world_size}, not {self._rank}."
            )


def _launched() -> tuple[int | None, int]:
    """Reads RANK, if it is set, and WORLD_SIZE."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE") or "1"
    if world_size == "1":
        return 0, 1
    if world_size.isdecimal() and (rank or "0").isdecimal() and int(rank or 0) < int(world_size):
        return int(rank) if rank else None, int(world_size)
    raise ConfigError(
        f"RANK is {rank!r} and WORLD_SIZE is {world_size!r}, but they must be whole numbers with "
        "RANK the smaller. Correct them, or pass rank and world_size."
    )
