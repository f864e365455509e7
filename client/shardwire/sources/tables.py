"""Sources of tables, whose records are rows."""

import copy
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa

from shardwire.records.cells import Codec
from shardwire.records.tables import TableDecoder
from shardwire.sources.source import Source
from shardwire.transport.scatter import read_parts
from shardwire.views.dataset import DatasetView
from shardwire.views.selected import Picks, Selected
from shardwire.views.view import MESSAGE_BYTES, View, count_wait, in_pieces, stored_at
from shardwire_core.arrays import Ints
from shardwire_core.indices import Indices, checked_indices
from shardwire_protos.fetch import Packed, Records
from shardwire_protos.limits import MAX_REQUEST_INDICES

# The budget of a read that a caller waits for. Nothing is read ahead beside it, so it is generous.
_CALL_BYTES = 2 * MESSAGE_BYTES


class TableSource(Source):
    """Rows as dicts.

    Slices, `select`, `filter`, `split` and `map` keep its methods. So does a `concat` of tables
    with the same schema, codecs and class names.
    """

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
        versions = {_decoder_of(dataset).version for dataset in self._view.datasets}
        if len(versions) > 1:
            raise AttributeError("These tables have different versions; ask each of them.")
        return versions.pop()

    def get_table(self, indices: Indices) -> pa.Table:
        """Reads the rows at `indices`, in that order, as stored: before any codec or map."""
        checked, started = checked_indices(indices, len(self), self.name), time.perf_counter()
        batches = list(in_pieces(self._leading_rows, checked))
        count_wait(self._view, time.perf_counter() - started)
        return pa.Table.from_batches(batches, self.schema)

    @property
    def _decoder(self) -> TableDecoder:
        return _decoder_of(self._view.datasets[0])

    def _picked(self, picks: Picks) -> "TableSource":
        return self._over(Selected(self._view, picks))

    def _joined(self, sources: Sequence[Source], view: View) -> Source:
        own = self.schema, self.codecs, self._decoder.class_names
        alike = all(
            isinstance(each, TableSource)
            and (each.schema, each.codecs, each._decoder.class_names) == own
            for each in sources
        )
        return self._over(view) if alike else Source(view)

    def _leading_rows(self, indices: Ints) -> pa.RecordBatch:
        """Reads the leading rows. Replies are kept whole, and only row numbers are put in order."""
        replies: list[pa.RecordBatch] = []
        lock = threading.Lock()

        def number_rows(decoder: TableDecoder, packed: Packed, *_: object) -> Records:
            batch = decoder.batch(packed)
            with lock:
                first = sum(map(len, replies))
                replies.append(batch)
            return Records(list(range(first, first + len(batch))), packed.size)

        def read(part: int, at: Ints, max_bytes: int) -> Records:
            dataset = datasets[part]
            numbered = dataset.decoded_by(partial(number_rows, _decoder_of(dataset)))
            return numbered.read(stored[at], max_bytes, threading.Event())

        datasets = self._view.datasets
        parts, stored = stored_at(self._view, indices[:MAX_REQUEST_INDICES])
        order = read_parts(parts, read, _CALL_BYTES).values[:]
        with lock:  # a late replica may still be answering
            if len(replies) == 1:
                return replies[0]
            return pa.concat_batches(replies).take(order)


def _decoder_of(dataset: DatasetView) -> TableDecoder:
    decoder = dataset.decoder
    assert isinstance(decoder, TableDecoder)
    return decoder
