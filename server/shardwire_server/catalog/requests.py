"""Checks a request against a dataset's description, so that a format's reader can trust it."""

from collections.abc import Sequence

import numpy as np

from shardwire_core.arrays import Ints, any_of, distinct
from shardwire_core.errors import ConfigError, DatasetChangedError, UnavailableError, unknown_name
from shardwire_protos.content import differing
from shardwire_protos.description import Description
from shardwire_protos.fetch import RECORDS, Request
from shardwire_protos.shard_map import ShardMap


def check_shards(request: Request, description: Description, advice: str) -> None:
    """Raises unless the shards are held here, and are the data that the client expects."""
    name, shard_map = description.name, description.shard_map
    if any_of(request.shards >= len(shard_map)):
        raise DatasetChangedError(
            f"The dataset {name!r} has {len(shard_map):,} shards, "
            f"but the request expects a shard {request.shards.max():,}{advice}."
        )
    shards = distinct(request.shards, len(shard_map))
    if len(shards) != len(request.fingerprints):
        raise ConfigError(
            f"The request names {len(shards):,} different shards, "
            f"but has {len(request.fingerprints):,} fingerprints."
        )
    fingerprints, contents = shard_map.fingerprints[shards], shard_map.contents[shards]
    same = fingerprints.tobytes() == request.fingerprints.tobytes()
    if shard_map.whole and same and request.contents in (b"", contents.tobytes()):
        return
    for shard in shards[~shard_map.held[shards]]:
        file = shard_map.names[shard]
        raise UnavailableError(f"This server does not hold {file}.", shard=file)
    changed = fingerprints != request.fingerprints
    if request.contents:
        changed |= differing(contents, np.frombuffer(request.contents, "<u8"))
    for shard in shards[changed]:
        raise DatasetChangedError(
            f"The shard {shard_map.names[shard]} of {name!r} holds other data, or is read "
            f"with other options, than when the source was made{advice}.",
            shard=shard_map.names[shard],
        )


def check_indices(request: Request, shard_map: ShardMap, units: Sequence[str]) -> None:
    """Raises unless each record, or each run of one of the `units`, lies within its shard."""
    shards, indices = request.shards, request.indices
    if request.units is None:
        unit, lengths = "records", shard_map.lengths[shards]
        beyond = indices >= lengths
    else:
        unit = request.units.unit
        if unit not in units:
            raise unknown_name("unit", unit[:100], units)
        lengths = lengths_in(unit, shard_map)[shards]
        beyond = indices > lengths - request.units.counts
    for at in ((indices < 0) | beyond).nonzero()[0]:
        raise IndexError(
            f"Index {indices[at]} is out of range for {shard_map.names[shards[at]]}, "
            f"of {lengths[at]:,} {unit}."
        )


def lengths_in(unit: str, shard_map: ShardMap) -> Ints:
    return shard_map.lengths if unit == RECORDS else shard_map.details[unit]
