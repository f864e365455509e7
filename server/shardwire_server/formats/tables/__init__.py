"""What the formats of tables share. A record is a row.

This module only lists files. The others need the extra `tables`, and are imported on first use.
"""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from shardwire_server.config.options import Options
from shardwire_server.config.paths import shared_folder, without_markers
from shardwire_server.formats.format import FileSet, SideFiles
from shardwire_server.storage.listing import Listing

COMMON_METADATA = "_common_metadata"  # where Petastorm keeps its codecs
_PARTITIONS_AND_NAME = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*\Z")


class TableOptions(Options):
    columns: Any = None
    where: Any = None
    codecs: Any = None
    text_partitions: bool = False
    outer_partitions: Any = None
    ignore_log: bool = False


def table_files(listing: Listing, found: list[str]) -> FileSet:
    shards = without_markers(found)
    metadata = listing.beside(shards[0], f"{table_folder(shards[0])}/{COMMON_METADATA}")
    sides = {COMMON_METADATA: SideFiles([metadata], shared=True, optional=True)}
    # As an option, so that a snapshot, or one file that is opened alone, has the same columns.
    outer = listing.options.get("outer_partitions") is None and _outer_keys(listing.roots(), shards)
    return FileSet(shards, sides, implied={"outer_partitions": outer} if outer else {})


def partition_folders(path: str, outer: Collection[str] = ()) -> dict[str, str]:
    """Returns the KEY=VALUE folders directly above a file or with `outer` keys, outermost first."""
    found: dict[str, str] = {}
    direct = True
    for folder in reversed(path.split("/")[:-1]):
        name, equals, value = folder.partition("=")
        if not (name and equals):
            direct = False
        elif direct or (unquote(name) in outer and unquote(name) not in found):
            found = {unquote(name): unquote(value), **found}
    return found


def _outer_keys(roots: list[str], shards: list[str]) -> list[str]:
    """Returns the keys that all files have below the searched folders, but not directly above."""
    if not roots:
        return []
    start = len(shared_folder([*roots, *shards]))
    folders = {path[start : path.rfind("/") + 1] for path in shards}
    keys = [set(map(unquote, re.findall(r"(?<![^/])([^/=]+)=", each))) for each in folders]
    direct = [set(partition_folders(each)) for each in folders]
    return sorted(set.intersection(*keys) - set.intersection(*direct))


def table_folder(path: str) -> str:
    """Returns the folder above a file and its partition folders."""
    return _PARTITIONS_AND_NAME.sub("", path)
