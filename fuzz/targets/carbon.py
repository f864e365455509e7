"""A CarbonData file, with every page of it decoded."""

from fuzz.inputs import samples
from shardwire_core.tables.types import plain
from shardwire_server.formats.carbon.file import CarbonFile

# A header of version 3 with no columns, a footer with no rows, and where that footer starts.
_EMPTY = b"\x15\x06\x19\x0c\x00" + b"\x16\x00\x00" + (5).to_bytes(8)


def seeds() -> list[bytes]:
    return [_EMPTY, *samples("carbon/*/*.carbondata")]


def run(data: bytes) -> None:
    file = CarbonFile("file", len(data), lambda start, size: data[start : start + size])
    names = file.schema.names
    for page, rows in enumerate(file.page_rows.tolist()):
        for batch in file.read(file.decoded_with(page), names):
            assert list(map(plain, batch.schema)) == list(file.schema)
            assert not names or len(batch) == rows
