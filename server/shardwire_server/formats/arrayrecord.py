"""ArrayRecord: a Riegeli file, whose chunks each hold one group of records.

A scan finds the chunks by hopping between their headers. They are read by ranges like any other
data, also from a store, and the format's own library checks and decodes them in a child process.
"""

import importlib.util
import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardwire_core.array_record_images import Job, Placed, decode
from shardwire_core.arrays import Bytes, Ints, fitting
from shardwire_core.child_calls import Child
from shardwire_core.errors import CorruptDataError, UnavailableError
from shardwire_core.extras import require
from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance
from shardwire_protos.fetch import Request, Selection, read_selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_protos.natural_blocks import BLOCK_BYTES, NaturalBlocks
from shardwire_server.config.options import Options
from shardwire_server.formats.format import Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Notes
from shardwire_server.formats.ranges import RangeReader, scan_ranges, select_ranges
from shardwire_server.storage.files import Files, chunks_of

_RECIPE = "arrayrecord chunks 1"
_SUFFIXES = tuple(
    name + end for name in (".array_record", ".arrayrecord") for end in ("", "-i-of-n")
)
SIGNATURE = bytes.fromhex("83af70d10d884a3f00000000000000004000000000000000")
# Each block starts with a header, even in the middle of a chunk.
_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 1 << 16, 24
_USABLE_BYTES = _BLOCK_BYTES - _BLOCK_HEADER_BYTES
# Between two hashes, the stored size. Then a type and a count of records, and the decoded size.
_CHUNK_HEADER = struct.Struct("<8xQ8xQQ")
_RECORD_CHUNKS, _OTHER_CHUNKS = b"rt", b"smp"
_WINDOW_BYTES, _REMOTE_WINDOW_BYTES = 1 << 20, 8 << 20
_EMITTED_CHUNKS = 1 << 14
_DECODED_BYTES = 256 << 20  # for one read, and one more group
_RECORD_OBJECT_BYTES = 48

_child: PerProcess[tuple[Child, threading.Lock]] = PerProcess()


def _open(part: Part[Options]) -> Opened:
    require("array_record", "arrayrecord")
    data = part.open(part.paths)
    opened, indexes = scan_ranges(data, _RECIPE, partial(_scan, data), part.host)
    assert isinstance(opened.reader, RangeReader)
    reader = _Reader(opened.reader, indexes.notes, part.host.memory_cache_size)
    lengths = np.array([notes["records"] for notes in indexes.notes], np.int64)
    return replace(opened, reader=reader, lengths=lengths, blocks=_blocks(indexes.notes))


