"""Decodes one page of one column, and with it the same page of every column below it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Ints, Mask, numbers_in, starts_of
from shardwire_server.formats.carbon import numbers, strings
from shardwire_server.formats.carbon.columns import Column
from shardwire_server.formats.carbon.inflate import MOST_PAGE_BYTES, bitmap, inflate
from shardwire_server.formats.carbon.thrift import Struct

_DICTIONARY, _RLE, _INVERTED_INDEX, _DIRECT_DICTIONARY, _LONG_TEXT, _LONG_CHILD = 0, 2, 3, 5, 14, 15
_KNOWN = {_DICTIONARY, _RLE, _INVERTED_INDEX, _DIRECT_DICTIONARY, _LONG_TEXT, _LONG_CHILD}
_KNOWN |= set(numbers.ENCODINGS)
_STORED_AS_BYTES = (pa.string(), pa.binary(), pa.date32())
MOST_PAGE_ROWS = 32_767  # rows are numbered with 16 bits
_MOST_VALUES = MOST_PAGE_BYTES // 8


@dataclass(frozen=True)
class Page:
    header: Struct
    # The compressed data, then any block of row numbers, then any block of run lengths.
    body: bytes
    dictionary: Struct | None
    # Before 1.5.1, zstd pages of numbers had another byte order.
    old_writer: bool

    @property
    def encodings(self) -> list[int]:
        return list(self.header.get(8, ()))

    @property
    def compressor(self) -> str:
        return str(self.header[1].get(4, b"snappy").decode())

    def data(self, limit: int = MOST_PAGE_BYTES) -> bytes:
        return inflate(self.body[: self.header[3]], self.compressor, limit)

    def nulls(self, count: int) -> Mask:
        stored = bitmap(self.header.get(6, {}).get(2, b""), self.compressor, count)
        return np.concatenate([stored, np.zeros(count - len(stored), np.bool_)])


def decode(column: Column, count: int, page_of: Callable[[Column], Page]) -> pa.Array:
    """Decodes a page. `count` comes from the parent, since a child's header may have it wrong."""
    page = page_of(column)
    for encoding in set(page.encodings) - _KNOWN:
        raise NotImplementedError(f"the encoding {encoding}, in the column {column.name!r}")
    sizes = [page.header[3], page.header.get(4, 0), page.header.get(5, 0)]
    if min(sizes) < 0 or max(sizes) > len(page.body):
        raise ValueError(f"the parts of a page of {column.name!r} do not fit into it")
    if pa.types.is_struct(column.type):
        numbers.fixed(page.data(2 * count), count, ">i2")
        members = [decode(child, count, page_of) for child in column.children]
        nulls = np.logical_and.reduce([_nulls(member) for member in members])
        names = [field.name for field in column.type]
        return pa.StructArray.from_arrays(members, names, mask=pa.array(nulls))
    if column.children:
        return _list(column, count, page, page_of)
    return _leaf(column, count, page)


def _list(column: Column, count: int, page: Page, page_of: Callable[[Column], Page]) -> pa.Array:
    """Decodes arrays or maps. A null one is stored as one null element."""
    entries = numbers.fixed(page.data(8 * count), 2 * count, ">i4").astype(np.int64)
    lengths, starts = entries[::2], entries[1::2]
    misplaced = (lengths > 0) & (starts != starts_of(lengths)[:-1])
    if lengths.min(initial=0) < 0 or lengths.sum() > _MOST_VALUES or misplaced.any():
        raise ValueError(f"the lengths of the arrays in {column.name!r} are impossible")
    elements = decode(column.children[0], int(lengths.sum()), page_of)
    nulls = (lengths == 1) & np.append(_nulls(elements), False)[starts_of(lengths)[:-1]]
    elements = elements.filter(np.repeat(~nulls, lengths))
    offsets = pa.array(starts_of(np.where(nulls, 0, lengths)), pa.int32())
    if not pa.types.is_map(column.type):
        return pa.ListArray.from_arrays(offsets, elements, mask=pa.array(nulls))
    keys, items = elements.flatten()
    if keys.null_count:
        raise NotImplementedError(f"a map with a null key, in the column {column.name!r}")
    return pa.MapArray.from_arrays(offsets, keys, items, mask=pa.array(nulls))


