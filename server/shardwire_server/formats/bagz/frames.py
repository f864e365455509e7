"""Finds damage to a table of offsets that the checksums of zstd frames do not show.

A wrong offset nearly always cuts a frame, which then does not decompress. Two cases leave whole
frames: an offset that equals its neighbour makes a record empty, and a table that seems to start
later gives each record another's index. Both leave one record with more than its frame.
"""

import numpy as np
import zstandard

from shardwire_core.arrays import Ints, Mask, any_of
from shardwire_core.errors import CorruptDataError
from shardwire_protos.compression import ZSTD_MAGIC
from shardwire_protos.fetch import Request, Selection
from shardwire_server.formats.ranges import OFFSET_BYTES, RangeReader
from shardwire_server.storage.files import Files

_HEAD_BYTES = 5  # the magic number and the descriptor (RFC 8878, 3.1.1.1)
_CHECKSUM_BIT = _CHECKSUM_BYTES = 4
_BLOCK_HEADER_BYTES = 3
_RUN_BLOCK = 2


class FrameReader:
    """Wraps a RangeReader, and checks an empty record's neighbours in a shard with checksums."""

    def __init__(self, ranges: RangeReader, lengths: Ints, compressed: Mask) -> None:
        self._ranges, self._lengths = ranges, lengths
        self._may_have_checksums = compressed & (ranges.data_sizes >= _HEAD_BYTES)

    def select(self, request: Request) -> Selection:
        selection = self._ranges.select(request)
        if any_of(selection.sizes == 0):
            empty = np.flatnonzero(selection.sizes == 0)
            for at in empty[self._may_have_checksums[request.shards[empty]]].tolist():
                self._check_empty(int(request.shards[at]), int(request.indices[at]))
        return selection

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        self._ranges.hint(shards, starts, stops)

    def _check_empty(self, shard: int, index: int) -> None:
        data = self._ranges.data
        [head] = data.read(shard, [(0, _HEAD_BYTES)])
        if not (head.startswith(ZSTD_MAGIC) and head[-1] & _CHECKSUM_BIT):
            self._may_have_checksums[shard] = False
            return
        near = np.arange(max(0, index - 1), min(index + 2, self._lengths[shard]))
        starts, ends = self._ranges.bounds(np.full(len(near), shard), near)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            if _ends_early(data, shard, start, end):
                raise CorruptDataError(
                    f"Record {index} of {data.paths[shard]} is listed as empty, and its neighbour "
                    "as more than a frame, so the file's table of offsets is damaged.",
                    shard=data.paths[shard],
                    index=index,
                )


def check_table_start(data: Files, shard: int, start: int) -> None:
    """Raises if the table that seems to begin at `start` is only the later part of one."""
    if start < OFFSET_BYTES:
        return
    [around] = data.read(shard, [(start - OFFSET_BYTES, 2 * OFFSET_BYTES)])
    before, first = np.frombuffer(around, "<u8").tolist()
    if 0 < before <= first and _ends_early(data, shard, 0, first):
        raise CorruptDataError(
            f"The last 8 bytes of {data.paths[shard]} put its index at byte {start:,}, but it "
            "starts earlier, so they are damaged.",
            shard=data.paths[shard],
        )


def _ends_early(data: Files, shard: int, start: int, end: int) -> bool:
    """Tells from its blocks' headers whether a frame at `start` ends before `end`."""
    if end - start < _HEAD_BYTES:
        return False
    [head] = data.read(shard, [(start, _HEAD_BYTES)])
    if not head.startswith(ZSTD_MAGIC):
        return False
    at = start + zstandard.frame_header_size(head)
    while at + _BLOCK_HEADER_BYTES <= end:
        block = int.from_bytes(data.read(shard, [(at, _BLOCK_HEADER_BYTES)])[0], "little")
        at += _BLOCK_HEADER_BYTES + (1 if block & 6 == _RUN_BLOCK else block >> 3)
        if block & 1:  # the last
            return at + (_CHECKSUM_BYTES if head[-1] & _CHECKSUM_BIT else 0) < end
    return False
