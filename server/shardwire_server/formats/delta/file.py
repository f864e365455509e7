"""Reads a Parquet file of a Delta table in the table's schema, which may have changed since."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.tables.arrays import conformed
from shardwire_core.tables.types import members_of, with_members
from shardwire_server.formats.delta.log import Version
from shardwire_server.formats.parquet.file import ParquetFile


class DeltaFile(ParquetFile):
    """Has those of the table's columns that it stores, apart from partitions, in any case."""

    def __init__(
        self, version: Version, path: str, size: int, read: Callable[[int, int], bytes]
    ) -> None:
        super().__init__(path, size, read, "us", tensors=False)  # Delta has no finer timestamps
        self._stored = self.schema
        self._names = _spellings(version.schema.names, self._stored.names)
        own = self._names.keys() - version.partitions.keys()
        self.schema = pa.schema([field for field in version.schema if field.name in own])

    def page_bytes(self, columns: Sequence[str]) -> Ints:
        return super().page_bytes(self._as_stored(columns))

    def extents(self, pages: range, columns: Sequence[str]) -> list[tuple[int, int]]:
        return super().extents(pages, self._as_stored(columns))

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in super().read(pages, self._as_stored(columns)):
            arrays = list(map(self._converted, columns, batch.columns))
            yield pa.RecordBatch.from_arrays(arrays, names=columns)

    def _as_stored(self, columns: Sequence[str]) -> list[str]:
        return [self._names.get(name, name) for name in columns]

    def _converted(self, name: str, column: pa.Array) -> pa.Array:
        stored, wanted = self._stored.field(self._names[name]).type, self.schema.field(name).type
        if stored == wanted:
            return column
        try:
            column = conformed(column, stored).cast(_respelled(wanted, stored))
            return column if column.type == wanted else column.view(wanted)
        except (pa.ArrowException, TypeError) as error:
            raise ConfigError(
                f"The column {name!r} is {stored} in {self._path}, which does not convert to the "
                f"table's {wanted}: {error!s:.200}"
            ) from None


def _spellings(names: Sequence[str], stored: Sequence[str]) -> dict[str, str]:
    """Maps each of the names that is stored, in any case, to its stored spelling."""
    known = {name.lower(): name for name in stored} | {name: name for name in stored}
    return {name: it for name in names if (it := known.get(name) or known.get(name.lower()))}


def _respelled(wanted: pa.DataType, stored: pa.DataType) -> pa.DataType:
    """Spells the members of structs as they are stored, since a cast matches them by exact name."""
    members, others = members_of(wanted), members_of(stored)
    if pa.types.is_struct(wanted) and pa.types.is_struct(stored):
        names = _spellings([each.name for each in members], [each.name for each in others])
        members = [each.with_name(names.get(each.name, each.name)) for each in members]
        others = [stored.field(it.name) if it.name in names.values() else it for it in members]
    if not members or len(members) != len(others):
        return wanted
    pairs = zip(members, others, strict=True)
    return with_members(wanted, [a.with_type(_respelled(a.type, b.type)) for a, b in pairs])