def _blocks(every: Sequence[Notes]) -> NaturalBlocks:
    """Makes blocks of whole groups, for the files whose groups have several records."""
    found = []
    for shard, notes in enumerate(every):
        if (group := notes["group"]) > 1:
            length, mean = notes["records"], 1 + notes["decoded"] // notes["records"]
            step = group * max(1, BLOCK_BYTES // (group * mean))
            counts = (min(step, length - start) for start in range(0, length, step))
            found += [(shard, count, count * mean) for count in counts]
    return NaturalBlocks(*np.array(found, np.int64).reshape(-1, 3).T)


def _scan(data: Files, file: int, emit: Emit, advance: Advance) -> Notes:
    """Lists the chunks of records. The last two of that type are the footer and its address."""
    path = data.paths[file]
    found: list[tuple[int, int, int, int]] = []
    notes = {"records": 0, "decoded": 0, "group": 0, "largest": 0}

    def flush() -> None:
        chunks = np.array(found[:-2], np.int64).reshape(-1, 4)
        del found[:-2]
        emit(chunks[:, :2])
        for total, most, column in ("records", "group", 2), ("decoded", "largest", 3):
            notes[total] += int(chunks[:, column].sum())
            notes[most] = int(chunks[:, column].max(initial=notes[most]))

    for chunk in walk_chunks(data, file, advance):
        found.append(chunk)
        if len(found) > _EMITTED_CHUNKS:
            flush()
    flush()
    footer = found[0][0] if len(found) == 2 else None
    if footer is None or _decode(data, file, footer, [], [])[0] != notes["records"]:
        raise CorruptDataError(
            f"{path} has no footer that lists its {notes['records']:,} records. Was the copy cut "
            "short, or its writer not closed?",
            shard=path,
        )
    return {**notes, "footer": footer}


def walk_chunks(data: Files, file: int, advance: Advance) -> Iterator[tuple[int, int, int, int]]:
    """Yields the start, end, count of records and decoded size of each chunk that has records."""
    path, size = data.paths[file], int(data.sizes[file])
    if size < len(SIGNATURE) or data.read(file, [(0, len(SIGNATURE))]) != [SIGNATURE]:
        raise CorruptDataError(f"{path} does not start as an ArrayRecord file does.", shard=path)
    window, base, start, previous = b"", 0, 0, 0
    while start < size:
        header_end = _after(start, _CHUNK_HEADER.size)
        if base + len(window) < header_end <= size:
            ahead = _WINDOW_BYTES if start - previous < _BLOCK_BYTES else header_end - start
            ahead = _REMOTE_WINDOW_BYTES if data.remote else ahead
            advance(start - base)
            [window], base = data.read(file, [(start, min(ahead, size - start))]), start
        header = window[start - base : header_end - base]
        if len(header) > _CHUNK_HEADER.size:
            border = -start % _BLOCK_BYTES
            header = header[:border] + header[border + _BLOCK_HEADER_BYTES :]
        stored, typed, decoded = _CHUNK_HEADER.unpack(header.ljust(_CHUNK_HEADER.size, b"\xff"))
        kind, count = typed & 0xFF, typed >> 8
        # A chunk is padded to a byte for each record, and never ends inside a block's header.
        padded = start + count + max(0, -(start + count) % _BLOCK_BYTES - _USABLE_BYTES + 1)
        end = max(_after(start, _CHUNK_HEADER.size + stored), padded)
        if end > size or kind not in _RECORD_CHUNKS + _OTHER_CHUNKS:
            raise CorruptDataError(
                f"The chunk at byte {start:,} of {path} is damaged, or ends after the file's "
                f"{size:,} bytes. Was the copy cut short?",
                shard=path,
            )
        if decoded > MAX_RECORD_BYTES:
            raise CorruptDataError(
                f"The group of records at byte {start:,} of {path} unpacks to {decoded:,} bytes, "
                "but the limit is 1 GiB; write the file with a smaller group_size.",
                shard=path,
            )
        if kind in _RECORD_CHUNKS:
            yield start, end, count, decoded
        previous, start = start, end
    advance(size - base)


def _after(start: int, size: int) -> int:
    """Returns where `size` bytes from `start` end, with the headers of blocks among them."""
    blocks = (size + (start + _USABLE_BYTES - 1) % _BLOCK_BYTES) // _USABLE_BYTES
    return start + size + blocks * _BLOCK_HEADER_BYTES


def _decode(data: Files, file: int, footer: int, chunks: list[Placed], indices: list[int]) -> Any:
    """Has the library open a file, and read from it. Returns its length and those records."""
    tail = footer, b"".join(chunks_of(data, file, footer))
    if not (answer := _ask([(_name(data, file), tail, chunks, indices)])[0]):
        path, start = data.paths[file], chunks[0][0] if chunks else footer
        what = "One of the chunks from" if chunks[1:] else "The chunk at"
        if not chunks:
            what = "The file is cut, its writer was not closed, or the footer at"
        raise CorruptDataError(f"{what} byte {start:,} of {path} is damaged.", shard=path)
    return answer


def _name(data: Files, file: int) -> str:
    return f"{data.paths[file]} {data.identity(file)}"


def _ask(jobs: list[Job]) -> list[Any]:
    def start() -> tuple[Child, threading.Lock]:
        package = importlib.util.find_spec("array_record")
        assert package and package.submodule_search_locations
        roots = [os.path.dirname(folder) for folder in package.submodule_search_locations]
        return Child(decode, roots), threading.Lock()

    child, lock = _child.get(start)
    try:
        with lock:
            return list(child.call(jobs))
    except (OSError, EOFError, ValueError) as error:
        raise UnavailableError(f"The process that decodes ArrayRecord failed ({error}).") from None


class _Groups:
    """The latest groups of several records that one process has decoded."""

    def __init__(self, memory: int) -> None:
        self.held: OrderedDict[tuple[int, int], list[bytes]] = OrderedDict()
        self._room, self._lock = memory, threading.Lock()

    def keep(self, key: tuple[int, int], records: list[bytes]) -> None:
        with self._lock:
            if self.held.setdefault(key, records) is records:
                self._room -= _size_of(records)
            while self._room < 0 and len(self.held) > 1:
                self._room += _size_of(self.held.popitem(last=False)[1])


class _Reader:
    """Record i of a shard lies in its chunk i // group, which `chunks` has as a range."""

    def __init__(self, chunks: RangeReader, notes: Sequence[Notes], memory: int) -> None:
        self._chunks, self._notes, self._memory = chunks, notes, memory
        self._sizes = np.array([max(1, each["group"]) for each in notes], np.int64)
        self._means = np.array([each["decoded"] // max(1, each["records"]) for each in notes])
        self._groups: PerProcess[_Groups] = PerProcess()

    def select(self, request: Request) -> Selection:
        kept, shards = self._groups.get(partial(_Groups, self._memory)), request.shards
        chunks, within = np.divmod(request.indices, self._sizes[shards])
        count = fitting(self._means[shards], request.max_bytes)
        found: dict[tuple[int, int], list[bytes]] = {}
        keys, missing, room = [], [], _DECODED_BYTES
        for key in zip(shards[:count].tolist(), chunks[:count].tolist(), strict=True):
            if key not in found:
                if room < 0:
                    break
                found[key] = kept.held.get(key, [])
                if not found[key]:
                    missing.append(key)
                    room -= self._notes[key[0]]["largest"]
            keys.append(key)
        for key, group in self._decoded(sorted(missing)) if missing else ():
            found[key] = group
            if len(group) > 1:
                kept.keep(key, group)
        records = [found[key][at] for key, at in zip(keys, within.tolist(), strict=False)]
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        count = fitting(sizes, request.max_bytes)

        def copy_to(out: Bytes) -> None:
            out.data[:] = b"".join(records[:count])

        return Selection(count, sizes[:count], copy_to)

    def hint(self, shards: Ints, starts: Ints, stops: Ints, unit: str | None = None) -> None:
        sizes = self._sizes[shards]
        self._chunks.hint(shards, starts // sizes, -(-stops // sizes))

    def _decoded(
        self, keys: list[tuple[int, int]]
    ) -> Iterator[tuple[tuple[int, int], list[bytes]]]:
        """Yields the records of each chunk, given as a shard and a number, in rising order."""
        data, (shards, numbers) = self._chunks.data, np.array(keys, np.int64).T
        starts, ends = self._chunks.bounds(shards, numbers)
        chunks = read_selection(select_ranges(data, shards, starts, ends - starts))[:]
        jobs: dict[int, Job] = {}
        for (shard, number), start, chunk in zip(keys, starts.tolist(), chunks, strict=True):
            group, length = self._notes[shard]["group"], self._notes[shard]["records"]
            job = jobs.get(shard) or jobs.setdefault(shard, (_name(data, shard), None, [], []))
            job[2].append((start, chunk))
            job[3].extend(range(number * group, min((number + 1) * group, length)))
        waiting = iter(keys)
        for (shard, job), answer in zip(jobs.items(), _ask(list(jobs.values())), strict=True):
            notes = self._notes[shard]
            _, records = answer or _decode(data, shard, notes["footer"], *job[2:])
            for at in range(0, len(records), notes["group"]):
                yield next(waiting), records[at : at + notes["group"]]


def _size_of(records: list[bytes]) -> int:
    return sum(map(len, records)) + _RECORD_OBJECT_BYTES * len(records)


FORMAT = Format("arrayrecord", "bytes", _SUFFIXES, Options, _open, nested=True)
