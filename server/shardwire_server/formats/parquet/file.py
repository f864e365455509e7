"""Reads one Parquet file with pyarrow. A page is a row group, or a run of a large one.

A few bytes of a file can repeat a long value a million times. Such values stay a dictionary in the
page, and are written out only for the rows that are picked.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, ShardwireError
from shardwire_core.tables.arrays import leaves_of, with_leaves
from shardwire_core.tables.types import fields_in, members_of, plain
from shardwire_server.formats.stream import Stream
from shardwire_server.formats.tables import values

# Small enough for the cache to hold many, large enough that a message touches few.
_PAGE_BYTES = 16 << 20
_MOST_PAGE_ROWS = 1 << 18
_MOST_PAGES = 1 << 20
# A row group of several pages is read this much at a time, and not a whole column at once.
_READ_BYTES = 1 << 20
# What one step of decoding a column may come to if every value is the longest.
_STEP_BYTES = 32 << 20
_MOST_STEPS = 4096  # for a column of a row group whose longest value is unknown
_SAMPLE_ROWS = 1024
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the other types take 8 bytes or more


class ParquetFile:
    """A Parquet file of `size` bytes, of which `read(start, size)` gives any range.

    With an `int96_unit` other than "auto", timestamps are cut or wrapped to it unchecked.
    """

    def __init__(
        self,
        path: str,
        size: int,
        read: Callable[[int, int], bytes],
        int96_unit: str = "auto",
        tensors: bool = True,
    ) -> None:
        self._path, self._size, self._read = path, size, read
        self._naming_faults = partial(values.naming_faults, path, "Parquet")
        self._exact, self._tensors = int96_unit == "auto", tensors
        with self._naming_faults():
            file = pq.ParquetFile(Stream(size, read), coerce_int96_timestamp_unit="us")
            self.metadata = file.metadata
            self.schema = pa.schema([plain(field, tensors) for field in file.schema_arrow])
            if len(set(self.schema.names)) < len(self.schema):
                raise ConfigError(f"{path} has two columns of one name.")
            leaves, numbers = list(file.schema), itertools.count()
            # The numbers of Parquet's columns that make up each of ours.
            self._leaves = {
                field.name: [next(numbers) for f in fields_in(field) if not members_of(f.type)]
                for field in self.schema
            }
            # The columns that have INT96 timestamps, and the unit that each is read in.
            self.units = {
                name: "us"
                for name, own in self._leaves.items()
                if any(leaves[at].physical_type == "INT96" for at in own)
            }
            if int96_unit == "ns":
                self.use_nanoseconds(list(self.units))
            # Long lists and wide values of a fixed size can be far larger than their encoding.
            widths = {
                at: leaf.length if leaf.length > 0 else _WIDTHS.get(leaf.physical_type, 8)
                for at, leaf in enumerate(leaves)
                if leaf.max_repetition_level or leaf.length > values.SHORT_VALUE_BYTES
            }
            groups, self._row_bytes = [], []
            for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
                rows = group.num_rows
                decoded = sum(group.column(at).num_values * width for at, width in widths.items())
                step = rows * _PAGE_BYTES // max(1, group.total_byte_size, decoded)
                step = max(1, min(step, _MOST_PAGE_ROWS))
                if not 0 <= rows <= step * _MOST_PAGES:
                    raise ValueError(f"a row group claims {rows:,} rows")
                groups.append(np.diff([*range(0, rows, step), rows]))
                self._row_bytes.append(max(group.total_byte_size, decoded) / max(1, rows))
        self.page_rows = np.concatenate([[], *groups]).astype(np.int64)
        self._first_pages = starts_of(np.array([len(group) for group in groups], np.int64))

    def needs_nanoseconds(self, name: str) -> bool:
        """Tells whether only nanoseconds hold the first INT96 timestamps of a column."""
        if not len(self.page_rows):
            return False
        group, rows = self._group_of(0), min(int(self.page_rows[0]), _SAMPLE_ROWS)
        with contextlib.suppress(ShardwireError), self._naming_faults():  # its reader is told
            both = (next(self._steps(group, name, rows, unit)) for unit in ("us", "ns"))
            return _exact_units(*both) == {"ns"}
        return False

    def use_nanoseconds(self, names: Sequence[str]) -> None:
        """Reads the INT96 timestamps of those columns in nanoseconds from now on."""
        for name in self.units.keys() & names:
            self.units[name], at = "ns", self.schema.get_field_index(name)
            field = self._reader(coerce_int96_timestamp_unit="ns").schema_arrow.field(at)
            self.schema = self.schema.set(at, plain(field, self._tensors))

    def page_bytes(self, columns: Sequence[str]) -> Ints:
        """Estimates each page's size, from the columns' share of the first row group."""
        share = 1.0
        if len(self.page_rows) and self._leaves.keys() - set(columns):
            with self._naming_faults():
                group = self.metadata.row_group(self._group_of(0))
                sizes = {
                    name: max(1, sum(group.column(at).total_uncompressed_size for at in leaves))
                    for name, leaves in self._leaves.items()
                }
            share = sum(sizes.get(name, 0) for name in columns) / sum(sizes.values())
        row_bytes = np.repeat(self._row_bytes, np.diff(self._first_pages))
        page_bytes: Ints = (self.page_rows * row_bytes * share).clip(0, 1 << 40).astype(np.int64)
        return page_bytes

    def decoded_with(self, page: int) -> range:
        group = self._group_of(page)
        return range(self._first_pages[group], self._first_pages[group + 1])

    def extents(self, pages: range, columns: Sequence[str]) -> list[tuple[int, int]]:
        found = []
        with contextlib.suppress(pa.ArrowException, OSError, ValueError):  # `read` reports it
            group = self.metadata.row_group(self._group_of(pages.start))
            for chunk in (
                group.column(at) for name in columns for at in self._leaves.get(name, ())
            ):
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or self._size)
                if 0 <= start < start + chunk.total_compressed_size <= self._size:
                    found.append((start, chunk.total_compressed_size))
        return found

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        group, rows = self._group_of(pages.start), int(self.page_rows[pages.start])
        with self._naming_faults():
            # Most columns share one reader, which is costly to make for a wide table.
            apart = {
                name: self._column(group, name, rows)
                for name in columns
                if name in self.units or self._may_swell(group, name)
            }
            together = [at for name in columns if name not in apart for at in self._leaves[name]]
            reader = self._reader(buffer_size=_READ_BYTES if len(pages) > 1 else 0).reader
            batches = reader.iter_batches(rows, [group], together, use_threads=False)
            for page in pages:
                shared = next(batches, None) if together else None
                arrays = [
                    next(apart[name], None) if name in apart else shared and shared.column(name)
                    for name in columns
                ]
                if any(array is None or len(array) != self.page_rows[page] for array in arrays):
                    raise ValueError("a row group does not have the rows that it claims")
                batch = pa.RecordBatch.from_arrays(arrays, names=columns)
                values.validate(batch)
                yield batch

    def _column(self, group: int, name: str, rows: int) -> Iterator[pa.Array]:
        """Yields the pages of one column, of `rows` rows each."""
        if name not in self.units or not self._exact:
            yield from self._pages(group, name, rows, self.units.get(name, "us"))
            return
        both = (self._pages(group, name, rows, unit) for unit in ("us", "ns"))
        for micro, nano in zip(*both, strict=True):
            if self.units[name] not in _exact_units(micro, nano):
                raise ConfigError(
                    f"The column {name!r} of {self._path} has INT96 timestamps that do not fit the "
                    f"unit {self.units[name]!r} of the table's first rows. Set the option "
                    "int96_unit to 'us', which drops nanoseconds, or to 'ns' if all the years are "
                    "from 1678 to 2261."
                )
            yield micro if self.units[name] == "us" else nano

    def _pages(self, group: int, name: str, rows: int, unit: str) -> Iterator[pa.Array]:
        """Reads long values as a dictionary where pyarrow can, and else a few rows at a time."""
        stored, dictionaries, step = self.metadata.row_group(group), [], rows
        for at in self._may_swell(group, name):
            chunk = stored.column(at)
            size, entries = chunk.total_uncompressed_size, self._dictionary_sizes(group, at)
            longest = size if entries is None else int(entries.max(initial=0))
            fitting = _STEP_BYTES * stored.num_rows // max(1, longest * chunk.num_values)
            if entries is None:
                step = min(step, max(1, fitting, stored.num_rows // _MOST_STEPS))
            elif longest * chunk.num_values <= max(_STEP_BYTES, 2 * size):
                continue
            # pyarrow adds the values that are stored plainly to the dictionary of every later step.
            elif size - entries.sum() <= _STEP_BYTES:
                dictionaries.append(at)
            else:
                step = min(step, max(1, fitting))
        steps = self._steps(group, name, step, unit, dictionaries)
        return steps if step == rows else _gathered(steps, rows)

    def _may_swell(self, group: int, name: str) -> list[int]:
        """Returns a column's leaves whose encoding could repeat long values beyond one step."""
        chunks = {at: self.metadata.row_group(group).column(at) for at in self._leaves[name]}
        return [
            at
            for at, chunk in chunks.items()
            if chunk.physical_type == "BYTE_ARRAY"
            and any("DICTIONARY" in each or each == "DELTA_BYTE_ARRAY" for each in chunk.encodings)
            and chunk.num_values * chunk.total_uncompressed_size > _PAGE_BYTES
        ]

    def _dictionary_sizes(self, group: int, leaf: int) -> Any:
        """Returns the size of each value in a leaf's dictionary, if pyarrow gives one."""
        if any("DELTA" in each for each in self.metadata.row_group(group).column(leaf).encodings):
            return None
        reader = self._reader(read_dictionary=[leaf], buffer_size=_READ_BYTES).reader
        for batch in reader.iter_batches(1, [group], [leaf], use_threads=False):
            *_, found = leaves_of(batch.column(0))
            if pa.types.is_dictionary(found.type) and len(found.dictionary):
                return values.sizes(found.dictionary)
            break
        return None

    def _steps(
        self, group: int, name: str, rows: int, unit: str, dictionaries: Sequence[int] = ()
    ) -> Iterator[pa.Array]:
        reader = self._reader(
            buffer_size=_READ_BYTES, coerce_int96_timestamp_unit=unit, read_dictionary=dictionaries
        ).reader
        for batch in reader.iter_batches(rows, [group], self._leaves[name], use_threads=False):
            yield batch.column(0)

    def _reader(self, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            Stream(self._size, self._read),
            metadata=self.metadata,
            pre_buffer=False,  # which would read from threads of pyarrow's own
            page_checksum_verification=True,
            **options,
        )

    def _group_of(self, page: int) -> int:
        return int(np.searchsorted(self._first_pages, page, side="right")) - 1


