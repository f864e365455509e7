"""Reads the rows of uncompressed Arrow files where they lie, so that no size needs a cache."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Ints, locate_in, numbers_in, starts_of
from shardwire_core.errors import CorruptDataError, ShardwireError
from shardwire_core.tables.arrays import conformed
from shardwire_core.tables.streams import serialized
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.formats.arrow.columns import Copier, Node, Runs, TooLargeError
from shardwire_server.formats.arrow.file import ROWS, ArrowFile
from shardwire_server.formats.ranges import OFFSET_BYTES, read_numbers
from shardwire_server.storage.files import Files, Preloadable

# Rows differ in size, and a guess that overshoots the budget costs a second try.
_AIM = 0.9


class InPlaceReader:
    """Reads `tables`, whose batches all have the layout `nodes`.

    `constants` has the value of a column for each file, and `kept` is as for `RowReader`.
    """

    def __init__(
        self,
        files: Files,
        tables: Sequence[ArrowFile],
        constants: dict[str, pa.Array],
        schema: pa.Schema,
        kept: Files | None,
    ) -> None:
        self._files, self._constants, self._schema, self._kept = files, constants, schema, kept
        self._nodes = {n: tables[0].nodes[n] for n in schema.names if n not in constants}
        self._index = np.asfortranarray(np.vstack([table.batches for table in tables]))
        counts = np.array([len(table.batches) for table in tables], np.int64)
        self._owners = np.repeat(np.arange(len(tables)), counts)
        self._first_rows = starts_of(self._index[:, ROWS])
        self._shard_starts = self._first_rows[starts_of(counts)]
        self._buffers = [at for node in self._nodes.values() for at in _buffers_in(node)]
        stored = sum(int(self._index[:, at + 1].sum()) for at in self._buffers)
        self._row_bytes = max(1.0, stored / max(1, int(self._first_rows[-1])))

    def select(self, request: Request) -> Selection:
        count = max(1, int(_AIM * request.max_bytes / self._row_bytes))
        shards = request.shards[:count]
        batch = self._leading(self._rows(shards, request.indices[:count]), request.max_bytes)
        self._files.check_unchanged(shards[: len(batch)])
        data = np.frombuffer(serialized(batch), np.uint8)
        self._row_bytes = max(1.0, batch.get_total_buffer_size() / len(batch))
        sizes = np.zeros(len(batch), np.int64)
        sizes[0] = len(data)
        return Selection(len(batch), sizes, lambda out: np.copyto(out, data))

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        """Preloads the rows' estimated share of each buffer, since offsets would cost a wait."""
        if not (isinstance(self._files, Preloadable) and self._buffers):
            return
        starts, stops = self._rows(shards, starts), self._rows(shards, stops - 1) + 1
        first, last = (locate_in(self._first_rows, rows)[0] for rows in (starts, stops - 1))
        runs = np.repeat(np.arange(len(first)), counts := last + 1 - first)
        batches = numbers_in(first, counts)
        index, before = self._index[batches], self._first_rows[batches]
        places, sizes = index[:, self._buffers], index[:, np.add(self._buffers, 1)]
        low, high = (
            (((rows[runs] - before) / index[:, ROWS]).clip(0, 1)[:, None] * sizes).astype(np.int64)
            for rows in (starts, stops)
        )
        owners, some = np.broadcast_to(self._owners[batches, None], low.shape), high > low
        self._files.preload(owners[some], (places + low)[some], (high - low)[some])

    def _rows(self, shards: Ints, indices: Ints) -> Ints:
        if self._kept:
            indices = read_numbers(self._kept, shards, indices * OFFSET_BYTES, 1)[:, 0]
        return self._shard_starts[shards] + indices

    def _leading(self, rows: Ints, max_bytes: int) -> pa.RecordBatch:
        """Reads leading rows that fit and are sound, so that a fault costs only its own row."""
        while len(rows) > 1:
            try:
                return self._batch(rows, min(max_bytes, MAX_RECORD_BYTES))
            except ShardwireError:
                raise
            except (TooLargeError, ValueError, pa.ArrowException):
                rows = rows[: len(rows) // 2]
        try:
            return self._batch(rows, MAX_RECORD_BYTES)
        except ShardwireError:
            raise
        except (TooLargeError, ValueError, pa.ArrowException) as error:
            [shard], row = locate_in(self._shard_starts, rows)
            self._files.check_unchanged(np.array([shard]))  # a change would explain it
            fault = "over 1 GiB" if isinstance(error, TooLargeError) else f"damaged: {error!s:.200}"
            path = self._files.paths[shard]
            raise CorruptDataError(f"The row {row[0]:,} of {path} is {fault}.") from None

    def _batch(self, rows: Ints, budget: int) -> pa.RecordBatch:
        batches, within = locate_in(self._first_rows, rows)
        firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (within == 0))
        runs = Runs(batches[firsts], within[firsts], np.diff(firsts, append=len(rows)))
        copier, arrays = Copier(self._files, self._index, self._owners, budget), []
        for field in self._schema:
            if field.name in self._constants:
                arrays.append(self._constants[field.name].take(self._owners[batches]))
            else:
                array = copier.array(self._nodes[field.name], runs)
                array.validate(full=True)
                arrays.append(conformed(array, field.type))
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)


def _buffers_in(node: Node) -> list[int]:
    return [*node.buffers, *(at for member in node.members for at in _buffers_in(member))]
