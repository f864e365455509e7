"""Sources of tables, whose records are rows."""

import copy
import threading
import time
from collections.abc import Mapping

import pyarrow as pa

from shardwire.records.cells import Codec
from shardwire.records.tables import TableDecoder
from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.selected import Picks, Selected
from shardwire.views.view import MESSAGE_BYTES, count_wait, in_pieces
from shardwire_core.arrays import Ints
from shardwire_core.indices import Indices, checked_indices
from shardwire_protos.fetch import Packed, Records
from shardwire_protos.limits import MAX_REQUEST_INDICES

# The budget of a read that a caller waits for. Nothing is read ahead beside it, so it is generous.
_CALL_BYTES = 2 * MESSAGE_BYTES


class TableSource(Source):
    """Rows as dicts. Slices, `select` and `map` keep its methods; `concat` does not."""

    def __init__(self, view: DatasetView) -> None:
        super().__init__(view)
        self._dataset = view

    @property
    def schema(self) -> pa.Schema:
        """The columns as `get_table` gives them."""
        return self._decoder.schema

    @property
    def codecs(self) -> Mapping[str, Codec]:
        """The codec of each column that records hold in decoded form."""
        return dict(self._decoder.codecs)

    @property
    def class_names(self) -> dict[str, list[str]]:
        """The names of the classes of each Hugging Face `ClassLabel` column, by their numbers."""
        return copy.deepcopy(self._decoder.class_names)

    @property
    def classes(self) -> list[str]:
        """The names of the classes of the column `label`, or of the only one that has any."""
        names = self.class_names
        if "label" not in names and len(names) != 1:
            found = f"for {', '.join(names)}; see class_names" if names else "for no column"
            raise AttributeError(f"The dataset {self.name!r} names classes {found}.")
        return names.get("label") or next(iter(names.values()))

    @property
    def version(self) -> int | None:
        """The version of a Delta table that is read, to open the same rows again later."""
        return self._decoder.version

    def get_table(self, indices: Indices) -> pa.Table:
        """Reads the rows at `indices`, in that order, as stored: before any codec or map."""
        checked, started = checked_indices(indices, len(self), self.name), time.perf_counter()
        batches = list(in_pieces(self._leading_rows, checked))
        count_wait(self._dataset, time.perf_counter() - started)
        return pa.Table.from_batches(batches, self.schema)

    @property
    def _decoder(self) -> TableDecoder:
        decoder = self._dataset.decoder
        assert isinstance(decoder, TableDecoder)
        return decoder

    def _picked(self, picks: Picks) -> "TableSource":
        picked = copy.copy(self)
        Source.__init__(picked, Selected(self._view, picks))
        return picked

    def _leading_rows(self, indices: Ints) -> pa.RecordBatch:
        """Reads the leading rows. Replies are kept whole, and only row numbers are put in order."""
        replies: list[pa.RecordBatch] = []
        lock = threading.Lock()

        def number_rows(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
            batch = self._decoder.batch(packed)
            with lock:
                first = sum(map(len, replies))
                replies.append(batch)
            return Records(list(range(first, first + len(batch))), packed.size)

        stored = self._view.locate(indices[:MAX_REQUEST_INDICES])
        order = self._dataset.decoded_by(number_rows).read(stored, _CALL_BYTES, threading.Event())
        with lock:  # a late replica may still be answering
            if len(replies) == 1:
                return replies[0]
            return pa.concat_batches(replies).take(order.values[:])
