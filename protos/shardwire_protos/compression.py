"""Decompresses packed records, each of which is one zstd frame.

Frames state their content size, so a whole message is measured before anything is allocated and
then decompressed in one call that releases the GIL. Anything unusual goes frame by frame.
"""

import threading

import numpy as np
import zstandard

from shardwire_core.arrays import Bytes, Ints, Mask, fitting, starts_of
from shardwire_core.errors import CorruptDataError
from shardwire_core.lazy import lazy
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records
from shardwire_protos.limits import MAX_RECORD_BYTES

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UNKNOWN = -1
_SHORTEST_FRAME_BYTES = 9
_BLOCK_HEADER_BYTES = 3
_RUN_BLOCK = 2  # a block's type, in place: it stores one byte, whatever size it states
MOST_EXPANSION = 32_768  # a run block of 4 bytes stands for at most 128 KiB
# Input of this size cannot overshoot a limit by much.
_STEP_BYTES = 1024
# A frame that gives more than this is first measured to its end, and only then kept.
_UNMEASURED_BYTES = 32 << 20


def compressed_shards(description: Description) -> Mask:
    shard_map = description.shard_map
    return shard_map.details.get("compressed", np.zeros(len(shard_map))).astype(np.bool_)


class _Contexts(threading.local):
    """Gives each thread a context of its own, since a context serves one call at a time."""

    def __init__(self, dictionary: bytes | None) -> None:
        self._dictionary = dictionary

    @lazy
    def context(self) -> zstandard.ZstdDecompressor:
        words = zstandard.ZstdCompressionDict(self._dictionary) if self._dictionary else None
        return zstandard.ZstdDecompressor(dict_data=words)


class Decompressor:
    """Gives the records of one dataset as `bytes`, whichever of its shards are compressed."""

    def __init__(self, description: Description) -> None:
        self._names = description.shard_map.names
        self._compressed = compressed_shards(description)
        self._none_compressed = not self._compressed.any()
        self._dictionary = description.details.get("dictionary")
        self._contexts = _Contexts(self._dictionary)

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        """Returns the leading records that fit in `max_bytes`, at least one."""
        if self._none_compressed:
            return Records(packed, packed.size)
        frames: Mask = self._compressed[shards] & (packed.sizes > 0)
        if not frames.any():
            return Records(packed, packed.size)
        data, starts = packed.array(), starts_of(packed.sizes)[:-1]
        sizes = np.where(frames, _content_sizes(data, starts, packed.sizes, frames), packed.sizes)
        possible = np.minimum(packed.sizes * MOST_EXPANSION, MAX_RECORD_BYTES)
        if sizes.min() >= 0 and (sizes <= possible).all() and sizes[frames].all():
            count = fitting(sizes, max_bytes)
            try:
                records = self._all_at_once(packed, frames[:count], starts, sizes)
                return Records(records, int(sizes[:count].sum()))
            except zstandard.ZstdError:
                pass  # the loop below finds the record at fault
        records, total = [], 0
        for at, stored in enumerate(packed[:]):
            record = self._one(stored, shards[at], indices[at]) if frames[at] else stored
            if records and total + len(record) > max_bytes:
                break
            records.append(record)
            total += len(record)
        return Records(records, total)

    def _all_at_once(self, packed: Packed, frames: Mask, starts: Ints, sizes: Ints) -> list[bytes]:
        chosen = np.flatnonzero(frames)
        if not len(chosen):
            return packed[: len(frames)]
        segments = np.stack([starts[chosen] + packed.start, packed.sizes[chosen]], axis=1)
        pieces = self._contexts.context.multi_decompress_to_buffer(
            zstandard.BufferWithSegments(packed.buffer, segments.tobytes()),
            decompressed_sizes=sizes[chosen].tobytes(),
        )
        decompressed = [pieces[at].tobytes() for at in range(len(chosen))]
        if len(chosen) == len(frames):
            return decompressed
        records = packed[: len(frames)]
        for at, record in zip(chosen.tolist(), decompressed, strict=True):
            records[at] = record
        return records

    def _one(self, frame: bytes, shard: int, index: int) -> bytes:
        where = f"Record {index} of {self._names[shard]}"
        too_large = CorruptDataError(f"{where} decompresses to more than the limit of 1 GiB.")
        pieces: list[bytes] = []
        size = 0
        try:
            stream = self._contexts.context.decompressobj()
            stated = zstandard.frame_content_size(frame)
            if stated > MAX_RECORD_BYTES:
                raise too_large
            if stated > MOST_EXPANSION * len(frame):
                raise zstandard.ZstdError(f"{len(frame):,} bytes cannot hold {stated:,}")
            for at in range(0, len(frame), _STEP_BYTES):
                pieces.append(stream.decompress(frame[at : at + _STEP_BYTES]))
                size += len(pieces[-1])
                if size > MAX_RECORD_BYTES:
                    raise too_large
                if size > _UNMEASURED_BYTES:
                    pieces.clear()
            if not stream.eof or stream.unused_data:
                raise zstandard.ZstdError("the frame and the record end at different bytes")
            if size > _UNMEASURED_BYTES:
                return self._contexts.context.decompress(frame, max_output_size=size)
        except zstandard.ZstdError as error:
            if not frame.startswith(ZSTD_MAGIC):
                hint = "if the file is not compressed, set the option compression=none"
            elif self._dictionary is None:
                hint = "it is damaged, or needs the option `dictionary`"
            else:
                hint = "it is damaged, or needs another dictionary"
            raise CorruptDataError(f"{where} does not decompress ({error}); {hint}.") from None
        return b"".join(pieces)


def _content_sizes(data: Bytes, starts: Ints, sizes: Ints, frames: Mask) -> Ints:
    """Reads the content size in each frame's header (RFC 8878, 3.1.1.1), or _UNKNOWN.

    It is unknown too where a record goes on after its frame: the fast call would drop the rest.
    """

    def byte_at(places: Ints) -> Ints:
        return data.take(places, mode="clip").astype(np.int64)

    descriptor = byte_at(starts + 4)
    size_flag, single_segment = descriptor >> 6, descriptor >> 5 & 1
    width = np.where(size_flag == 0, single_segment, 1 << size_flag)
    at = starts + 6 - single_segment + np.array([0, 1, 2, 4])[descriptor & 3]
    content = np.where(width == 2, 256, 0)
    for place in range(int(width.max())):
        content += np.where(place < width, byte_at(at + place), 0) << (8 * place)
    at += width
    block = byte_at(at) | byte_at(at + 1) << 8 | byte_at(at + 2) << 16
    ends = at + _BLOCK_HEADER_BYTES + np.where(block & 6 == _RUN_BLOCK, 1, block >> 3)
    wanted_ends = starts + sizes - (descriptor & 4)  # that bit adds a checksum of 4 bytes
    known = (width > 0) & (sizes >= _SHORTEST_FRAME_BYTES) & frames
    for frame in np.flatnonzero(known & (block & 1 == 0)):
        ends[frame] = _end_of_blocks(data.data, int(ends[frame]), int(wanted_ends[frame]))
    return np.where(known & (ends == wanted_ends), content, _UNKNOWN)


def _end_of_blocks(data: memoryview, at: int, limit: int) -> int:
    """Follows a frame's blocks from `at` to the end of the one that is marked as the last."""
    while at < limit:
        block = int.from_bytes(data[at : at + _BLOCK_HEADER_BYTES], "little")
        at += _BLOCK_HEADER_BYTES + (1 if block & 6 == _RUN_BLOCK else block >> 3)
        if block & 1:
            return at
    return _UNKNOWN
