"""Sources of tables, whose records are rows."""

import copy
import threading
import time
from collections.abc import Mapping

import pyarrow as pa

from shardwire.records.cells import Codec
from shardwire.records.tables import TableDecoder
from shardwire.sources.source import CALL_BYTES, Source
from shardwire.views.dataset import DatasetView
from shardwire.views.selected import Picked, Picks
from shardwire.views.view import count_wait
from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError
from shardwire_core.indices import Indices, checked_indices
from shardwire_protos.fetch import Packed, Records
from shardwire_protos.limits import MAX_REQUEST_INDICES


class TableSource(Source):
    """Rows as dicts. Its slices and selections are table sources too."""

    def __init__(self, view: DatasetView) -> None:
        super().__init__(view)
        self._dataset = view
        self._selections: tuple[Picks, ...] = ()  # the last one made comes first

    @property
    def schema(self) -> pa.Schema:
        """The columns as `get_table` gives them."""
        return self._decoder.schema

    @property
    def codecs(self) -> Mapping[str, Codec]:
        """The columns that a record has in decoded form."""
        return dict(self._decoder.codecs)

    def get_table(self, indices: Indices) -> pa.Table:
        """The rows at `indices`, in that order, as they are stored: before any codec or map."""
        asked = wanted = checked_indices(indices, len(self), self.name)
        for picks in self._selections:
            wanted = picks[wanted]
        started = time.perf_counter()
        batches: list[pa.RecordBatch] = []
        done, suspects = 0, MAX_REQUEST_INDICES
        while done < len(wanted):
            some = wanted[done : done + suspects]
            try:
                batches.append(self._leading_rows(some))
                done += len(batches[-1])
            except CorruptDataError as error:  # read ever fewer, to find the row
                if len(some) == 1:
                    error.index = int(asked[done])
                    raise
                suspects = (len(some) + 1) // 2
        count_wait(self._dataset, time.perf_counter() - started)
        return pa.Table.from_batches(batches, self.schema)

    @property
    def _decoder(self) -> TableDecoder:
        decoder = self._dataset.decoder
        assert isinstance(decoder, TableDecoder)
        return decoder

    def _picked(self, picks: Picks) -> "TableSource":
        picked = copy.copy(self)
        Source.__init__(picked, Picked(self._view, picks))
        picked._selections = (picks, *self._selections)
        return picked

    def _leading_rows(self, indices: Ints) -> pa.RecordBatch:
        """Replies are kept whole. What is put back in order is only the number of each row."""
        replies: list[pa.RecordBatch] = []
        lock = threading.Lock()

        def number_rows(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
            batch = self._decoder.batch(packed)
            with lock:
                first = sum(map(len, replies))
                replies.append(batch)
            return Records(list(range(first, first + len(batch))), packed.size)

        order = self._dataset.read(indices, CALL_BYTES, threading.Event(), number_rows)
        with lock:  # a late replica may still be answering
            if len(replies) == 1:
                return replies[0]
            return pa.concat_batches(replies).take(order.values[:])
