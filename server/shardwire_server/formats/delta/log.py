"""Finds out from a Delta table's log which files make up a version.

The part of the log that the version needs is copied to a temporary folder for `deltalake` to
replay. So every store works as it does for other formats, with the same credentials and retries.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.extras import require
from shardwire_core.tables.types import plain
from shardwire_server.storage.files import chunks_of, each_file
from shardwire_server.storage.listing import Listing

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[-\w]{36})?\.(parquet|json)")
_ELSEWHERE = re.compile(r"^(/|\w+:)|(^|/)\.\.(/|\Z)|\0")
# Those that leave rows as the files have them, or whose use `_check_readable` looks for.
_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening"),
    *("variantType", "variantType-preview", "columnMapping", "deletionVectors"),
}
_REPLAY = str(Path(__file__).with_name("replay.py"))
_CHECKSUM_BYTES = 16 << 20
_REPLAY_BYTES = 8 << 20  # of an outcome that is kept for the next opening
_REPLAYS = 8

_replayed: dict[int, bytes] = {}  # by a hash of the log


@dataclass(frozen=True)
class Version:
    """The live files of a table, by their full names. It travels with a pickled source."""

    folder: str
    number: int
    schema: pa.Schema
    sizes: dict[str, int]
    partitions: dict[str, pa.Array]  # the value of each column for each file

    def constants(self) -> dict[str, dict[str, pa.Scalar]]:
        """Returns each file's partition values, and a null for any other column that it lacks."""
        nulls = {field.name: pa.nulls(1, field.type)[0] for field in self.schema}
        return {
            path: nulls | {name: values[at] for name, values in self.partitions.items()}
            for at, path in enumerate(self.sizes)
        }


def read_version(listing: Listing, folder: str, log: str, wanted: int | None) -> Version:
    """Reads the version of that number, or else the latest."""
    names = listing.names_below(log)
    number, needed = _needed(folder, names, wanted)
    listing.found_in(folder, [log + name for name in needed])
    files = pa.ipc.open_stream(_replay(listing, log, needed, number)).read_all()
    facts, schema = (files.schema.metadata[key] for key in (b"facts", b"schema"))
    facts, schema = json.loads(facts), pa.ipc.read_schema(pa.py_buffer(schema))
    paths = [unquote(path) for path in files["path"].to_pylist()]
    _check_readable(f"Version {number} of the Delta table {folder}", facts, files, paths)
    sizes = dict(zip([folder + p for p in paths], files["size_bytes"].to_pylist(), strict=True))
    if (name := f"{number:020}.crc") in names:
        listing.found_in(folder, [log + name])
        _check_totals(log + name, listing.read(log + name, _CHECKSUM_BYTES), sizes)
    schema = pa.schema([plain(field, tensors=False) for field in schema])
    partitions = {
        name: files["partition"].combine_chunks().field(name).cast(schema.field(name).type)
        for name in (facts["partitions"] if paths else ())
    }
    return Version(folder, number, schema, sizes, partitions)


def _needed(folder: str, names: list[str], wanted: int | None) -> tuple[int, list[str]]:
    """Chooses the last whole checkpoint up to a version, and the commits from there on."""
    commits = {int(match[1]): match[0] for match in map(_COMMIT.fullmatch, names) if match}
    parts: dict[tuple[int, int], list[str]] = defaultdict(list)
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        parts[int(match[1]), int(match[2] or 1)].append(match[0])
    checkpoints = {at: some for (at, count), some in parts.items() if len(some) >= count}
    if not commits:
        raise ConfigError(
            f"{folder} is a Delta Lake table whose log holds no commit; set ignore_log=true to "
            "read every Parquet file in it."
        )
    number = max(commits) if wanted is None else wanted
    start = max((at for at in checkpoints if at <= number), default=-1)
    if number > max(commits) or (wanted is not None and start < 0 < min(commits)):
        first = min(checkpoints, default=min(commits)) if min(commits) else 0
        raise ConfigError(
            f"The Delta table {folder} has the versions {first} to {max(commits)}, not {number}."
        )
    for at in range(start + 1, number + 1):
        if at not in commits:
            raise CorruptDataError(f"The log of {folder} lacks its commit {at:020}.json.")
    needed = [name for at, name in commits.items() if start <= at <= number]
    if start >= 0:
        needed += [*checkpoints[start], *(name for name in names if name.startswith("_sidecars/"))]
    return number, [name for name in needed if not _ELSEWHERE.search(name)]


