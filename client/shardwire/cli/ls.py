"""`shardwire ls`: what servers hold."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.terminal import in_units, one_line, say


@dataclass(frozen=True)
class Row:
    """One dataset on one server. The fields are the keys of `--json`."""

    name: str
    format: str
    records: int
    bytes: int
    shards: int
    fingerprint: str
    endpoint: str


def ls(
    endpoints: flags.Endpoints,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="SHARDWIRE_JSON", help="Print JSON, for scripts.")
    ] = False,
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """List the datasets that servers hold."""
    from shardwire.transport.endpoints import parse_endpoints
    from shardwire.transport.survey import survey

    found = survey(parse_endpoints(endpoints), None, timeout, lambda found: bool(found.answers))
    if not found.answers:
        raise found.nobody_answered(timeout)

    rows = [
        Row(
            name=dataset.name,
            format=dataset.format,
            records=int(dataset.length),
            bytes=int(dataset.size),
            shards=len(dataset.shard_map),
            fingerprint=dataset.fingerprint,
            endpoint=str(address),
        )
        for address, datasets in sorted(found.answers.items())
        for dataset in datasets
    ]
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2), flush=True)
    else:
        _print_table(rows)


def _print_table(rows: list[Row]) -> None:
    """Aligns by hand, because rich would cut a fingerprint to fit the terminal."""
    columns = [
        ("<", ["DATASET", *(one_line(row.name) for row in rows)]),
        ("<", ["FORMAT", *(row.format for row in rows)]),
        (">", ["RECORDS", *(f"{row.records:,}" for row in rows)]),
        (">", ["BYTES", *(in_units(row.bytes) for row in rows)]),
        (">", ["SHARDS", *(f"{row.shards:,}" for row in rows)]),
        ("<", ["FINGERPRINT", *(row.fingerprint for row in rows)]),
        ("<", ["ENDPOINT", *(row.endpoint for row in rows)]),
    ]
    padded = [[f"{cell:{side}{max(map(len, cells))}}" for cell in cells] for side, cells in columns]
    for line in zip(*padded, strict=True):
        say("  ".join(line).rstrip())
