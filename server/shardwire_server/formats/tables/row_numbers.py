"""Tells clients which rows of its files a table's `where` has kept, as the unit "rows"."""

from dataclasses import dataclass

from shardwire_core.arrays import Ints, fitting
from shardwire_protos.fetch import Request, Selection
from shardwire_server.formats.format import Hintable, Reader
from shardwire_server.formats.ranges import OFFSET_BYTES, select_ranges
from shardwire_server.storage.files import Files


@dataclass(frozen=True)
class WithRowNumbers:
    rows: Reader
    kept: Files  # for each shard, the numbers of its rows that are left

    def select(self, request: Request) -> Selection:
        if request.units is None:
            return self.rows.select(request)
        sizes = request.units.counts * OFFSET_BYTES
        count = fitting(sizes, request.max_bytes)
        starts = request.indices[:count] * OFFSET_BYTES
        return select_ranges(self.kept, request.shards[:count], starts, sizes[:count])

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        if unit is None and isinstance(self.rows, Hintable):
            self.rows.hint(shards, starts, stops, unit)
