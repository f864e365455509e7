"""Gives each sample of MDS as a row.

A sample is a 32-bit size for each column whose encoding has no fixed one, and then the values.
The description lists the sets of columns, and says which one each shard has.
"""

import contextlib
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from shardwire.records import excerpt
from shardwire.records.pickles import load_pickle
from shardwire_core.arguments import checked_flag
from shardwire_core.arrays import Ints, fitting
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError
from shardwire_core.mds_encodings import PICKLE, encoding_named
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

# What JSON and pickles take in memory, against their stored size; and what a value takes at least.
_EXPANSION, _VALUE_BYTES = 5, 80
_MISFITS = (ValueError, LookupError, ArithmeticError, RecursionError, struct.error)


class Columns:
    """Decodes the samples that have these columns, each a name and an encoding."""

    def __init__(self, columns: list[tuple[str, str]], unpickle: Callable[[bytes], Any]) -> None:
        self._columns: list[tuple[str, int | None, Callable[[bytes], Any]]] = []
        self.expansion, self.overhead = 1, _VALUE_BYTES * (1 + len(columns))
        for name, text in columns:
            if not (encoding := encoding_named(text)):
                raise ConfigError(
                    f"The column {excerpt(name)!r} has the encoding {excerpt(text)!r}, which this "
                    "shardwire does not know; run the same release on the server and here."
                )
            decode = unpickle if text == PICKLE else encoding.decode
            self._columns.append((name, encoding.size, decode))
            self.expansion = _EXPANSION if encoding.expands else self.expansion
        sizes = [size for _, size, _ in self._columns]
        self._head = struct.Struct(f"<{sizes.count(None)}I")
        self._fixed_bytes = self._head.size + sum(filter(None, sizes))

    def row(self, buffer: bytes, start: int, size: int) -> dict[str, Any]:
        sizes = self._head.unpack_from(buffer, start) if size >= self._fixed_bytes else ()
        if self._fixed_bytes + sum(sizes) != size:
            raise CorruptDataError("The sizes of its columns do not add up.")
        row, at, next_size = {}, start + self._head.size, iter(sizes).__next__
        for name, fixed, decode in self._columns:
            try:
                row[name] = decode(buffer[at : (at := at + (fixed or next_size()))])
            except ShardwireError as error:
                raise error.replace(f"Its column {excerpt(name)!r}{error}") from error
            except _MISFITS as error:
                raise CorruptDataError(
                    f"Its column {excerpt(name)!r} does not fit its encoding ({excerpt(error)})."
                ) from None
        return row


class MdsDecoder:
    expands, apart = True, False

    def __init__(
        self, description: Description, allow_pickle: bool, placeholders: bool = False
    ) -> None:
        allowed = checked_flag("allow_pickle", allow_pickle)
        unpickle = partial(load_pickle, allow_pickle=allowed, where="", placeholders=placeholders)
        self._names = description.shard_map.names
        sets, numbers = _column_sets(description)
        known = [Columns(columns, unpickle) for columns in sets]
        self._of_shard = [known[number] for number in numbers]
        self._expansion = max(columns.expansion for columns in known)
        self._overhead = max(columns.overhead for columns in known)

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        loaded = packed.sizes * self._expansion + self._overhead
        count = fitting(loaded, max_bytes)
        rows: list[dict[str, Any]] = []
        buffer, at, of_shard = packed.buffer, packed.start, self._of_shard
        try:
            for shard, size in zip(shards.tolist(), packed.sizes[:count].tolist(), strict=False):
                rows.append(of_shard[shard].row(buffer, at, size))
                at += size
        except ShardwireError as error:
            where = f"Record {indices[len(rows)]} of {self._names[shards[len(rows)]]}"
            raise error.replace(f"{where} cannot be read. {error}") from error
        return Records(rows, int(loaded[:count].sum()))


def column_encodings(description: Description) -> dict[str, str]:
    return dict(column for columns in _column_sets(description)[0] for column in columns)


def _column_sets(description: Description) -> tuple[list[list[tuple[str, str]]], list[int]]:
    """Returns the sets of columns, and the number of each shard's."""
    with contextlib.suppress(KeyError, msgspec.MsgspecError, UnicodeError):
        sets = msgspec.json.decode(description.details["columns"], type=list[list[tuple[str, str]]])
        numbers = description.shard_map.details["columns"].tolist()
        if all(0 <= number < len(sets) for number in numbers):
            return sets, numbers
    raise CorruptDataError(f"The description of {description.name!r} does not list its columns.")
