"""Puts one shard map together from what each server holds. No I/O."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardwire_core.arrays import Mask
from shardwire_core.errors import DatasetChangedError
from shardwire_protos.content import differing
from shardwire_protos.description import Description
from shardwire_protos.kinds import CAUSES, UNITERS


def assemble(described: Mapping[str, Description]) -> Description:
    """Joins the descriptions of named servers. Raises DatasetChangedError if they disagree."""
    servers = sorted(described, key=lambda server: -described[server].shard_map.held.sum())
    whole = described[servers[0]]
    for number, server in enumerate(servers[1:], 1):
        theirs = described[server]
        if _difference(whole, theirs):
            for earlier in servers[:number]:
                if difference := _difference(described[earlier], theirs):
                    for key, cause in CAUSES.items():
                        if whole.details.get(key) != theirs.details.get(key):
                            difference = cause
                    raise DatasetChangedError(
                        f"{earlier} and {server} disagree about {whole.name!r}: {difference}."
                    )
        whole = _united(whole, theirs)
    whole.shard_map.check_layout()
    return whole


def compare(ours: Description, theirs: Description) -> tuple[Mask, Mask]:
    """Returns which of our shards a server holds, and for which it has other data."""
    mine, other = ours.shard_map, theirs.shard_map
    common = min(len(mine), len(other))
    same, changed = np.zeros(len(mine), np.bool_), np.ones(len(mine), np.bool_)
    held = other.held[:common]
    same[:common] = held & (other.fingerprints[:common] == mine.fingerprints[:common])
    same[:common] &= other.lengths[:common] == mine.lengths[:common]  # a filter's rows
    same[:common] &= ~differing(other.contents[:common], mine.contents[:common])
    changed[:common] = held & ~same[:common]
    return same, changed


def _difference(first: Description, second: Description) -> str | None:
    one, other = first.shard_map, second.shard_map
    if first.format != second.format:
        return f"one reads it as {first.format} and the other as {second.format}"
    if len(one) != len(other):
        return f"one lists {len(one):,} shards and the other {len(other):,}"
    if one.interleaved != other.interleaved:
        return "only one interleaves its shards"
    if other.held.any() and one.details.keys() - other.details.keys():
        return "they give different details of its shards"
    both = one.held & other.held
    for shard in np.flatnonzero(both & (one.fingerprints != other.fingerprints)):
        return f"their copies of {one.names[shard]} differ, or are read with other options"
    for shard in np.flatnonzero(differing(one.contents, other.contents)):
        return f"their copies of {one.names[shard]} have the same size but other bytes"
    # Where both hold a shard, its fingerprint has spoken, whatever it is called.
    if one.names != other.names:
        for shard in np.flatnonzero(~both):
            if one.names[shard] != other.names[shard]:
                return f"one lists {one.names[shard]} where the other has {other.names[shard]}"
    for key in sorted({*first.details, *second.details}):
        if other.held.any() and _united_detail(first, second, key) is None:
            return f"their {key} differs"
    return None


def _united(first: Description, second: Description) -> Description:
    one, other = first.shard_map, second.shard_map
    if not other.held.any():
        return first
    keys = UNITERS.keys() & {*first.details, *second.details}
    details = {key: _united_detail(first, second, key) or b"" for key in keys}
    shard_map = replace(
        one,
        lengths=np.where(one.held, one.lengths, other.lengths),
        sizes=np.where(one.held, one.sizes, other.sizes),
        fingerprints=np.where(one.held, one.fingerprints, other.fingerprints),
        contents=one.contents | other.contents,  # the halves that both have are equal
        details={
            key: np.where(one.held, values, other.details[key])
            for key, values in one.details.items()
        },
    )
    return replace(
        first,
        shard_map=shard_map,
        details={**first.details, **details},
        blocks=first.blocks.united(second.blocks),
        takes_hints=first.takes_hints or second.takes_hints,
        over_cache=first.over_cache or second.over_cache,
        cache_bytes=first.cache_bytes + second.cache_bytes,
    )


def _united_detail(first: Description, second: Description, key: str) -> bytes | None:
    """Returns the value of a detail that fits both servers, if there is one."""
    one, other = first.details.get(key), second.details.get(key)
    if one != other and key in UNITERS:
        return UNITERS[key](one or b"", other or b"")
    return one if one == other else None
