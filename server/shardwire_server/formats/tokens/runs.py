"""Reads runs of tokens. A document is the run that its index gives.

A run is sent as its tokens and then, where there are masks, one byte for each of them.
"""

from dataclasses import dataclass, replace

import numpy as np

from shardwire_core.arrays import Bytes, Ints, fitting, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.formats.ranges import OFFSET_BYTES, read_numbers, select_ranges
from shardwire_server.storage.files import Files, Preloadable

_PAIR_BYTES = 2 * OFFSET_BYTES
# Offsets that are looked up at once, which takes several times their size in memory.
_BLOCK_PAIRS = 1 << 16


@dataclass(frozen=True)
class RunReader:
    """Reads shard i of n from file i of `files`, and its mask from file n + i, in one gather."""

    files: Files
    starts: Ints  # of each file's array, in bytes
    token_bytes: int
    masked: bool
    indexes: Files
    num_tokens: Ints
    truncate_at: int | None

    def select(self, request: Request) -> Selection:
        if request.units is None:
            starts, ends = self._documents(request.shards, request.indices)
            return self._tokens(request, starts, ends - starts)
        if request.units.unit == "offsets":
            return self._offsets(request, request.units.counts)
        return self._tokens(request, request.indices, request.units.counts)

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        if unit != "offsets" and isinstance(self.files, Preloadable):
            if unit is None:
                last = self._documents(shards, stops - 1)
                starts, stops = self._documents(shards, starts)[0], last[1]
            self.files.preload(*self._ranges(shards, starts, np.maximum(stops - starts, 0)))

    def _ranges(self, files: Ints, firsts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the files, starts and sizes of runs of tokens, each followed by its mask's."""
        starts, sizes = self.starts[files] + firsts * self.token_bytes, counts * self.token_bytes
        if self.masked:
            masks = files + len(self.num_tokens)
            pairs = (files, masks), (starts, self.starts[masks] + firsts), (sizes, counts)
            files, starts, sizes = (np.stack(pair, axis=1).ravel() for pair in pairs)
        return files, starts, sizes

    def _documents(self, shards: Ints, indices: Ints) -> tuple[Ints, Ints]:
        starts, ends = read_numbers(self.indexes, shards, indices * OFFSET_BYTES, 2).T
        for at in np.flatnonzero((starts < 0) | (starts > ends) | (ends > self.num_tokens[shards])):
            raise CorruptDataError(
                f"The index of {self.files.paths[shards[at]]} is damaged; open the dataset again "
                "to rebuild it."
            )
        if self.truncate_at is not None:
            ends = starts + np.minimum(ends - starts, self.truncate_at)
        return starts, ends

    def _tokens(self, request: Request, firsts: Ints, counts: Ints) -> Selection:
        sizes = counts * (self.token_bytes + self.masked)
        count = self._fitting(request, sizes)
        files, starts, parts = self._ranges(request.shards[:count], firsts[:count], counts[:count])
        selection = select_ranges(self.files, files, starts, parts)
        return replace(selection, count=count, sizes=sizes[:count])

    def _offsets(self, request: Request, counts: Ints) -> Selection:
        sizes = counts * _PAIR_BYTES
        count = self._fitting(request, sizes)
        shards, firsts, counts = request.shards[:count], request.indices[:count], counts[:count]

        def copy_to(out: Bytes) -> None:
            before, pairs = starts_of(counts), out.view("<i8").reshape(-1, 2)
            for at in range(0, len(pairs), _BLOCK_PAIRS):
                places = np.arange(at, min(at + _BLOCK_PAIRS, len(pairs)))
                runs = np.searchsorted(before, places, side="right") - 1
                bounds = self._documents(shards[runs], firsts[runs] + places - before[runs])
                pairs[at : at + _BLOCK_PAIRS] = np.stack(bounds, axis=1)
            self.files.check_unchanged(shards)

        return Selection(count, sizes[:count], copy_to)

    def _fitting(self, request: Request, sizes: Ints) -> int:
        if sizes[0] <= MAX_RECORD_BYTES:  # a later one that large would not fit
            return fitting(sizes, min(request.max_bytes, MAX_RECORD_BYTES))
        where = f"{request.indices[0]} of {self.files.paths[request.shards[0]]}"
        size = f"is {sizes[0]:,} bytes, but the limit is 1 GiB"
        if request.units:
            raise ConfigError(f"The run from {where} {size}; ask for it in pieces.")
        raise CorruptDataError(
            f"Document {where} {size}; read it with windows, or set max_document_length and "
            "long_doc_strategy=fragment."
        )
