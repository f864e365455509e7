"""TFRecord: each record is its length, a checksum of that, the data, and a checksum of the data.

A scan hops from length to length and checks each. The data's checksum is checked at every read.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardwire_core.arrays import Bytes, Ints, any_of, starts_of
from shardwire_core.buffers import empty_bytes
from shardwire_core.errors import CorruptDataError
from shardwire_core.unpacking import GZIP, Codec, codec_of
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.config.options import Options
from shardwire_server.formats.format import Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Notes
from shardwire_server.formats.ranges import RangeReader
from shardwire_server.formats.unpacking import scan_unpacked

_RECIPE = "tfrecord ends 1"
_SUFFIXES = tuple(
    name + end
    for name in (".tfrecord", ".tfrecords", ".tfrec")
    for end in ("", ".gz", "-i-of-n", "-i-of-n.gz", ".gz-i-of-n")
)
_LENGTH_BYTES, _HEAD_BYTES, _FRAME_BYTES = 8, 12, 16
_MASK = np.uint32(0xA282EAD8)
_length_at = struct.Struct("<Q").unpack_from


def _open(part: Part[Options]) -> Opened:
    scanned = scan_unpacked(part.open(part.paths), _RECIPE, scan_records, part.host, _codec_for)
    return scanned.opened(_CheckingReader(scanned.ranges))


def _codec_for(head: bytes) -> Codec | None:
    """Tries the first length's checksum first, since some lengths look like a magic number."""
    if len(head) >= _HEAD_BYTES and not _bad_lengths(head, np.zeros(1, np.int64))[0]:
        return None
    zlib = head.startswith(b"\x78") and int.from_bytes(head[:2]) % 31 == 0
    return GZIP if zlib else codec_of(head)


def scan_records(path: str, chunks: Iterator[bytes], emit: Emit) -> Notes:
    records = size = at = 0  # `at` is where the next record starts
    held = b""  # the part of its header that has been read
    for chunk in chunks:
        chunk, size = held + chunk, size + len(chunk)
        base = size - len(chunk)
        place, last, places = at - base, len(chunk) - _HEAD_BYTES, []
        while place <= last:
            places.append(place)
            place += _length_at(chunk, place)[0] + _FRAME_BYTES
        if places:
            starts = np.array(places, np.int64)
            if any_of(bad := _bad_lengths(chunk, starts)):
                first = int(bad.argmax())
                raise CorruptDataError(
                    f"The length of record {records + first:,} of {path}, at byte "
                    f"{base + places[first]:,}, does not match its checksum, so the file is "
                    f"damaged{'' if records + first else ' or is not a TFRecord file'}."
                )
            records += len(places)
            if place - places[-1] > MAX_RECORD_BYTES:
                raise CorruptDataError(
                    f"Record {records - 1:,} of {path} is {place - places[-1]:,} bytes, "
                    "but the limit is 1 GiB."
                )
            emit(base + np.append(starts[1:], place))
        at, held = base + place, chunk[place:]
    if at != size:
        raise CorruptDataError(
            f"{path} ends at byte {size:,}, inside record {records - (at > size):,}. "
            "Was the copy cut short?"
        )
    return {"records": records}


def _bad_lengths(data: bytes, starts: Ints) -> NDArray[np.bool_]:
    lengths = np.ndarray(len(data) - _LENGTH_BYTES + 1, f"V{_LENGTH_BYTES}", data, strides=(1,))
    return _differing(lengths[starts].tolist(), data, starts + _LENGTH_BYTES)


def _differing(parts: Iterable[bytes | memoryview], data: bytes, places: Ints) -> NDArray[np.bool_]:
    """Compares the checksums of `parts` with the masked ones at those places of `data`."""
    import google_crc32c

    found = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(places))
    stored = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    differing: NDArray[np.bool_] = (found >> 15 | found << 17) + _MASK != stored[places]
    return differing


class _CheckingReader:
    """Reads whole frames, which takes one range for each record, and gives their checked data."""

    def __init__(self, ranges: RangeReader) -> None:
        self._ranges, self.hint = ranges, ranges.hint

    def select(self, request: Request) -> Selection:
        frames = self._ranges.select(request)

        def copy_to(out: Bytes) -> None:
            data, array = empty_bytes(frames.size)
            frames.copy_to(array)
            borders, view = starts_of(frames.sizes), memoryview(data)
            ends = borders[1:] - (_FRAME_BYTES - _HEAD_BYTES)
            spans = zip((borders[:-1] + _HEAD_BYTES).tolist(), ends.tolist(), strict=True)
            records = [view[start:end] for start, end in spans]
            if any_of(bad := _differing(records, data, ends)):
                at = int(bad.argmax())
                path, index = self._ranges.data.paths[request.shards[at]], int(request.indices[at])
                raise CorruptDataError(
                    f"Record {index:,} of {path} does not match its checksum.",
                    shard=path,
                    index=index,
                )
            out.data[:] = b"".join(records)

        return replace(frames, sizes=frames.sizes - _FRAME_BYTES, copy_to=copy_to, in_place=None)


FORMAT = Format("tfrecord", "bytes", _SUFFIXES, Options, _open)
