"""Chooses the form in which a reply takes the lane, and cuts it into what is sent at a time.

Large records go from the file's pages to the socket. Only afterwards is it known whether the file
was sound, so the checksum is sent last, or not at all.
"""

from collections.abc import Iterator
from typing import NamedTuple

from shardwire_protos import lane
from shardwire_protos.checksum import SEAL_BYTES, seal_by_record
from shardwire_protos.fetch import InPlace, Selection, pack_reply

# For smaller records one vectorised copy is cheaper than a buffer for each.
_IN_PLACE_BYTES = 16 << 10
# The memory that stands for a record which is sent in place.
_VIEW_BYTES = 256


class Outgoing(NamedTuple):
    """Its memory is taken only once the first of its `writes` is asked for."""

    memory: int
    writes: Iterator[list[memoryview]]


def outgoing(selection: Selection, seed: int, apart: bool) -> Outgoing:
    """With `apart`, the client takes a reply that is sealed by record."""
    frame_bytes = sum(map(len, selection.frame))
    large = apart and selection.size >= _IN_PLACE_BYTES * selection.count
    if large and selection.in_place and (in_place := selection.in_place()):
        view_bytes = selection.count * _VIEW_BYTES
        return Outgoing(frame_bytes + view_bytes, _apart(selection, in_place, seed))
    return Outgoing(frame_bytes + selection.size, _whole(selection, seed))


def _whole(selection: Selection, seed: int) -> Iterator[list[memoryview]]:
    yield [_header(lane.Kind.REPLY, selection), memoryview(pack_reply(selection, seed))]


def _apart(selection: Selection, in_place: InPlace, seed: int) -> Iterator[list[memoryview]]:
    """Hashing comes last, while the client is already busy with the records."""
    head, annex = selection.frame
    yield [_header(lane.Kind.REPLY_APART, selection), memoryview(head), *in_place.records]
    yield [memoryview(annex + seal_by_record(head, in_place.hashes(), annex, seed))]


def _header(kind: lane.Kind, selection: Selection) -> memoryview:
    head, annex = selection.frame
    size = len(head) + selection.size + len(annex) + SEAL_BYTES
    return memoryview(lane.header(kind, size, len(head)))
