"""Picks rows from decoded pages, as one Arrow batch in the order asked."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwire_core import counters
from shardwire_core.arrays import Ints, fitting, groups, starts_of
from shardwire_core.errors import CorruptDataError
from shardwire_core.per_process import PerProcess
from shardwire_core.tables.arrays import conformed, leaves_of, with_leaves
from shardwire_core.tables.streams import stream_size, write_stream
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_protos.natural_blocks import BLOCK_BYTES
from shardwire_server.formats.ranges import OFFSET_BYTES, read_numbers
from shardwire_server.formats.tables import values
from shardwire_server.formats.tables.decoding import MOST_QUEUED, Decoder, Group
from shardwire_server.formats.tables.page_cache import PageCache
from shardwire_server.storage.disk_cache import key_for
from shardwire_server.storage.files import Files, Preloadable, Releasable

# Columns that lie this close are fetched together. Some writers put a column's metadata after it.
_GAP_BYTES = 4 << 10
_VERSION = 2  # of a page in the disk cache
# The size of a row that has broken text, so that a reply ends before it.
_BROKEN = 1 << 40
# Picked rows reuse the memory of replies. Arrow's own allocator kept 100 MB more, of which none
# was in use.
_POOL = pa.system_memory_pool()


class TableFile(Protocol):
    """A file whose rows come in pages, the smallest runs that are worth decoding alone."""

    schema: pa.Schema
    page_rows: Ints

    def decoded_with(self, page: int) -> range:
        """Returns the pages that can only be decoded together with this one."""

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Decodes what `decoded_with` gave, a page at a time, in any form of the schema's types."""


@runtime_checkable
class HasExtents(Protocol):
    """A `TableFile` that knows which bytes it will read, so that they can be fetched ahead."""

    def extents(self, pages: range, columns: Sequence[str]) -> list[tuple[int, int]]:
        """Returns (start, size) ranges within the file. It skips columns that it does not have."""


