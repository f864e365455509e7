"""Packs the messages of Fetch: arrays of indices one way, one blob of records the other.

A reply is an ordinary FetchResponse, but is framed here rather than by protobuf, which would copy
the blob once more on each side. The records are gathered straight into the final message.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from shardwire_core.arrays import Bytes, Hashes, Ints, distinct, starts_of
from shardwire_core.errors import ConfigError
from shardwire_core.lazy import lazy
from shardwire_core.native import _loops
from shardwire_core.stopwatch import Timing
from shardwire_protos.checksum import SEAL_BYTES, GarbledError, seal_for
from shardwire_protos.description import Description
from shardwire_protos.limits import MAX_FETCH_BYTES, MAX_RECORD_BYTES, MAX_REQUEST_INDICES
from shardwire_protos.v1 import shardwire_pb2 as pb

_COUNT_TAG, _SIZES_TAG, _DATA_TAG, _ANNEX_TAG = 0x08, 0x12, 0x1A, 0x22
_SERVER_TAG, _STORE_TAG, _STALLED_TAG = 0x2D, 0x35, 0x3D
# The times have a fixed width, so that a reply's size is known before its records are read.
_TIMING = struct.Struct("<BIBIBI")
_MOST_MICROSECONDS = (1 << 32) - 1
_UNTIMED = Timing()
# What follows a reply's annex: its times and its checksum.
END_BYTES = _TIMING.size + SEAL_BYTES

# The unit of a hint that names records.
RECORDS = "records"

_M = TypeVar("_M", bound=Message)


class Units(NamedTuple):
    """Asks for runs of `counts` units, such as tokens, in the place of records."""

    unit: str
    counts: Ints
    bytes_each: int = 0  # if that is fixed. It is not sent: a client checks replies against it.


@dataclass(frozen=True)
class Request:
    """A FetchRequest, with its arrays unpacked."""

    dataset: str
    shards: Ints
    indices: Ints
    fingerprints: Hashes
    max_bytes: int
    units: Units | None = None
    contents: bytes = b""  # as on the wire, since they are nearly always just compared


class InPlace(Protocol):
    """Sends records from where they lie in mapped files, without a copy of them all."""

    def __call__(self, socket: int, head: bytes, tail: bytes, seed: int) -> int:
        """Returns the hash of all that was sent, or raises if the records were not sound."""


@dataclass(frozen=True)
class Selection:
    """Records that have been found but not yet read, so that the reader can take memory first."""

    count: int
    sizes: Ints
    copy_to: Callable[[Bytes], None]
    annex: bytes = b""
    # Offers to send them from where they lie, if they are in memory.
    in_place: Callable[[], InPlace | None] | None = None

    @lazy
    def size(self) -> int:
        return int(self.sizes.sum())

    @lazy
    def frame(self) -> tuple[bytes, bytes]:
        """What their FetchResponse has before them, and between them and its times."""
        sizes = self.sizes.astype("<u4").tobytes()
        head = _field(_COUNT_TAG, self.count) + _field(_SIZES_TAG, len(sizes)) + sizes
        annex = self.annex and _field(_ANNEX_TAG, len(self.annex)) + self.annex
        return head + _field(_DATA_TAG, self.size), annex


@dataclass(frozen=True)
class Packed:
    """Records that lie back to back in `buffer`, from `start` on.

    For a decoder that only ever cuts them out, they may instead have come `apart`.
    """

    count: int
    sizes: Ints
    buffer: bytes
    start: int = 0
    annex: bytes = b""
    apart: list[bytes] | None = None
    timing: Timing = _UNTIMED

    @lazy
    def size(self) -> int:
        return int(self.sizes.sum())

    def array(self) -> Bytes:
        return np.frombuffer(self.buffer, np.uint8, self.size, self.start)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice, /) -> list[bytes]:
        """Cuts out a run of the records."""
        if self.apart is not None:
            return self.apart[span]
        first, last, _ = span.indices(self.count)
        start = self.start + (first and int(self._starts[first]))
        return _loops.cut(self.buffer, start, self.sizes[first:last])

    @lazy
    def _starts(self) -> Ints:
        return starts_of(self.sizes)


class Values(Protocol):
    """Records in a list, or in a form that makes them only when a run of them is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> list[Any]: ...


class Records(NamedTuple):
    """Decoded records, and about how many bytes of data they hold."""

    values: Values
    size: int


STILL_LOADING = Selection(0, np.empty(0, np.int64), lambda out: None)


def request_for(
    description: Description,
    shards: Ints,
    indices: Ints,
    max_bytes: int,
    units: Units | None = None,
) -> Request:
    """Makes a request that expects the data of `description`."""
    shard_map = description.shard_map
    named = distinct(shards, len(shard_map))
    fingerprints, contents = shard_map.fingerprints[named], shard_map.contents[named].tobytes()
    return Request(description.name, shards, indices, fingerprints, max_bytes, units, contents)


def pack_request(request: Request) -> bytes:
    return pb.FetchRequest(
        dataset=request.dataset,
        shards=request.shards.astype("<u4").tobytes(),
        indices=request.indices.astype("<i8", copy=False).tobytes(),
        fingerprints=request.fingerprints.astype("<u8", copy=False).tobytes(),
        max_bytes=request.max_bytes,
        unit=request.units.unit if request.units else "",
        counts=request.units.counts.astype("<u4").tobytes() if request.units else b"",
        contents=request.contents,
    ).SerializeToString()


