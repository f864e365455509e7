"""What the formats of tables share. A record is a row.

This module only lists files. The others need the extra `tables`, and are imported on first use.
"""

import re
from typing import Any

from shardwire_server.config.options import Options
from shardwire_server.config.paths import without_markers
from shardwire_server.formats.format import FileSet, SideFiles
from shardwire_server.storage.listing import Listing

COMMON_METADATA = "_common_metadata"  # where Petastorm keeps its codecs
_PARTITIONS_AND_NAME = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*\Z")


class TableOptions(Options):
    columns: Any = None
    where: Any = None
    codecs: Any = None
    text_partitions: bool = False
    ignore_log: bool = False


def table_files(listing: Listing, found: list[str]) -> FileSet:
    shards = without_markers(found)
    metadata = listing.beside(shards[0], f"{table_folder(shards[0])}/{COMMON_METADATA}")
    return FileSet(shards, {COMMON_METADATA: SideFiles([metadata], shared=True, optional=True)})


def table_folder(path: str) -> str:
    """Returns the folder above a file and its partition folders."""
    return _PARTITIONS_AND_NAME.sub("", path)
