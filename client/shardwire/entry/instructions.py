"""Reads the file instructions of Grain and TFDS, each of which names a run of a file's records."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from shardwire.views.selected import Runs
from shardwire_core.arrays import starts_of
from shardwire_core.errors import ConfigError
from shardwire_protos.shard_map import ShardMap

_ALL = -1
_PATH = (str, os.PathLike)


@runtime_checkable
class FileInstruction(Protocol):
    @property
    def filename(self) -> Any: ...

    @property
    def skip(self) -> int: ...

    @property
    def take(self) -> int: ...


@dataclass(frozen=True)
class _WholeFile:
    filename: object
    skip: int = 0
    take: int = _ALL


def instructions_in(paths: Any) -> list[FileInstruction]:
    """Returns an instruction for each item of `paths`, or none if they are all plain paths."""
    many = isinstance(paths, list | tuple) and not isinstance(paths, FileInstruction)
    items = paths if many else [paths]
    # Checking a protocol is slow, and a list may hold millions of paths.
    if not any(isinstance(item, FileInstruction) for item in items if not isinstance(item, _PATH)):
        return []
    return [item if isinstance(item, FileInstruction) else _WholeFile(item) for item in items]


def runs_of(
    instructions: Sequence[FileInstruction], shard_counts: Sequence[int], shard_map: ShardMap
) -> Runs:
    """Finds the records that instructions name. Each added that many shards to `shard_map`."""
    if shard_map.interleaved and len(instructions) > 1:
        raise ConfigError("Several file instructions cannot have the layout 'interleaved'.")
    starts = shard_map.starts[starts_of(np.array(shard_counts))]
    firsts, lengths = [], []
    for instruction, start, length in zip(instructions, starts, np.diff(starts), strict=False):
        skip, take = instruction.skip, instruction.take
        whole = isinstance(skip, numbers.Integral) and isinstance(take, numbers.Integral)
        if not whole or skip < 0 or take < _ALL or skip + max(take, 0) > length:
            raise ConfigError(
                f"{instruction.filename} has {length:,} records, "
                f"but its instruction skips {skip!r} and takes {take!r}."
            )
        firsts.append(start + skip)
        lengths.append(length - skip if take == _ALL else take)
    return Runs(np.array(firsts, np.int64), np.array(lengths, np.int64))
