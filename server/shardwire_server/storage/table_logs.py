"""Refuses files that were found in a table whose log decides which of its rows exist."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence

from shardwire_core.errors import ConfigError
from shardwire_server.config.paths import is_address
from shardwire_server.storage.remote.store import has_whole_bucket

# For each kind of table, the folder of its log and what a name in that folder looks like.
_LOGS = {
    "a Delta Lake table": ("_delta_log", ""),
    "a Hudi table": (".hoodie", ""),
    "the output of a Spark stream": ("_spark_metadata", ""),
    "an Iceberg table": (
        "metadata",
        r"(v?\d.*\.metadata\.json(\.gz)?|version-hint\.text|(snap-.*|.*-m\d+)\.avro)\Z",
    ),
    "a Paimon table": ("snapshot", r"snapshot-\d+\Z"),
}


def check_no_log(
    files: Iterable[str], names_in: Callable[[Sequence[str]], Iterable[list[str]]]
) -> None:
    """Looks in every folder above each file. `names_in` gives nothing for a missing folder."""
    places = list(itertools.product(_folders_above(files), _LOGS.items()))
    listed = names_in([f"{folder}/{log}/" for folder, (_, (log, _)) in places])
    for (folder, (kind, (log, pattern))), names in zip(places, listed, strict=True):
        if any(re.match(pattern, name) for name in names):
            way = "Open that folder itself" if log == "_delta_log" else "Export it"
            raise ConfigError(
                f"{folder} is {kind} (see its folder {log}), whose files alone would "
                f"bring back deleted, superseded or uncommitted rows. {way}, "
                "list its live files, or set ignore_log=true to read every file."
            )


def _folders_above(files: Iterable[str]) -> list[str]:
    seen: dict[str, None] = {}
    for folder in sorted({file.rpartition("/")[0] for file in files}):
        folder = folder if is_address(folder) else os.path.realpath(folder or "/")
        while "/" in folder and folder not in seen:  # up to the root, or the bucket
            if is_address(folder) and not has_whole_bucket(folder + "/"):
                break
            seen[folder] = None
            folder = folder.rpartition("/")[0].rstrip("/")
    return list(seen)
