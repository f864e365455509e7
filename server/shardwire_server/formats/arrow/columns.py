"""Copies runs of values out of uncompressed Arrow batches, without reading the rest of them.

An array is a few buffers: bits that say which values are not null, perhaps offsets, and values or
further arrays. Runs of an array are ranges of these, so the same few gathers serve any number of
rows of any batches. A batch's row of the index says where they are: each array's length and count
of nulls, and then each buffer's start in the file and its size.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Bytes, Ints, Mask, any_of, numbers_in, starts_of
from shardwire_core.tables.types import members_of, with_members
from shardwire_server.storage.files import Files

_OFFSET_BYTES = {
    **dict.fromkeys((pa.string().id, pa.binary().id, pa.list_(pa.null()).id), 4),
    **dict.fromkeys((pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id), 8),
    pa.map_(pa.int8(), pa.null()).id: 4,
}


class Node(NamedTuple):
    """An array. `length` and `buffers` are places in a batch's row of the index."""

    type: pa.DataType
    length: int
    buffers: list[int]
    members: list["Node"]


class Runs(NamedTuple):
    """Run i is `counts[i]` values from `starts[i]` on, in the batch `batches[i]`."""

    batches: Ints
    starts: Ints
    counts: Ints

    def only(self, kept: Mask) -> "Runs":
        return Runs(*(each[kept] for each in self)) if any_of(~kept) else self


class TooLargeError(Exception):
    """The runs take more than the budget."""


def nodes_of(schema: pa.Schema, first: int) -> tuple[dict[str, Node], tuple[int, int]]:
    """Returns each column's node, and how many numbers describe a batch's arrays and its buffers.

    There are none if a type, such as a dictionary or a view, cannot be read in runs.
    """
    types = [_storage(type) for type in schema.types]
    every = list(types)
    for type in every:  # which grows
        every += (type.field(at).type for at in range(type.num_fields))
    counts = [_count_buffers(type) for type in every]
    if min(counts, default=-1) < 0:
        return {}, (0, 0)
    lengths, buffers = itertools.count(first, 2), itertools.count(first + 2 * len(every), 2)

    def node(type: pa.DataType) -> Node:
        own = next(lengths), list(itertools.islice(buffers, _count_buffers(type)))
        return Node(type, *own, [node(type.field(at).type) for at in range(type.num_fields)])

    return dict(zip(schema.names, map(node, types), strict=True)), (2 * len(every), 2 * sum(counts))


def _storage(type: pa.DataType) -> pa.DataType:
    if isinstance(type, pa.BaseExtensionType):
        return _storage(type.storage_type)
    if not type.num_fields or _count_buffers(type) < 0:
        return type
    return with_members(type, [pa.field(m.name, _storage(m.type)) for m in members_of(type)])


def _count_buffers(type: pa.DataType) -> int:
    types = pa.types
    if types.is_null(type):
        return 0
    if types.is_struct(type) or types.is_fixed_size_list(type):
        return 1
    if type.id in _OFFSET_BYTES:
        return 2 if type.num_fields else 3
    fixed = types.is_primitive(type) or types.is_decimal(type) or types.is_fixed_size_binary(type)
    return 2 if fixed else -1


@dataclass
class Copier:
    """Copies up to `budget` bytes. Batch i is row i of `index`, in the file `owners[i]`.

    Offsets that leave their buffers raise ValueError.
    """

    files: Files
    index: Ints
    owners: Ints
    budget: int

    def array(self, node: Node, runs: Runs) -> pa.Array:
        type, runs = node.type, runs.only(runs.counts > 0)
        batches, starts, counts = runs
        if any_of(starts + counts > self.index[batches, node.length]):
            raise ValueError("an array is shorter than its offsets say")
        total = int(counts.sum())
        if not total or not node.buffers:
            self._spend(total // 8)
            return pa.nulls(total, type)
        buffers: list[np.ndarray | None] = [None]
        if any_of(with_nulls := self.index[batches, node.length + 1] > 0):
            self._spend(total // 8)
            valid = np.ones(total, np.bool_)
            valid[with_nulls.repeat(counts)] = self._bits(node.buffers[0], runs.only(with_nulls))
            buffers = [np.packbits(valid, bitorder="little")]
        if width := _OFFSET_BYTES.get(type.id):
            offsets, runs = self._offsets(node.buffers[1], runs, width)
            buffers.append(offsets)
            if not node.members:
                buffers.append(self._bytes(node.buffers[2], *runs))
        elif pa.types.is_fixed_size_list(type):
            runs = Runs(batches, starts * type.list_size, counts * type.list_size)
        elif pa.types.is_boolean(type):
            buffers.append(np.packbits(self._bits(node.buffers[1], runs), bitorder="little"))
        elif not pa.types.is_struct(type):
            width = type.bit_width // 8
            buffers.append(self._bytes(node.buffers[1], batches, starts * width, counts * width))
        members = [self.array(member, runs) for member in node.members]
        wrapped = [None if each is None else pa.py_buffer(each) for each in buffers]
        return pa.Array.from_buffers(type, total, wrapped, children=members or None)

    def _offsets(self, buffer: int, runs: Runs, width: int) -> tuple[np.ndarray, Runs]:
        """Returns the offsets of the values once they lie together, and the runs of their items."""
        batches, starts, counts = runs
        stored = self._bytes(buffer, batches, starts * width, (counts + 1) * width)
        self.budget += len(counts) * width  # the extra offset of each run is not kept
        offsets, edges = stored.view(f"<i{width}").astype(np.int64), starts_of(counts + 1)
        firsts, lengths = offsets[edges[:-1]], np.delete(np.diff(offsets), edges[1:-1] - 1)
        if offsets.min() < 0 or offsets.max() >= 1 << 40 or lengths.min() < 0:
            raise ValueError("its offsets are out of order")
        joined = starts_of(lengths)
        if joined[-1] >= 1 << 31 and width == 4 and len(counts) > 1:
            raise TooLargeError
        return joined.astype(f"<i{width}"), Runs(batches, firsts, offsets[edges[1:] - 1] - firsts)

    def _bits(self, buffer: int, runs: Runs) -> Mask:
        batches, starts, counts = runs
        sizes = (starts + counts + 7 >> 3) - (starts >> 3)
        bits = np.unpackbits(self._bytes(buffer, batches, starts >> 3, sizes), bitorder="little")
        return bits.view(np.bool_)[numbers_in(8 * starts_of(sizes)[:-1] + (starts & 7), counts)]

    def _bytes(self, buffer: int, batches: Ints, starts: Ints, sizes: Ints) -> Bytes:
        batches, starts, sizes = Runs(batches, starts, sizes).only(sizes != 0)
        room = self.index[batches, buffer + 1] - starts
        if any_of((starts < 0) | (sizes < 0) | (sizes > room)):
            raise ValueError("a buffer is shorter than its values")
        self._spend(total := int(sizes.sum()))
        out = np.empty(total, np.uint8)
        if total:
            starts = self.index[batches, buffer] + starts
            self.files.gather(self.owners[batches], starts, sizes, out)
        return out

    def _spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise TooLargeError