def _replay(listing: Listing, log: str, names: list[str], number: int) -> bytes:
    require("deltalake", "delta")
    files = listing.open([log + name for name in names], None, 0, mapped=False)
    with tempfile.TemporaryDirectory(prefix="shardwire-") as copy:

        def copied(file: int) -> tuple[str, int]:
            if not files.sizes[file]:
                raise CorruptDataError(f"{files.paths[file]} is empty. Was the copy cut short?")
            path, digest = Path(copy, "_delta_log", names[file]), xxhash.xxh3_128()
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as out:
                for chunk in chunks_of(files, file):
                    digest.update(chunk)
                    out.write(chunk)
            return names[file], digest.intdigest()

        key = xxhash.xxh3_128_intdigest(repr((number, each_file(files, copied))).encode())
        if outcome := _replayed.get(key):
            return outcome
        program = [sys.executable, "-P", _REPLAY, copy, str(number)]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"}
        ran = subprocess.run(
            program, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | paths
        )
        if ran.returncode:
            found = " ".join(ran.stderr.decode(errors="replace").split())
            found = found.replace(f"{copy}/_delta_log/", log)[:500].rstrip(".")
            unsupported = re.search("(un|not )supported", found.lower())
            raise (ConfigError if unsupported else CorruptDataError)(
                f"deltalake cannot read {log} from {min(names)} up to version {number}: "
                f"{found or f'it ended with the status {ran.returncode}'}."
            )
    if len(ran.stdout) <= _REPLAY_BYTES:
        if len(_replayed) >= _REPLAYS:
            _replayed.clear()
        _replayed[key] = ran.stdout
    return ran.stdout


def _check_readable(table: str, facts: dict[str, Any], files: pa.Table, paths: list[str]) -> None:
    if unknown := sorted(set(facts["features"]) - _FEATURES):
        raise ConfigError(
            f"{table} needs a reader with {', '.join(unknown)}; export it to Parquet."
        )
    if facts["reader"] > 3:
        raise ConfigError(f"{table} needs a reader of version {facts['reader']}, above 3.")
    if facts["mapping"] != "none":
        raise ConfigError(
            f"{table} has column mapping, so its files name the columns otherwise; export it to "
            "Parquet, or to a table without delta.columnMapping.mode."
        )
    if "deletionVectors" in facts["features"] and paths:
        marked = "deletion_vector" in files.column_names
        if not marked or files["deletion_vector"].null_count < len(files):
            raise ConfigError(
                f"{table} has deletion vectors, so its files still hold deleted rows; rewrite "
                "them with REORG TABLE ... APPLY (PURGE)."
            )
    for path in filter(_ELSEWHERE.search, paths):
        raise ConfigError(
            f"{table} lists {path!r}, outside its folder, as a shallow clone does; open the "
            "original, or make a deep clone."
        )


def _check_totals(path: str, stored: bytes, sizes: dict[str, int]) -> None:
    """Compares with the totals that Spark keeps, which show a commit that was cut between lines."""
    try:
        totals = json.loads(stored)
        stated = totals["numFiles"], totals["tableSizeBytes"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return  # readers may do without it
    if stated != (found := (len(sizes), sum(sizes.values()))):
        raise CorruptDataError(
            f"{path} counts {stated[0]} files of {stated[1]} bytes, but the log lists {found[0]} "
            f"of {found[1]}. Was a commit cut short?"
        )