def _leaf(column: Column, count: int, page: Page) -> pa.Array:
    encodings, type = page.encodings, column.type
    stored, places = _places(page, count)
    meta = None
    if encodings and encodings[0] in numbers.ENCODINGS:
        meta = numbers.Meta.parse(page.header[9][0])
    elif type not in _STORED_AS_BYTES:
        raise NotImplementedError(
            f"a plain page of {type} in {column.name!r}, as by writers before 1.5.0"
        )
    if meta and meta.store_type != numbers.BYTE_ARRAY:
        if type in _STORED_AS_BYTES:
            raise NotImplementedError(
                f"the store type {meta.store_type} for {type}, in {column.name!r}"
            )
        if page.old_writer and page.compressor == "zstd":
            raise NotImplementedError("zstd pages of numbers from a writer before 1.5.1")
        data = page.data(stored * numbers.WIDEST_BYTES)
        values = numbers.decode(data, stored, encodings[0], meta, type)
        return numbers.to_arrow(
            values if places is None else values[places], page.nulls(count), type
        )
    if page.dictionary:
        data = page.data(3 * stored)
        array, entries = strings.looked_up(data, stored, page.dictionary, page.compressor)
        places = entries if places is None else entries.take(places)
    elif not meta and _DICTIONARY in encodings and type == pa.date32():
        keys = numbers.fixed(page.data(4 * stored), stored, ">i4").astype(np.int64)
        return strings.dates(keys if places is None else keys[places])
    else:
        long = _LONG_TEXT in encodings or _LONG_CHILD in encodings
        array = strings.prefixed(page.data(), stored, 4 if long else 2)
    array = strings.to_arrow(array, type)
    return array if places is None else strings.take(array, places)


def _places(page: Page, count: int) -> tuple[int, Ints | None]:
    """Returns how many values are stored and, unless in order, which of them each row has."""
    ids_at = page.header[3]
    runs_at = ids_at + page.header.get(4, 0)
    stored, places = count, None
    if _RLE in page.encodings and (size := page.header.get(5, 0)) > 0:
        runs = np.frombuffer(page.body[runs_at : runs_at + size], ">i2")[1::2].astype(np.int64)
        if runs.min(initial=0) < 0 or runs.sum() != count or count > MOST_PAGE_ROWS:
            raise ValueError(f"the runs of a page do not add up to its {count:,} rows")
        stored, places = len(runs), np.repeat(np.arange(len(runs)), runs)
    if _INVERTED_INDEX in page.encodings:
        sorted_at = np.argsort(_sorted_rows(page.body[ids_at:runs_at], count))
        places = sorted_at if places is None else places[sorted_at]
    return stored, places


def _sorted_rows(block: bytes, count: int) -> Ints:
    """Returns the row of each stored value. A run of rows is stored as its two ends."""
    end = 4 + int.from_bytes(block[:4])
    ids = np.frombuffer(block[4:end], ">i2").astype(np.int64)
    runs = np.frombuffer(block[end:], ">i2").astype(np.int64)
    lengths = np.ones(len(ids), np.int64)
    lengths[runs] = ids[runs + 1] - ids[runs] + 1
    lengths[runs + 1] = 0
    if lengths.min(initial=0) >= 0 and lengths.sum() == count <= MOST_PAGE_ROWS:
        rows = numbers_in(ids, lengths)
        if np.array_equal(np.sort(rows), np.arange(count)):
            return rows
    raise ValueError("the inverted index of a page does not list each row once")


def _nulls(array: pa.Array) -> Mask:
    nulls: Mask = array.is_null().to_numpy(zero_copy_only=False)
    return nulls
