"""Reads one Arrow file or stream, given an index of its messages. A page is a run of a batch."""

import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.tables.types import plain
from shardwire_server.formats.arrow.columns import Node, nodes_of
from shardwire_server.formats.arrow.messages import Message, Messages
from shardwire_server.formats.tables import values

# The index has a row for each message: these numbers and then, if the schema allows reading in
# place, those that `columns` explains. DICTIONARY is -1 for a batch of rows.
START, END, ROWS, DICTIONARY, EXTENDS, IN_PLACE, LAYOUT = range(7)

_PAGE_BYTES, _MOST_PAGE_ROWS, _MOST_EXTRA_PAGES = 16 << 20, 1 << 18, 1 << 20
_MOST_UNPACKED_BYTES = 4 << 30
_FREE_VALUES = 1 << 24  # nulls take no bytes, so this many need none
_LIKELY_RATIO = 3  # of unpacked to compressed bytes


class ArrowFile:
    """A file of `size` bytes, of which `read(start, size)` gives any range.

    It has no pages until `use_index` is given what `scan` yields.
    """

    def __init__(
        self, path: str, size: int, read: Callable[[int, int], bytes], tensors: bool = True
    ) -> None:
        self.path, self._read = path, read
        with values.naming_faults(path, "Arrow"):
            self._messages = Messages(path, size, read)
            self.stored = pa.ipc.read_schema(pa.py_buffer(self._messages.schema))
            self.schema = pa.schema([plain(field, tensors) for field in self.stored])
            if len(set(self.schema.names)) < len(self.schema):
                raise ConfigError(f"{path} has two columns of one name.")
            self.nodes: dict[str, Node] = {}
            self._counts = 0, 0
            if not self._messages.big_endian:
                self.nodes, self._counts = nodes_of(self.stored, LAYOUT)
        self.use_index(np.zeros(0, np.int64))

    def scan(self, allow_partial: bool = False) -> Iterator[list[int]]:
        with values.naming_faults(self.path, "Arrow"):
            for each in self._messages.each(allow_partial):
                id, layout = each.dictionary, [0] * sum(self._counts)
                if id is None and each.nodes[:1] not in ((), (each.rows,)):
                    raise ValueError(f"the batch at byte {each.start:,} miscounts its rows")
                fits = (len(each.nodes), len(each.buffers)) == self._counts
                if in_place := bool(self.nodes) and fits and not each.compressed:
                    _check_size(each, each.end - each.body)
                    layout = [*each.nodes, *each.buffers]
                    starts = slice(len(each.nodes), None, 2)
                    layout[starts] = [each.body + start for start in layout[starts]]
                id = -1 if id is None else id
                yield [each.start, each.end, each.rows, id, each.extends, in_place, *layout]

    def use_index(self, numbers: Ints) -> None:
        index = numbers.reshape(-1, LAYOUT + sum(self._counts))
        self._places = np.flatnonzero((index[:, DICTIONARY] < 0) & (index[:, ROWS] > 0))
        self._dictionaries = _dictionaries(index)
        self.batches = index[self._places]
        rows, sizes = self.batches[:, ROWS], self.batches[:, END] - self.batches[:, START]
        counts = np.minimum(rows, np.maximum(-(-sizes // _PAGE_BYTES), -(-rows // _MOST_PAGE_ROWS)))
        if counts.sum() > len(counts) + _MOST_EXTRA_PAGES:
            raise CorruptDataError(f"{self.path} is damaged: it claims {rows.sum():,} rows.")
        self._first_pages = starts_of(counts)
        own = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(own)) - self._first_pages[own]
        self.page_rows = rows[own] // counts[own] + (within < rows[own] % counts[own])
        self._page_bytes: Ints = sizes[own] // counts[own]

    @property
    def in_place(self) -> bool:
        """Whether its values lie in the file as they are."""
        return bool(self.nodes and self.batches[:, IN_PLACE].all())

    def page_bytes(self, columns: Sequence[str]) -> Ints:
        return self._page_bytes * _LIKELY_RATIO

    def decoded_with(self, page: int) -> range:
        batch = self._batch_of(page)
        return range(self._first_pages[batch], self._first_pages[batch + 1])

    def extents(self, pages: range, columns: Sequence[str]) -> list[tuple[int, int]]:
        """Returns the start and size of a batch, after those of the dictionaries that it uses."""
        batch = self._batch_of(pages.start)
        spans = []
        for places, firsts, own in self._dictionaries:
            if earlier := int(np.searchsorted(places, self._places[batch])):
                spans += own[firsts[earlier - 1] : earlier].tolist()
        spans = [*sorted(spans), self.batches[batch, [START, END]].tolist()]
        return [(start, end - start) for start, end in spans]

    def read(self, pages: range, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        extents = self.extents(pages, columns)
        with values.naming_faults(self.path, f"Arrow in the batch at byte {extents[-1][0]:,}"):
            stream = [self._messages.schema, *(self._checked(*extent) for extent in extents)]
            wanted = [self.stored.get_field_index(name) for name in columns]
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=wanted)
            data = pa.py_buffer(b"".join(stream))
            del stream
            batch = pa.ipc.open_stream(data, options=options).read_next_batch().select(columns)
            values.validate(batch)
            start = 0
            for rows in self.page_rows[pages.start : pages.stop].tolist():
                # A copy, or each page would hold on to the whole batch.
                arrays = [pa.concat_arrays([each.slice(start, rows)]) for each in batch.columns]
                yield pa.RecordBatch.from_arrays(arrays, names=columns)
                start += rows

    def _checked(self, start: int, size: int) -> bytes:
        """Reads a message, and refuses one that would swell beyond the limit."""
        message = self._messages.at(start)
        data, unpacked = self._read(start, size), message.end - message.body
        if message.compressed:  # each buffer starts with its unpacked size
            buffers = zip(message.buffers[::2], message.buffers[1::2], strict=True)
            places = (message.body - start + at for at, stored in buffers if stored)
            unpacked += sum(max(0, struct.unpack_from("<q", data, at)[0]) for at in places)
            if unpacked > _MOST_UNPACKED_BYTES:
                raise CorruptDataError(
                    f"The batch at byte {start:,} of {self.path} unpacks to {unpacked:,} bytes, "
                    "but the limit is 4 GiB. If it is sound, write smaller batches."
                )
        _check_size(message, unpacked)
        return data

    def _batch_of(self, page: int) -> int:
        return int(np.searchsorted(self._first_pages, page, side="right")) - 1


def _dictionaries(index: Ints) -> list[tuple[Ints, Ints, Ints]]:
    """Returns, for the messages of each dictionary, their places in the index, the number of the
    last one up to each that replaced the dictionary, and their starts and ends."""
    every = np.flatnonzero(index[:, DICTIONARY] >= 0)
    every = every[np.argsort(index[every, DICTIONARY], kind="stable")]
    found = []
    for places in np.split(every, np.flatnonzero(np.diff(index[every, DICTIONARY])) + 1):
        replacing = np.where(index[places, EXTENDS], 0, np.arange(len(places)))
        found.append((places, np.maximum.accumulate(replacing), index[places, START : END + 1]))
    return found


def _check_size(message: Message, size: int) -> None:
    if max(message.nodes, default=0) > 8 * size + _FREE_VALUES:
        raise ValueError(f"the batch at byte {message.start:,} claims far more than it holds")
