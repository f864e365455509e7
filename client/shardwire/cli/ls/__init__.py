"""`shardwire ls`: what servers hold, and how they are."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.terminal import counted, in_units, print_table, say
from shardwire_core.errors import UnavailableError, list_some

if TYPE_CHECKING:
    from shardwire.cli.ls.holdings import Listing
    from shardwire.transport.cluster.discover import Discovery
    from shardwire.transport.credentials import Credentials
    from shardwire.transport.lookup import Address


@dataclass(frozen=True)
class Server:
    """The fields are keys of `--json`."""

    endpoint: str
    health: str
    reason: str | None = None


def ls(
    endpoints: flags.Endpoints,
    shards: Annotated[
        bool, typer.Option("--shards", envvar="SHARDWIRE_SHARDS", help="List each shard's holders.")
    ] = False,
    replicas: Annotated[
        int | None,
        typer.Option(
            envvar="SHARDWIRE_LS_REPLICAS",
            metavar="R",
            min=1,
            help="Fail unless every shard has this many holders.",
        ),
    ] = None,
    as_json: flags.Json = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
    *,
    access: Access,
) -> None:
    """List datasets, their holders and the servers' health.

    Fails if a dataset cannot be read from these servers.
    """
    from shardwire.cli.ls.holdings import listings
    from shardwire.transport.cluster.discover import discover
    from shardwire.transport.endpoints import parse_endpoints

    credentials = access.credentials()
    found = discover(parse_endpoints(endpoints), credentials, None, timeout, _all_heard)
    answers = {str(address): found.answers[address] for address in _distinct(found.answers)}
    servers = _servers(found, credentials, timeout)
    datasets = listings(answers, replicas, _idle_seconds(found, credentials, timeout))
    if as_json:
        document = {"datasets": datasets, "servers": servers}
        print(json.dumps(document, default=asdict, indent=2), flush=True)
    else:
        _show(datasets, servers, shards)

    if not answers:
        raise found.nobody_answered(timeout)
    if unreadable := [repr(each.name) for each in datasets if each.fingerprint is None]:
        raise UnavailableError(f"{list_some(unreadable)} cannot be read from these servers.")
    if replicas and (thin := [repr(each.name) for each in datasets if each.too_few_holders]):
        raise UnavailableError(f"Shards of {list_some(thin)} have fewer than {replicas} holders.")


def _all_heard(found: "Discovery") -> bool:
    """A server that is merely slow must not be listed as down."""
    from shardwire.transport.cluster.discover import SILENT

    return bool(found.answers) and SILENT not in found.down.values()


def _distinct(addresses: Iterable["Address"]) -> list["Address"]:
    """A server that is listed under two names is still one holder."""
    return list({address.numeric: address for address in sorted(addresses)}.values())


def _servers(found: "Discovery", credentials: "Credentials", timeout: float) -> list[Server]:
    from shardwire.transport.grpc.link import GrpcLink
    from shardwire_core.threads import in_thread

    checks = {
        address: in_thread(partial(GrpcLink(address, credentials).health, timeout))
        for address in _distinct([*found.answers, *found.refusals])
    }
    servers = [Server(str(address), check.result()) for address, check in checks.items()]
    down = found.down
    return servers + [Server(str(address), "down", down[address]) for address in _distinct(down)]


def _idle_seconds(
    found: "Discovery", credentials: "Credentials", timeout: float
) -> dict[str, float]:
    """How long ago any of the servers last sent records of each dataset."""
    from shardwire.transport.grpc.link import GrpcLink
    from shardwire_core.threads import in_thread

    idle: dict[str, float] = {}
    links = [GrpcLink(address, credentials) for address in _distinct(found.answers)]
    for call in [in_thread(partial(link.stats, timeout)) for link in links]:
        with contextlib.suppress(UnavailableError):
            for name, seconds in call.result().idle_seconds.items():
                if 0 <= seconds < idle.get(name, math.inf):
                    idle[name] = seconds
    return idle


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def _show(datasets: list["Listing"], servers: list[Server], shards: bool) -> None:
    if datasets:
        print_table(
            (
                "DATASET",
                "FORMAT",
                ">RECORDS",
                ">BYTES",
                ">SHARDS",
                ">HOLDERS",
                "FINGERPRINT",
                "LAST READ",
            ),
            [
                (
                    each.name,
                    each.format,
                    *_amounts(each.records, each.bytes),
                    f"{len(each.shards):,}",
                    f"{sum(map(bool, each.holders.values())):,}",
                    each.fingerprint or "-",
                    _ago(each.idle_seconds),
                )
                for each in datasets
            ],
        )
        say("")
    print_table(
        ("SERVER", "HEALTH", "SHARDS HELD"),
        [
            (
                server.endpoint,
                f"{server.health} ({server.reason})" if server.reason else server.health,
                _held_by(server.endpoint, datasets),
            )
            for server in servers
        ],
    )
    if shards and datasets:
        say("")
        print_table(
            ("DATASET", "SHARD", ">RECORDS", ">BYTES", "HOLDERS"),
            [
                (
                    each.name,
                    shard.name,
                    *_amounts(shard.records, shard.bytes),
                    (", ".join(shard.holders) or "nobody") + " (differ)" * shard.copies_differ,
                )
                for each in datasets
                for shard in each.shards
            ],
        )
    if troubles := [trouble for each in datasets for trouble in _troubles(each)]:
        for line in ("", *troubles):
            say(line)


def _amounts(records: int | None, size: int | None) -> tuple[str, str]:
    return ("-", "-") if records is None or size is None else (f"{records:,}", in_units(size))


def _held_by(server: str, datasets: list["Listing"]) -> str:
    known = [each for each in datasets if server in each.holders]
    return ", ".join(f"{each.name} {each.holders[server]:,}" for each in known) or "-"


def _troubles(dataset: "Listing") -> Iterator[str]:
    if dataset.disagreement:
        yield f"{dataset.name}: {dataset.disagreement}"
    for who, names in (
        ("nobody holds", dataset.missing),
        (f"fewer than {dataset.replicas} servers hold", dataset.too_few_holders),
    ):
        if names:
            yield f"{dataset.name}: {who} {counted(len(names), 'shard')}: {list_some(names, 3)}"