def choose_units(files: Sequence[ParquetFile], read: Sequence[str] | None) -> None:
    """Gives each INT96 column that is read one unit in all the files.

    That is microseconds, unless the column's first rows or another file have nanoseconds.
    """
    for name in {name for file in files for name in file.units if not read or name in read}:
        old = [file for file in files if name in file.units]
        others = [f.schema.field(name) for f in files if name in set(f.schema.names) - set(f.units)]
        first = next((file for file in old if len(file.page_rows)), old[0])
        if first.needs_nanoseconds(name) or any(
            inner.type == pa.timestamp("ns") for field in others for inner in fields_in(field)
        ):
            for file in old:
                file.use_nanoseconds([name])


def _exact_units(micro: pa.Array, nano: pa.Array) -> set[str]:
    """Returns the units that hold every timestamp of a column, which was read in both.

    INT96 has nanoseconds of any year. Arrow has microseconds of any year, or nanoseconds from 1677
    to 2262, and pyarrow cuts or wraps the rest.
    """
    units = {"us", "ns"}
    for coarse, fine in zip(leaves_of(micro), leaves_of(nano), strict=True):
        if coarse.type != fine.type:
            us, ns = (each.view(pa.int64()).fill_null(0).to_numpy() for each in (coarse, fine))
            if not np.array_equal(us * 1000, ns):  # both sides wrap alike
                units.discard("us")
            if not np.array_equal(ns // 1000, us):
                units.discard("ns")
    return units


def _gathered(steps: Iterator[pa.Array], rows: int) -> Iterator[pa.Array]:
    """Joins steps into pages of `rows` rows, with dictionaries once a page outgrows its size."""
    held: list[pa.Array] = []
    count = size = 0
    for array in steps:
        swollen, size = size > _STEP_BYTES, size + array.get_total_buffer_size()
        if size > _STEP_BYTES:
            array = with_leaves(array, values.encoded)
            held = held if swollen else [with_leaves(each, values.encoded) for each in held]
        held.append(array[: rows - count])
        if (count := count + len(array)) >= rows:
            yield pa.concat_arrays(held)
            count, size = count - rows, size if size > _STEP_BYTES else 0
            held = [array[len(array) - count :]]
    if count:
        yield pa.concat_arrays(held)
