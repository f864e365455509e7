"""TFRecord: each record is its length, a checksum of that, the data, and a checksum of the data.

A scan hops from length to length and checks each. The data's checksum is checked at every read.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from shardwire_core.arrays import Bytes, Ints, Mask, any_of, fitting, starts_of
from shardwire_core.errors import AuthError, ConfigError, CorruptDataError
from shardwire_core.unpacking import GZIP, Codec, codec_of, unpacked
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.config.options import Options
from shardwire_server.config.placement import Placement
from shardwire_server.formats.folders import at_any_depth, series_beside
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Notes
from shardwire_server.formats.ranges import RangeReader
from shardwire_server.formats.unpacking import open_packed, scan_unpacked
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import NO_FILES, Found, has_suffix

_RECIPE = "tfrecord ends 2"
_SUFFIXES = tuple(
    name + end
    for name in (".tfrecord", ".tfrecords", ".tfrec")
    for packing in ("", ".gz", ".zst", ".zstd", ".zlib")
    for end in dict.fromkeys([packing, f"-i-of-n{packing}", f"{packing}-i-of-n"])
)
# Shards are often named like `train-00000-of-01024`.
_BARE = ("-i-of-n", "-i-of-n.gz", "-i-of-n.zst", "-i-of-n.zstd")
_TRIED_FILES = 64  # since writers leave empty shards
_HEAD = np.dtype([("length", "V8"), ("checksum", "<u4")])
_HEAD_BYTES, _CHECKSUM_BYTES, _FRAME_BYTES = 12, 4, 16
_RECOGNIZED_BYTES = 4096
_MASK = np.uint32(0xA282EAD8)
_length_at = struct.Struct("<Q").unpack_from


def _open(part: Part[Options]) -> Opened:
    scanned = scan_unpacked(open_packed(part), _RECIPE, scan_records, part.host, _codec_for)
    return scanned.opened(_CheckingReader(scanned.ranges))


def _codec_for(head: bytes) -> Codec | None:
    """Finds a file's codec. A sound first record means none: its length may look like a codec's."""
    if _starts_a_record(head):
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


def _bad_lengths(data: bytes, starts: Ints) -> Mask:
    heads = np.ndarray(len(data) - _HEAD_BYTES + 1, _HEAD, data, strides=(1,))[starts]
    return _differing(heads["length"].tolist(), heads["checksum"])


def _differing(parts: Iterable[bytes | memoryview], masked: NDArray[np.uint32]) -> Mask:
    import google_crc32c

    found = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(masked))
    differing: Mask = (found >> 15 | found << 17) + _MASK != masked
    return differing


class _CheckingReader:
    """Gives the data of the frames that `ranges` finds, and checks it."""

    def __init__(self, ranges: RangeReader) -> None:
        self._ranges, self.hint = ranges, ranges.hint

    def select(self, request: Request) -> Selection:
        data, (starts, ends) = (
            self._ranges.data,
            self._ranges.bounds(request.shards, request.indices),
        )
        count = fitting(ends - starts, request.max_bytes)
        shards, starts = request.shards[:count], starts[:count] + _HEAD_BYTES
        sizes = ends[:count] - starts - _CHECKSUM_BYTES

        def copy_to(out: Bytes) -> None:
            masked, fours = np.empty(count, "<u4"), np.full(count, _CHECKSUM_BYTES)
            if data.remote:  # where a second range would be a second request
                both = np.empty(len(out) + masked.nbytes, np.uint8)
                data.gather(shards, starts, sizes + fours, both)
                is_data = np.tile([True, False], count).repeat(np.stack([sizes, fours], 1).ravel())
                out[:], masked.view(np.uint8)[:] = both[is_data], both[~is_data]
            else:
                data.gather(shards, starts, sizes, out)
                data.gather(shards, starts + sizes, fours, masked.view(np.uint8))
            data.check_unchanged(shards)
            view, borders = out.data, starts_of(sizes).tolist()
            records = map(view.__getitem__, map(slice, borders, borders[1:]))
            if any_of(bad := _differing(records, masked)):
                path, index = data.paths[shards[bad][0]], int(request.indices[bad.argmax()])
                raise CorruptDataError(
                    f"Record {index:,} of {path} does not match its checksum.",
                    shard=path,
                    index=index,
                )

        return Selection(count, sizes, copy_to)


def _list_shards(listing: Listing, _: Options, __: Placement) -> FileSet:
    return FileSet(_files(listing))


def _files(listing: Listing) -> list[str]:
    def bare_shards(found: Found) -> list[str]:
        series = series_beside(listing, found, lambda name: has_suffix(name, _BARE))
        return [file for files in series if _hold_records(listing, files) for file in files]

    try:
        return at_any_depth(listing, _SUFFIXES, bare_shards)
    except ConfigError as error:
        if error.reason != NO_FILES:
            raise
        try:
            return at_any_depth(listing, _BARE)
        except ConfigError as other:
            raise (error if other.reason == NO_FILES else other) from None


def _recognizes(listing: Listing) -> bool:
    with contextlib.suppress(AuthError, ConfigError):
        files = _files(listing)
        return not has_suffix(files[0], _SUFFIXES) and _hold_records(listing, files)
    return False


def _claims(listing: Listing, root: str, names: list[str]) -> list[str]:
    bare = [name for name in names if has_suffix(name, _BARE)]
    return bare if _hold_records(listing, [root + name for name in bare[:_TRIED_FILES]]) else []


def _hold_records(listing: Listing, files: list[str]) -> bool:
    """Tells whether the first file with content starts with a length and its checksum."""
    with contextlib.suppress(AuthError, ConfigError, CorruptDataError):
        for path in files[:_TRIED_FILES]:
            head = listing.read(path, _RECOGNIZED_BYTES)
            if codec := _codec_for(head):
                head = next(unpacked([head], codec, path), b"")
            if head:
                return _starts_a_record(head)
    return False


def _starts_a_record(head: bytes) -> bool:
    return len(head) >= _HEAD_BYTES and not _bad_lengths(head, np.zeros(1, np.int64))[0]


FORMAT = Format(
    "tfrecord",
    "bytes",
    _SUFFIXES,
    Options,
    _open,
    _list_shards,
    nested=True,
    claims=_claims,
    recognizes=_recognizes,
)
