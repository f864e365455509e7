"""One Parquet file, read by pyarrow. A page is a row group, or a run of a large one."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwire_protos.arrays import starts_of
from shardwire_protos.errors import ConfigError, CorruptDataError, ShardwireError

# Small enough for the cache to hold many, large enough that a message touches few.
_PAGE_BYTES = 16 << 20
_MOST_PAGE_ROWS = 1 << 18
_MOST_PAGES = 1 << 20
# A row group of several pages is read this much at a time, and not a whole column at once.
_READ_BYTES = 1 << 20


class ParquetFile:
    """`read(start, size)` gives bytes of a file of `size` bytes."""

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._path, self._size, self._read = path, size, read
        with self._naming_faults():
            file = pq.ParquetFile(_Ranges(size, read))
            self.metadata = file.metadata
            self.schema = pa.schema([(each.name, _plain(each.type)) for each in file.schema_arrow])
            if len(set(self.schema.names)) < len(self.schema):
                raise ConfigError(f"{path} has two columns of one name.")
            groups = []
            for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
                rows = group.num_rows
                step = rows * _PAGE_BYTES // max(1, group.total_byte_size)
                step = max(1, min(step, _MOST_PAGE_ROWS))
                if not 0 <= rows <= step * _MOST_PAGES:
                    raise ValueError(f"a row group claims {rows:,} rows")
                groups.append(np.diff([*range(0, rows, step), rows]))
        self.page_rows = np.concatenate([[], *groups]).astype(np.int64)
        self._first_pages = starts_of(np.array([len(group) for group in groups], np.int64))

    def decoded_with(self, page: int) -> range:
        group = self._group_of(page)
        return range(self._first_pages[group], self._first_pages[group + 1])

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in columns])
        with self._naming_faults():
            file = pq.ParquetFile(
                _Ranges(self._size, self._read),
                metadata=self.metadata,
                buffer_size=_READ_BYTES if len(pages) > 1 else 0,
                pre_buffer=False,  # which would read from threads of pyarrow's own
                page_checksum_verification=True,
            )
            batches = file.iter_batches(
                self.page_rows[pages.start],
                [self._group_of(pages.start)],
                columns,
                use_threads=False,
            )
            for page in pages:
                batch = next(batches, None)
                if batch is None or len(batch) != self.page_rows[page]:
                    raise ValueError("a row group does not have the rows that it claims")
                batch = batch.select(columns).cast(schema)
                batch.validate(full=True)
                yield batch

    def _group_of(self, page: int) -> int:
        return int(np.searchsorted(self._first_pages, page, side="right")) - 1

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except ShardwireError:
            raise
        except pa.ArrowNotImplementedError as error:
            raise ConfigError(f"pyarrow cannot read {self._path}: {error}") from None
        except (pa.ArrowException, OSError, ValueError) as error:
            found = " ".join(str(error).split())[:300].rstrip(".")
            raise CorruptDataError(
                f"{self._path} is cut, damaged or not Parquet: {found}."
            ) from None


def _plain(type: pa.DataType) -> pa.DataType:
    """Rows of different pages share no dictionary, and views cannot be picked from."""
    if pa.types.is_dictionary(type):
        return _plain(type.value_type)
    if pa.types.is_struct(type):
        return pa.struct(map(_plain_field, type))
    if pa.types.is_map(type):
        return pa.map_(_plain(type.key_type), _plain_field(type.item_field))
    if pa.types.is_list(type):
        return pa.list_(_plain_field(type.value_field))
    if pa.types.is_large_list(type):
        return pa.large_list(_plain_field(type.value_field))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(_plain_field(type.value_field), type.list_size)
    if pa.types.is_string_view(type):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(type) else type


def _plain_field(field: pa.Field) -> pa.Field:
    """Writers differ in what they mark as required, which changes no value."""
    return pa.field(field.name, _plain(field.type))


class _Ranges(io.RawIOBase):
    """The file that pyarrow reads."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size, self._read, self._at = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        start, left = self._at, max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        self._at += size
        return self._read(start, size) if size else b""
