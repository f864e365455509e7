"""`shardwire check`: reads everything once, and reports all damage.

A reader stops at the first fault, so each fault is narrowed down: a dataset that does not open is
tried file by file, and a batch that does not read is halved until single records remain.
"""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

import shardwire
from shardwire.cli import flags
from shardwire.cli.terminal import counted, progress, say
from shardwire_protos.errors import ConfigError, CorruptDataError, ShardwireError

if TYPE_CHECKING:
    from shardwire import Source

# A batch is about this many stored bytes, and never more records than this.
BATCH_BYTES = 4 << 20
BATCH_RECORDS = 1024


def check(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATHS...",
            help="A file, a glob, a sharded name such as train@8.bagz, or a comma list of these.",
        ),
    ],
    options: flags.Options = None,
    allow_pickle: flags.AllowPickle = False,
) -> None:
    """Read every record once and report all damage."""
    from shardwire_server.config import parse_options

    parsed = parse_options(options or [])
    if "paths" in parsed:
        raise ConfigError("Paths are given as arguments, not with --option.")
    if "allow_pickle" in parsed:
        raise ConfigError("allow_pickle is the flag --allow-pickle, not an option.")
    report = _Report()
    _check_dataset(paths, parsed, allow_pickle, report)
    if report.problems:
        raise CorruptDataError(
            f"Found {counted(report.problems, 'problem')}; "
            f"{counted(report.intact, 'record')} read without one."
        )
    say(f"ok: {counted(report.intact, 'record')} in {counted(report.shards, 'shard')}")


class _Report:
    """Prints problems as they are found, since there may be millions, and keeps the totals."""

    def __init__(self) -> None:
        self.problems = self.intact = self.shards = 0

    def add(self, problem: str) -> None:
        self.problems += 1
        say(problem)


def _check_dataset(
    paths: list[str], options: Mapping[str, Any], allow_pickle: bool, report: _Report
) -> None:
    from shardwire.cli.records import for_inspection

    whole = _try_open(paths, options)
    if not isinstance(whole, ShardwireError):
        with whole:
            _check_records(for_inspection(whole, allow_pickle), "Checking", report)
        return

    files = _files(paths, options)
    if all(isinstance(_try_open([file], options), ConfigError) for file in files):
        raise whole  # the call is at fault, not the data
    for file in files:
        source = _try_open([file], options)
        if isinstance(source, ShardwireError):
            report.add(str(source))
        else:
            with source:
                label = f"Checking {os.path.basename(file)}"
                _check_records(for_inspection(source, allow_pickle), label, report)
    if report.shards == len(files):  # each file opens, but they do not fit together
        report.add(str(whole))


def _try_open(paths: list[str], options: Mapping[str, Any]) -> "Source | ShardwireError":
    try:
        return shardwire.open(paths, **options)
    except ShardwireError as error:
        return error


def _files(paths: list[str], options: Mapping[str, Any]) -> list[str]:
    """The files that `paths` stand for, also those that are missing."""
    from shardwire_server.config import spec_from_value
    from shardwire_server.formats import FORMATS, choose_format

    spec = spec_from_value({**options, "paths": paths})
    return FORMATS[choose_format(spec)].list_shards(spec)


def _check_records(source: "Source", label: str, report: _Report) -> None:
    shards = source.shard_map
    largest = int((shards.sizes // shards.lengths.clip(min=1)).max(initial=1))
    step = max(1, min(BATCH_RECORDS, BATCH_BYTES // largest))
    report.shards += len(shards)
    report.intact += len(source)
    with progress(label, len(source)) as advance:
        for start in range(0, len(source), step):
            batch = range(start, min(start + step, len(source)))
            for error in _damaged(source, batch):
                report.add(str(error))
                report.intact -= 1
            advance(len(batch))


def _damaged(source: "Source", batch: range) -> Iterator[CorruptDataError]:
    """An error for each damaged record, which names the record and its shard."""
    try:
        source.get_batch(batch)
    except CorruptDataError as error:
        if len(batch) == 1:
            yield error
        else:
            yield from _damaged(source, batch[: len(batch) // 2])
            yield from _damaged(source, batch[len(batch) // 2 :])
