"""Reads one CarbonData file: finds its pages, and names the file in whatever goes wrong."""

import contextlib
import functools
import re
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError
from shardwire_server.formats.carbon import pages, thrift
from shardwire_server.formats.carbon.columns import Column, top_columns
from shardwire_server.formats.carbon.pages import MOST_PAGE_ROWS
from shardwire_server.formats.tables import values

_VERSION = 3
_MOST_METADATA_BYTES = 64 << 20
_HEADER_GUESS_BYTES = 16 << 10
_FIRST_LITTLE_ENDIAN_WRITER = (1, 5, 1)
# What a field of the wrong type, or a number out of range, leads to.
_NONSENSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
# A chunk's header describes all its pages, and takes longer to parse than one of them to decode.
_parse_remembered = functools.lru_cache(maxsize=64)(thrift.parse)
_MOST_REMEMBERED_BYTES = 64 << 10

# Where each chunk starts, and the size of its own header, which its pages follow.
_Blocklet = tuple[list[int], list[int]]


class CarbonFile:
    """A CarbonData file of `size` bytes, of which `read(start, size)` gives any range."""

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._path, self._size, self._read_bytes = path, size, read
        with self._naming_faults():
            listed = self._header()[2]
            self._columns = {column.name: column for column in top_columns(listed)}
            self.schema = pa.schema([(name, each.type) for name, each in self._columns.items()])
            footer_at = int.from_bytes(self._read(size - 8, 8), signed=True)
            footer = self._metadata(footer_at, size - 8 - footer_at)
            written = re.findall(rb"\d+", footer.get(7, {}).get(b"version", b""))[:3]
            self._old_writer = tuple(map(int, written)) < _FIRST_LITTLE_ENDIAN_WRITER
            self._pages: list[tuple[_Blocklet, int]] = []
            rows: list[int] = []
            for fields in footer.get(4, ()):
                blocklet = fields[2], fields[3]
                if not len(listed) == len(fields[2]) == len(fields[3]):
                    raise ValueError(
                        f"a blocklet has {len(fields[2])} of its {len(listed)} columns"
                    )
                counts = fields.get(7) or [page[11] for page in self._chunk(blocklet, 0)[1]]
                if sum(counts) != fields[1] or not all(0 <= n <= MOST_PAGE_ROWS for n in counts):
                    raise ValueError("the rows of a blocklet's pages do not add up")
                self._pages += [(blocklet, page) for page in range(len(counts))]
                rows += counts
            if sum(rows) != footer[1]:
                raise ValueError(
                    f"its footer counts {footer[1]:,} rows and its pages {sum(rows):,}"
                )
            self.page_rows = np.array(rows, np.int64)

    def decoded_with(self, page: int) -> range:
        return range(page, page + 1)

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (self._page(page, columns) for page in pages)

    def _page(self, page: int, columns: Sequence[str]) -> pa.RecordBatch:
        blocklet, number = self._pages[page]

        def page_of(column: Column) -> pages.Page:
            chunk = self._chunk(blocklet, column.chunk)
            start = sum(each[column.chunk] for each in blocklet)
            body = self._read(start + chunk[2][number], chunk[3][number])
            return pages.Page(chunk[1][number], body, chunk.get(4), self._old_writer)

        with self._naming_faults():
            count = int(self.page_rows[page])
            arrays = [pages.decode(self._columns[name], count, page_of) for name in columns]
            batch = pa.RecordBatch.from_arrays(arrays, names=list(columns))
            values.validate(batch)
            return batch

    def _header(self) -> thrift.Struct:
        try:
            header = self._metadata(0, min(self._size, _HEADER_GUESS_BYTES))
        except ValueError:  # it does not say how long it is
            header = self._metadata(0, min(self._size, _MOST_METADATA_BYTES))
        if not isinstance(header.get(1), int) or not isinstance(header.get(2), list):
            raise ValueError("it does not start with a CarbonData header")
        if header[1] != _VERSION:
            raise NotImplementedError(
                f"version {header[1]} of the format, where only {_VERSION} is read"
            )
        if header.get(3) is False:
            raise NotImplementedError("the streaming row format")
        return header

    def _chunk(self, blocklet: _Blocklet, chunk: int) -> thrift.Struct:
        start, size = (each[chunk] for each in blocklet)
        if size <= _MOST_REMEMBERED_BYTES:
            return _parse_remembered(bytes(self._read(start, size)))
        return self._metadata(start, size)

    def _metadata(self, start: int, size: int) -> thrift.Struct:
        if size > _MOST_METADATA_BYTES:
            raise ValueError(f"it claims {size:,} bytes of metadata")
        return thrift.parse(self._read(start, size))

    def _read(self, start: int, size: int) -> bytes:
        if not 0 <= start <= start + size <= self._size:
            raise ValueError(f"it points to byte {max(start, start + size):,} of {self._size:,}")
        return self._read_bytes(start, size)

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except ShardwireError:
            raise
        except (pa.ArrowException, NotImplementedError, *_NONSENSE) as error:
            if type(error) is NotImplementedError:
                raise ConfigError(
                    f"{self._path} uses {error}, which cannot be read; export the table to Parquet."
                ) from None
            found = error if type(error) is ValueError else f"it makes no sense ({error!r:.200})"
            raise CorruptDataError(
                f"{self._path} is cut, damaged or not CarbonData V3: {found}."
            ) from None
