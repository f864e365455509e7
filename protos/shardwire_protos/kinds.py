"""The tables of what a kind of record means to code that does not decode it. Most need no entry."""

from collections.abc import Callable, Iterator

from shardwire_core.extras import require


def _row_streams(reply: bytes) -> Iterator[bytes]:
    from shardwire_core.tables.streams import row_streams  # needs the extra `tables`

    return row_streams(reply)


def _united_schema(first: bytes, second: bytes) -> bytes | None:
    require("pyarrow", "tables")
    from shardwire_core.tables.types import united_schema

    return united_schema(first, second)


# The kinds whose reply to Fetch is one whole, and how it divides into the records of Get.
DIVIDERS: dict[str, Callable[[bytes], Iterator[bytes]]] = {"rows": _row_streams}
# The details in which each server has its own files' form, and how to unite two, if they fit.
UNITERS: dict[str, Callable[[bytes, bytes], bytes | None]] = {"schema": _united_schema}
# The details that explain any other disagreement between two servers.
CAUSES = {
    "listing": "they listed different objects; freeze one listing for all of them with "
    "`shardwire snapshot`"
}