@dataclass(frozen=True)
class Shard:
    """A file, and the columns that its folders add."""

    file: TableFile
    constants: dict[str, pa.Scalar]
    sample_hash: int

    def read(self, pages: range, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Decodes pages to the types of `schema`. Long values that repeat stay dictionaries."""
        stored = [name for name in schema.names if name not in self.constants]
        batches = self.file.read(pages, stored) if stored else None
        for page in pages:
            batch, rows = next(batches) if batches else {}, int(self.file.page_rows[page])
            arrays = [
                _in_page(
                    batch[name] if name in stored else pa.repeat(self.constants[name], rows), t
                )
                for name, t in zip(schema.names, schema.types, strict=True)
            ]
            yield pa.RecordBatch.from_arrays(arrays, names=schema.names)


class RowReader:
    """Reads a table's rows.

    `kept` holds, for each shard, the numbers of the rows that a filter has left.
    `cache` gives this process's cache, and whether the table's pages are shared.
    `reading` names the options that change a page's values and not its types.
    """

    def __init__(
        self,
        files: Files,
        shards: Sequence[Shard],
        schema: pa.Schema,
        kept: Files | None,
        cache: Callable[[], tuple[PageCache, bool]],
        reading: str,
    ) -> None:
        self._files, self._shards, self._schema, self._kept = files, shards, schema, kept
        self._cache, self._page_schema = cache, schema.append(pa.field("", pa.int64()))
        page_rows = [shard.file.page_rows for shard in shards]
        self._first_pages = starts_of(np.array(list(map(len, page_rows)), np.int64))
        self._first_rows = starts_of(np.concatenate([np.zeros(0, np.int64), *page_rows]))
        recipe = _VERSION, schema.serialize().to_pybytes(), reading
        # The sample catches a new file that has the old one's inode, size and time.
        self._keys = [
            key_for(recipe, path, files.identity(at), shard.sample_hash, page_rows[at].tolist())
            for at, (path, shard) in enumerate(zip(files.paths, shards, strict=True))
        ]
        self._decoders: PerProcess[Decoder] = PerProcess()
        self._row_bytes = 1.0  # in the last reply

    def select(self, request: Request) -> Selection:
        count = max(1, int(request.max_bytes / self._row_bytes))
        shards = request.shards[:count]
        batch = self._pick(shards, self._rows(shards, request.indices[:count]), request.max_bytes)
        self._row_bytes = max(1.0, batch.nbytes / len(batch))
        sizes = np.zeros(len(batch), np.int64)
        sizes[0] = stream_size(batch)
        return Selection(len(batch), sizes, lambda out: write_stream(batch, pa.py_buffer(out)))

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        firsts, lasts = (self._pages_of(self._rows(shards, at)) for at in (starts, stops - 1))
        named = itertools.islice(self._groups_in(shards, firsts, lasts), MOST_QUEUED)
        decoder = self._decoder()
        wanted = list(filter(decoder.lacks, dict.fromkeys(named)))
        if isinstance(self._files, Preloadable):
            self._files.preload(*self._extents(wanted))
        decoder.queue(wanted)

    def _rows(self, shards: Ints, indices: Ints) -> Ints:
        """Returns the stored rows of some records, counted over all shards."""
        if self._kept:
            indices = read_numbers(self._kept, shards, indices * OFFSET_BYTES, 1)[:, 0]
        rows: Ints = indices + self._first_rows[self._first_pages[shards]]
        return rows

    def _pages_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self._first_rows, rows, side="right") - 1

    def _pick(self, shards: Ints, rows: Ints, max_bytes: int) -> pa.RecordBatch:
        """Picks the leading rows that fit. Their sizes become known only page by page."""
        pages = self._pages_of(rows)
        count, total, sizes = len(rows), 0, np.zeros(len(rows), np.int64)
        pieces: list[pa.RecordBatch] = []
        places: list[Ints] = []
        for number, at in groups(pages):
            if not len(at := at[at < count]):
                continue
            shard = int(shards[at[0]])
            page = self._page(shard, number - int(self._first_pages[shard]))
            within = rows[at] - self._first_rows[number]
            sizes[at] = page.column(len(self._schema)).to_numpy()[within]
            if (total := total + int(sizes[at].sum())) > max_bytes:
                count = fitting(sizes[:count], max_bytes)
                total = int(sizes[:count].sum())
                # Or rows that were cut would pile up, a budget's worth from each page.
                pieces = [p for p, was in zip(pieces, places, strict=True) if was[0] < count]
                places = [was for was in places if was[0] < count]
            if sizes[0] > MAX_RECORD_BYTES:
                row = int(rows[0] - self._first_rows[self._first_pages[shard]])
                raise self._refusal(shard, row, page.slice(within[0], 1))
            if at[0] < count:
                pieces.append(
                    self._written_out(pc.take(page, within[at < count], memory_pool=_POOL))
                )
                places.append(at[at < count])
        order = np.argsort(np.concatenate(places))[:count]
        batch = pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces, _POOL)
        pieces.clear()  # or there would be three copies at once
        batch = pc.take(batch, order, memory_pool=_POOL) if len(places) > 1 else batch
        return pa.RecordBatch.from_arrays(batch.columns[:-1], schema=self._schema)

    def _written_out(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if rows.schema.equals(self._page_schema):
            return rows
        columns = list(map(conformed, rows.columns, self._page_schema.types))
        return pa.RecordBatch.from_arrays(columns, schema=self._page_schema)

    def _refusal(self, shard: int, number: int, row: pa.RecordBatch) -> CorruptDataError:
        place = f"row {number:,} of {self._files.paths[shard]}"
        for name, column in zip(self._schema.names, row.columns, strict=False):
            if values.broken_text(column).any():
                return CorruptDataError(f"The column {name!r} in {place} is not valid UTF-8.")
        return CorruptDataError(f"The {place} is over 1 GiB.")

    def _page(self, shard: int, page: int) -> pa.RecordBatch:
        """Returns a decoded page, with the size of each row as a last column."""
        decoder = self._decoder()
        found = decoder.cached(shard, page)
        counters.add_look_up("pages", hit=found is not None)
        if found is not None:
            return found
        return decoder.decoded(Group(shard, self._shards[shard].file.decoded_with(page)), page)

    def _decoder(self) -> Decoder:
        return self._decoders.get(self._new_decoder)

    def _new_decoder(self) -> Decoder:
        # Or a cycle, and any queued hint, would keep the files of a closed table open.
        reader = weakref.proxy(self)
        return Decoder(*self._cache(), self._keys, lambda group: reader._decode(group))

    def _decode(self, group: Group) -> Iterator[pa.RecordBatch]:
        if isinstance(self._files, Preloadable):
            self._files.preload(*self._extents([group]))
        for batch in self._shards[group.shard].read(group.pages, self._schema):
            yield batch.append_column("", pa.array(_row_sizes(batch)))
        if isinstance(self._files, Releasable):
            self._files.release(*self._extents([group]))

    def _groups_in(self, shards: Ints, firsts: Ints, lasts: Ints) -> Iterator[Group]:
        """Yields the groups of runs of pages, which count over all shards."""
        firsts, lasts = firsts - self._first_pages[shards], lasts - self._first_pages[shards]
        for shard, page, last in zip(shards.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            while page <= last:
                yield Group(shard, pages := self._shards[shard].file.decoded_with(page))
                page = pages.stop

    def _extents(self, wanted: Sequence[Group]) -> tuple[Ints, Ints, Ints]:
        """Returns the files, starts and sizes of the chosen columns, and joins those that touch.

        Only small groups are joined, so that workers with other hints cut the same pieces.
        """
        ranges: list[list[int]] = []
        for shard, pages in wanted:
            if isinstance(file := self._shards[shard].file, HasExtents):
                extents = sorted(file.extents(pages, self._schema.names))
                for number, (start, size) in enumerate(extents):
                    if (
                        ranges
                        and ranges[-1][0] == shard
                        and 0 <= start - ranges[-1][2] <= _GAP_BYTES
                        and (number or ranges[-1][2] - ranges[-1][1] < BLOCK_BYTES // 2)
                    ):
                        ranges[-1][2] = start + size
                    else:
                        ranges.append([shard, start, start + size])
        files, starts, ends = np.array(ranges, np.int64).reshape(-1, 3).T
        return files, starts, ends - starts


def _in_page(array: pa.Array, type: pa.DataType) -> pa.Array:
    if any(pa.types.is_dictionary(leaf.type) for leaf in leaves_of(array)):
        array = with_leaves(array, values.compact)
    return conformed(array, type, expand=False)


def _row_sizes(page: pa.RecordBatch) -> Ints:
    sizes = np.minimum(sum(map(values.sizes, page.columns)), _BROKEN)
    return np.where(sum(map(values.broken_text, page.columns)), _BROKEN, sizes)
