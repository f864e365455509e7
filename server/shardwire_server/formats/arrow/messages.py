"""Finds the messages of an Arrow file or stream, without reading their bodies.

pyarrow tells neither where a batch lies nor how many rows it has until it has read it all. So the
headers are read here. They are FlatBuffers, as Arrow's Message.fbs and File.fbs define them.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwire_core.errors import ConfigError
from shardwire_core.tables.flatbuffers import Table

_FILE_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_MOST_HEADER_BYTES = 256 << 20
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3


class Message(NamedTuple):
    """A batch of rows, or of the values of a dictionary."""

    start: int
    body: int
    end: int
    rows: int
    dictionary: int | None  # its id
    extends: bool  # whether it adds to that dictionary, and does not replace it
    compressed: bool
    nodes: tuple[int, ...]  # each array's length and count of nulls
    buffers: tuple[int, ...]  # each one's start within the body, and its size


class Messages:
    """A file of `size` bytes, of which `read(start, size)` gives any range.

    `schema` is its schema as the first message of a stream. Damage raises ValueError or
    struct.error.
    """

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read_range = size, read
        self._footer: Table | None = None
        head = self._read(0, 8)
        if head.startswith(b"FEA1"):
            raise ConfigError(
                f"{path} is Feather version 1; write it again with pyarrow.feather.write_feather."
            )
        if head.startswith(_FILE_MAGIC):
            length, magic = struct.unpack("<I6s", self._read(size - 10, 10))
            if magic != _FILE_MAGIC:
                raise ValueError(f"it ends at byte {size:,}, without its footer")
            self._footer = Table.root(self._read(size - 10 - length, length))
            schema = self._footer.child(1)
            header = _as_message(self._footer, schema.at) if schema else b""
        else:
            header, self._first = self._header(0)
            root = Table.root(header)
            schema = root.child(2) if root.number(1, "B") == _SCHEMA else None
        if schema is None:
            raise ValueError("it has no schema")
        self.big_endian = bool(schema.number(0, "<h"))
        header += bytes(-len(header) % 8)
        self.schema = _CONTINUATION + struct.pack("<I", len(header)) + header

    def each(self, allow_partial: bool = False) -> Iterator[Message]:
        """Yields the batches in order, each after the dictionaries that it needs."""
        if self._footer is not None:
            for field in 2, 3:
                yield from map(self.at, self._footer.structs(field, 3)[::3])
            return
        start = self._first
        try:
            while (found := self._header(start))[0]:
                yield (message := self._message(start, *found))
                start = message.end
        except _CutError:
            if allow_partial:
                return
            raise ValueError(
                f"it ends at byte {self._size:,}, without the mark that ends a stream. To read its "
                "whole batches, set allow_partial=true"
            ) from None
        if found[1] < self._size:
            raise ValueError(f"more follows the end of its stream, at byte {found[1]:,}")

    def at(self, start: int) -> Message:
        return self._message(start, *self._header(start))

    def _message(self, start: int, header: bytes, body: int) -> Message:
        try:
            root = Table.root(header)
            kind, batch, size = root.number(1, "B"), root.child(2), root.number(3, "<q")
            dictionary, extends = None, False
            if batch and kind == _DICTIONARY:
                dictionary, extends = batch.number(0, "<q"), bool(batch.number(2, "B"))
                batch = batch.child(1)
            if batch is None or kind not in (_DICTIONARY, _BATCH):
                raise ValueError
            rows, nodes, buffers = batch.number(0, "<q"), batch.structs(1, 2), batch.structs(2, 2)
            ends = map(sum, zip(buffers[::2], buffers[1::2], strict=True))
            numbers = rows, dictionary or 0, *nodes, *buffers
            if min(numbers) < 0 or max(numbers) >= 1 << 40 or max(ends, default=0) > size:
                raise ValueError
            # Before Arrow 1.0, custom metadata named the compression.
            compressed = bool(batch.child(3)) or b"ARROW:experimental_compression" in header
        except (ValueError, struct.error):
            raise ValueError(f"there is no sound batch at byte {start:,}") from None
        if body + size > self._size:
            raise _CutError(f"the batch at byte {start:,} runs past its end")
        end = body + size
        return Message(start, body, end, rows, dictionary, extends, compressed, nodes, buffers)

    def _header(self, start: int) -> tuple[bytes, int]:
        """Returns a message's header, which is empty at the end of a stream, and where it ends."""
        prefix = self._read(start, min(8, max(4, self._size - start)))
        skipped = 4 * prefix.startswith(_CONTINUATION)  # which Arrow has written since 0.15
        if len(prefix) < skipped + 4:
            raise _CutError(f"it ends at byte {self._size:,}")
        length, start = int.from_bytes(prefix[skipped:][:4], "little"), start + skipped + 4
        return self._read(start, length), start + length

    def _read(self, start: int, size: int) -> bytes:
        if start < 0 or start + size > self._size:
            raise _CutError(f"it has {self._size:,} bytes, but needs {size:,} from byte {start:,}")
        if size > _MOST_HEADER_BYTES:
            raise ValueError(f"the header at byte {start:,} is over 256 MiB")
        return self._read_range(start, size) if size else b""


class _CutError(ValueError):
    pass


def _as_message(footer: Table, schema_at: int) -> bytes:
    """Makes a header of the schema in a footer, by putting a Message that points to it in front.

    Some writers leave no sound one at the file's start, and pyarrow would number the dictionaries
    anew in one that it made.
    """
    slots = struct.pack("<5H2x", 10, 12, 8, 10, 4)  # for the version, the kind and the schema
    fields = struct.pack("<iIhB5x", 12, 12 + schema_at, footer.number(0, "<h") or 4, _SCHEMA)
    return struct.pack("<I", 16) + slots + fields + footer.data
