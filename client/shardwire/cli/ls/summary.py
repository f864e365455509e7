"""Asks servers what they hold and how they are, and sums that up for `ls`.

The fields of these classes are the keys of `ls --json`.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from shardwire.transport.cluster.assembly import assemble
from shardwire.transport.cluster.discover import SILENT, Discovery, discover
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address
from shardwire.transport.grpc.link import GrpcLink
from shardwire_core.errors import ConfigError, DatasetChangedError, UnavailableError
from shardwire_core.threads import in_thread
from shardwire_protos.description import Description


@dataclass(frozen=True)
class Server:
    endpoint: str
    health: str
    reason: str | None = None


@dataclass(frozen=True)
class Shard:
    """One shard. Its records and bytes are None if nobody holds it, or if its copies differ."""

    name: str
    records: int | None
    bytes: int | None
    holders: list[str]
    copies_differ: bool


@dataclass(frozen=True)
class Summary:
    """One dataset. Its records, bytes and fingerprint are None unless it can be read."""

    name: str
    format: str
    records: int | None
    bytes: int | None
    fingerprint: str | None
    replicas: int  # the holders that each shard should have
    holders: dict[str, int]
    missing: list[str]
    too_few_holders: list[str]
    disagreement: str | None
    shards: list[Shard]
    idle_seconds: float | None  # since it was last read, if it has been


def summarize(
    endpoints: Sequence[str], credentials: Credentials, timeout: float, replicas: int | None
) -> tuple[list[Summary], list[Server], Discovery]:
    """Sums up each dataset. `replicas` defaults to the most holders that any of its shards has."""

    def all_heard(found: Discovery) -> bool:  # one that is merely slow must not be listed as down
        return bool(found.answers) and SILENT not in found.down.values()

    found = discover(endpoints, credentials, None, timeout, all_heard)
    links = {at: GrpcLink(at, credentials) for at in [*found.answers, *found.refusals]}
    checks = {at: in_thread(partial(links[at].health, timeout)) for at in _distinct(links)}
    stats = {at: in_thread(partial(links[at].stats, timeout)) for at in _distinct(found.answers)}
    servers = [Server(str(at), check.result()) for at, check in checks.items()]
    servers += [Server(str(at), "down", found.down[at]) for at in _distinct(found.down)]
    by_name: dict[str, dict[str, Description]] = {}
    idle: dict[str, float] = {}
    for address, call in stats.items():
        for description in found.answers[address]:
            by_name.setdefault(description.name, {})[str(address)] = description
        with contextlib.suppress(UnavailableError):
            for name, seconds in call.result().idle_seconds.items():
                if 0 <= seconds < idle.get(name, math.inf):
                    idle[name] = seconds
    return [_summary(by_name[name], replicas, idle.get(name)) for name in by_name], servers, found


def _distinct(addresses: Iterable[Address]) -> list[Address]:
    """Keeps one address of a server that is listed under several names."""
    return list({address.numeric: address for address in sorted(addresses)}.values())


def _summary(
    described: Mapping[str, Description], replicas: int | None, idle_seconds: float | None
) -> Summary:
    first = next(iter(described.values()))
    try:
        whole, disagreement = assemble(described), None
    except (DatasetChangedError, ConfigError) as error:
        whole, disagreement = None, str(error)
    shards = _shards(described, agreed=whole is not None)
    if whole and not whole.shard_map.whole:
        whole = None
    replicas = replicas or max(1, *(len(shard.holders) for shard in shards))
    return Summary(
        name=first.name,
        format=first.format,
        records=whole.length if whole else None,
        bytes=whole.size if whole else None,
        fingerprint=whole.fingerprint if whole else None,
        replicas=replicas,
        holders={server: int(each.shard_map.held.sum()) for server, each in described.items()},
        missing=[shard.name for shard in shards if not shard.holders],
        too_few_holders=[shard.name for shard in shards if 0 < len(shard.holders) < replicas],
        disagreement=disagreement,
        shards=shards,
        idle_seconds=idle_seconds,
    )


def _shards(described: Mapping[str, Description], agreed: bool) -> list[Shard]:
    """Matches shards by position if the servers agree, since names may differ; else by name."""
    names: dict[tuple[int, str], str] = {}
    copies: dict[tuple[int, str], dict[str, tuple[int, int, int]]] = {}
    for server, description in described.items():
        shards = description.shard_map
        columns = shards.lengths.tolist(), shards.sizes.tolist(), shards.fingerprints.tolist()
        for at, (name, *copy) in enumerate(zip(shards.names, *columns, strict=True)):
            key = (at, "") if agreed else (0, name)
            names.setdefault(key, name)
            if shards.held[at]:
                copies.setdefault(key, {})[server] = copy[0], copy[1], copy[2]
    return [_shard(name, copies.get(key, {})) for key, name in names.items()]


def _shard(name: str, copies: Mapping[str, tuple[int, int, int]]) -> Shard:
    versions = list(set(copies.values()))
    records, size = versions[0][:2] if len(versions) == 1 else (None, None)
    return Shard(name, records, size, list(copies), copies_differ=len(versions) > 1)
