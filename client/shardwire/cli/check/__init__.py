"""`shardwire check`: reads everything once, and reports all damage.

A reader stops at the first fault, so each fault is narrowed down: a dataset that does not open is
tried file by file, and a batch that does not read is halved until single records remain.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import shardwire
from shardwire.cli import flags
from shardwire.cli.terminal import counted, progress, say, warn
from shardwire_core.errors import (
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    list_some,
)

if TYPE_CHECKING:
    from shardwire import Source
    from shardwire.cli.check.digests import Digest, Key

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
    digest_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--digests",
            envvar="SHARDWIRE_CHECK_DIGESTS",
            metavar="FILE",
            help="Also compare every byte with these digests. May be repeated.",
        ),
    ] = None,
    write_digests: Annotated[
        Path | None,
        typer.Option(
            envvar="SHARDWIRE_CHECK_WRITE_DIGESTS",
            metavar="FILE",
            help="If nothing is damaged, write the SHA-256 of every file here.",
        ),
    ] = None,
    present_only: Annotated[
        bool,
        typer.Option(
            "--present-only",
            envvar="SHARDWIRE_CHECK_PRESENT_ONLY",
            help="Check just the shards that are on this host's disk.",
        ),
    ] = False,
    allow_pickle: flags.AllowPickle = False,
) -> None:
    """Read every record once and report all damage."""
    from shardwire.cli.check import digests
    from shardwire_server.config.paths import is_address
    from shardwire_server.config.placement import Placement
    from shardwire_server.config.spec import parse_options, spec_from_value
    from shardwire_server.formats import choose_format
    from shardwire_server.storage.listing import Listing

    parsed = parse_options(options or [])
    if "paths" in parsed:
        raise ConfigError("Paths are given as arguments, not with --option.")
    if "allow_pickle" in parsed:
        raise ConfigError("allow_pickle is the flag --allow-pickle, not an option.")
    expected = digests.load(digest_files or [])
    if write_digests:
        digests.check_writable(write_digests)
    listing = Listing(spec_from_value({**parsed, "paths": paths}))
    Placement(present_only=present_only).check(listing.paths, listing.folder)
    format = choose_format(listing)
    if listing.snapshot(paths[0]):  # whose options its files need, to be tried one by one
        parsed = {**listing.options, "format": format.name}
    if digest_files:  # the digests name what a set of shards lacks
        listing = Listing(spec_from_value({**parsed, "paths": paths, "allow_partial": True}))
    found_files = format.list_files(listing)
    shards, are_files = found_files.shards, found_files.shards_are_files
    if (digest_files or write_digests) and (not are_files or any(map(is_address, shards))):
        raise ConfigError(
            "Digests are for shards on a disk; pin objects with `shardwire snapshot`."
        )
    here = [path for path in shards if not present_only or os.path.lexists(path)]
    if not here:
        raise ConfigError(f"No shard of {', '.join(paths)} is on this host.")

    def try_open(some: list[str] | None) -> "Source | ShardwireError":
        """Those shards, or else the dataset as it was given."""
        own = found_files.options_for(some) if some else {}
        return _try_open(some or paths, {**parsed, **own})

    files = digests.files_of(found_files) if digest_files or write_digests else {}
    owners = {key: files.get(key._replace(role="shard")) for key in files}
    absent = set(shards) - set(here)
    elsewhere = {key for key in files if owners[key] in absent}
    files = {key: path for key, path in files.items() if key not in elsewhere}
    # A file that has a digest and is gone is reported once, as missing.
    lost = [key for key in expected.digests.keys() - elsewhere if not _is_there(files.get(key))]
    unreadable = {owners.get(key) for key in lost}

    report = _Report()
    whole = try_open(here if present_only else None)
    if isinstance(whole, ShardwireError):
        separable = here if are_files else []
        tried = [path for path in separable if path not in unreadable]
        _check_each(tried, try_open, None if lost else whole, allow_pickle, report)
    else:
        _check_records(whole, allow_pickle, "Checking", report)
    found: dict[Key, Digest] = {}
    if digest_files or not report.problems:
        found = _digests(files, report)
    compared = {key: digest for key, digest in found.items() if expected.covers(key)}
    if digest_files:
        for difference in digests.differences(expected.digests, compared, excused=elsewhere):
            report.add(difference)
    if report.problems:
        raise CorruptDataError(
            f"Found {counted(report.problems, 'problem')}; "
            f"{counted(report.intact, 'record')} could be read."
            + (" No digests were written." if write_digests else "")
        )
    others = f" of {len(shards):,}" if len(here) < len(shards) else ""
    say(f"ok: {counted(report.intact, 'record')} in {counted(report.shards, 'shard')}{others}")
    if digest_files:
        say(f"verified {counted(len(compared), 'digest')}")
        if uncovered := [str(key) for key in found if key not in compared]:
            warn(f"Digests of version 1 do not cover {list_some(uncovered)}; write them again.")
    if write_digests:
        digests.save(write_digests, found, files.values())
        say(f"wrote {counted(len(found), 'digest')} to {write_digests}")


class _Report:
    """Prints problems as they are found, since there may be millions, and keeps the totals."""

    def __init__(self) -> None:
        self.problems = self.intact = self.shards = 0
        self._last = ""

    def add(self, problem: str) -> None:
        if problem != self._last:  # every row of a table's damaged page has the same
            self.problems += 1
            say(problem)
        self._last = problem


def _is_there(path: str | None) -> bool:
    return path is not None and os.path.isfile(path)


def _digests(files: Mapping["Key", str], report: _Report) -> dict["Key", "Digest"]:
    from shardwire.cli.check.digests import digest_of

    files = {key: path for key, path in files.items() if os.path.isfile(path)}
    found = {}
    with progress("Hashing", sum(map(os.path.getsize, files.values()))) as advance:
        for key, path in files.items():
            try:
                found[key] = digest_of(path, advance)
            except CorruptDataError as error:
                report.add(str(error))
    return found


def _check_each(
    files: list[str],
    try_open: Callable[[list[str]], "Source | ShardwireError"],
    together: ShardwireError | None,
    allow_pickle: bool,
    report: _Report,
) -> None:
    """Tries files one by one. `together` is their error as a dataset, unless its cause is known."""
    if together and files and all(isinstance(try_open([file]), ConfigError) for file in files):
        raise together  # the call is at fault, not the data
    for file in files:
        source = try_open([file])
        if isinstance(source, ShardwireError):
            report.add(str(source))
        else:
            _check_records(source, allow_pickle, f"Checking {os.path.basename(file)}", report)
    if together and report.shards == len(files):  # each file opens, but they do not fit together
        report.add(str(together))


def _try_open(paths: list[str], options: Mapping[str, Any]) -> "Source | ShardwireError":
    try:
        # With no cache, since it is the data that is to be checked and not a copy of it.
        return shardwire.open(paths, **{"cache_size": 0, **options})
    except ShardwireError as error:
        return error


def _check_records(opened: "Source", allow_pickle: bool, label: str, report: _Report) -> None:
    from shardwire.cli.records import for_inspection

    source = for_inspection(opened, allow_pickle)
    shards = source.shard_map
    largest = int((shards.sizes // shards.lengths.clip(min=1)).max(initial=1))
    step = max(1, min(BATCH_RECORDS, BATCH_BYTES // largest))
    report.shards += len(shards)
    report.intact += len(source)
    with opened, progress(label, len(source)) as advance:
        for start in range(0, len(source), step):
            batch = range(start, min(start + step, len(source)))
            for error in _damaged(source, batch):
                report.add(str(error))
                report.intact -= 1
            advance(len(batch))


def _damaged(source: "Source", batch: range) -> Iterator[ShardwireError]:
    """An error for each damaged record, which names the record and its shard."""
    try:
        source.get_batch(batch)
    except (CorruptDataError, DatasetChangedError) as error:
        if len(batch) == 1:
            yield error
        else:
            yield from _damaged(source, batch[: len(batch) // 2])
            yield from _damaged(source, batch[len(batch) // 2 :])