def parse_request(kind: type[_M], message: bytes) -> _M:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise ConfigError(f"The request is not a {kind.__name__}.") from None


def unpack_request(message: bytes) -> Request:
    fields = parse_request(pb.FetchRequest, message)
    shards, indices, fingerprints = fields.shards, fields.indices, fields.fingerprints
    if len(shards) % 4 or len(indices) != 2 * len(shards) or len(fingerprints) % 8:
        raise ConfigError(
            f"The request has {len(shards)} bytes of shards, {len(indices)} of indices and "
            f"{len(fingerprints)} of fingerprints, but these are arrays of 4, 8 and 8 bytes an "
            "entry, and the first two are equally long."
        )
    if len(fields.counts) != (len(shards) if fields.unit else 0):
        raise ConfigError(
            "The request must have a count for each index if it names a unit, or none."
        )
    if len(fields.contents) not in (0, len(fingerprints)):
        raise ConfigError("The request must have a content hash for each fingerprint, or none.")
    check_count(len(shards) // 4)
    return Request(
        fields.dataset,
        _from_uint32(shards),
        np.frombuffer(indices, "<i8"),
        np.frombuffer(fingerprints, "<u8"),
        min(fields.max_bytes or MAX_FETCH_BYTES, MAX_FETCH_BYTES),
        Units(fields.unit, _from_uint32(fields.counts)) if fields.unit else None,
        fields.contents,
    )


def _from_uint32(data: bytes) -> Ints:
    return np.frombuffer(data, "<u4").astype(np.int64)


def check_count(count: int) -> None:
    if count > MAX_REQUEST_INDICES:
        raise ConfigError(
            f"The request has {count:,} indices, but the limit is {MAX_REQUEST_INDICES:,}."
        )


def pack_reply(selection: Selection, seed: int, timing: Callable[[], Timing] = Timing) -> bytes:
    """Reads the selected records into a serialized FetchResponse, and then asks for its times."""
    (head, annex), size = selection.frame, selection.size
    end = len(head) + size + len(annex) + _TIMING.size
    message = _loops.Blank(end + SEAL_BYTES)  # which saves a copy, and a pass of zeros
    array = np.frombuffer(memoryview(message), np.uint8)
    array.data[: len(head)] = head
    selection.copy_to(array[len(head) : len(head) + size])
    array.data[len(head) + size : end] = annex + pack_timing(timing())
    array.data[end:] = seal_for(array.data[:end], seed)
    return message.bytes


def pack_timing(timing: Timing) -> bytes:
    server, store, stalled = (min(int(each * 1e6), _MOST_MICROSECONDS) for each in timing)
    return _TIMING.pack(_SERVER_TAG, server, _STORE_TAG, store, _STALLED_TAG, stalled)


def read_selection(selection: Selection) -> Packed:
    """Reads the selected records for use in this process."""
    buffer = _loops.Blank(selection.size)
    selection.copy_to(np.frombuffer(memoryview(buffer), np.uint8))
    sizes = selection.sizes.astype(np.int64, copy=False)
    return Packed(selection.count, sizes, buffer.bytes, annex=selection.annex)


def unpack_reply(message: bytes, asked: int) -> Packed:
    """Finds the records in a serialized FetchResponse, and checks every size in it."""
    count, sizes, start, size = unpack_head(message, asked)
    annex, timing = unpack_tail(message[start + size :])
    return Packed(count, sizes, message, start, annex, timing=timing)


def unpack_head(message: bytes, asked: int) -> tuple[int, Ints, int, int]:
    """Reads a reply's count and sizes, and the start and size of its records."""
    count, at = _read_field(message, 0, _COUNT_TAG)
    sizes_bytes, sizes_at = _read_field(message, at, _SIZES_TAG)
    size, start = _read_field(message, sizes_at + sizes_bytes, _DATA_TAG)
    if count > asked or sizes_bytes != 4 * count or start > len(message):
        raise GarbledError("the parts of its reply do not add up")
    sizes = np.frombuffer(message, "<u4", count, sizes_at).astype(np.int64)
    if sizes.sum() != size or (size > MAX_RECORD_BYTES and sizes.max() > MAX_RECORD_BYTES):
        raise GarbledError("the record sizes in its reply do not add up")
    return count, sizes, start, size


def unpack_tail(tail: bytes) -> tuple[bytes, Timing]:
    """Reads the annex and the times from all that follows a reply's records."""
    size, start = _read_field(tail, 0, _ANNEX_TAG)
    at, times = start + size, []
    for tag in (_SERVER_TAG, _STORE_TAG, _STALLED_TAG):
        present = at < len(tail) and tail[at] == tag  # protobuf leaves out a 0
        times.append(int.from_bytes(tail[at + 1 : at + 5], "little") / 1e6 if present else 0.0)
        at += 5 * present
    if at + SEAL_BYTES != len(tail):
        raise GarbledError("the parts of its reply do not add up")
    return tail[start : start + size], Timing(*times)


def _field(tag: int, number: int) -> bytes:
    """Encodes a tag and a varint: a number's field, or the start of one of that many bytes."""
    encoded = [tag]
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _read_field(message: bytes, at: int, tag: int) -> tuple[int, int]:
    """Decodes what `_field` made: the number, and where it ends. An absent field is 0."""
    if at >= len(message) or message[at] != tag:
        return 0, at
    number = 0
    for place, byte in enumerate(message[at + 1 : at + 6]):
        number |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return number, at + place + 2
    raise GarbledError("a number in its reply does not end")
