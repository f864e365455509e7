"""Reads a Parquet file of a Delta table in the table's schema, which may have changed since."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from shardwire_core.errors import ConfigError
from shardwire_core.tables.arrays import conformed
from shardwire_server.formats.delta.log import Version
from shardwire_server.formats.parquet.file import ParquetFile


class DeltaFile(ParquetFile):
    """Has those of the table's columns that it stores, apart from partitions."""

    def __init__(
        self, version: Version, path: str, size: int, read: Callable[[int, int], bytes]
    ) -> None:
        super().__init__(path, size, read, "us", tensors=False)  # Delta has no finer timestamps
        self._stored = self.schema
        own = set(self._stored.names) - set(version.partitions)
        self.schema = pa.schema([field for field in version.schema if field.name in own])

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in super().read(pages, columns):
            arrays = list(map(self._converted, columns, batch.columns))
            yield pa.RecordBatch.from_arrays(arrays, names=columns)

    def _converted(self, name: str, column: pa.Array) -> pa.Array:
        stored, wanted = self._stored.field(name).type, self.schema.field(name).type
        try:
            return column if stored == wanted else conformed(column, stored).cast(wanted)
        except (pa.ArrowException, TypeError) as error:
            raise ConfigError(
                f"The column {name!r} is {stored} in {self._path}, which does not convert to the "
                f"table's {wanted}: {error!s:.200}"
            ) from None
