"""JSON Lines: a value on each line, plain or compressed. Only the client parses values.

The index holds where each record's line ends. A record takes along the blank lines before it,
which JSON ignores, so there are no gaps. Blank lines also put the records after them on other lines
than their numbers suggest. The index goes on with those records' line numbers, and a reply carries
them in its annex, so that an error can name the line.
"""

import codecs
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardwire_core.arrays import Bytes, Ints, Mask, any_of
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.unpacking import other_than_text, with_head
from shardwire_protos.fetch import Request, Selection
from shardwire_protos.limits import MAX_RECORD_BYTES
from shardwire_server.config.options import Options
from shardwire_server.config.placement import Placement
from shardwire_server.formats.folders import at_any_depth, heads, series_beside, series_of
from shardwire_server.formats.format import FileSet, Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Notes
from shardwire_server.formats.ranges import OFFSET_BYTES, read_numbers
from shardwire_server.formats.unpacking import Scanned, open_packed, scan_unpacked
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.search import Found

_RECIPE = "jsonl ends 2"
_SUFFIXES = (
    *(name + end for name in (".jsonl", ".ndjson") for end in ("", ".gz", ".zst", ".zstd")),
    *(".json.gz", ".json.zst", ".json.zstd"),
)
_LF, _CR, _SPACE = b"\n\r "
# Of a file's start and end, which show whether it is one JSON document instead.
_EDGE_BYTES = 64 << 10
_COPIED_BYTES = 1 << 20
_FIRST_LINE_BYTES = 1 << 20  # of a `.json` file, which show whether it has a value on each line
_DOCUMENTS = {
    "array": "is one JSON array, not a value on each line; convert it with `jq -c '.[]'`",
    "object": "is indented JSON, not a value on each line; convert it with `jq -c .`",
}


class JsonlOptions(Options):
    check_lines: bool = True


def _list_shards(listing: Listing, _: JsonlOptions, __: Placement) -> FileSet:
    def named_json(found: Found) -> list[str]:
        """Finds `.json` files that hold lines, or that are numbered like the compressed shards."""
        series = series_beside(listing, found, lambda name: name.lower().endswith(".json"))
        known = set(map(series_of, found.files if series else ()))
        others = [
            file
            for files in series
            if series_of(files[0]) in known
            or any(map(_has_lines, heads(listing, files, _FIRST_LINE_BYTES)))
            for file in files
        ]
        if others and not any(name.lower().endswith(".json") for name in known):
            raise ConfigError(
                f"{others[0]} holds JSON Lines, but is not named like {found.files[0]}; name the "
                "dataset's files with a glob, and set format=jsonl."
            )
        return others

    return FileSet(at_any_depth(listing, _SUFFIXES, named_json))


def _has_lines(head: bytes) -> bool:
    first, _, rest = head.strip().partition(b"\n")
    return bool(rest) and _is_json(first)


def _open(part: Part[JsonlOptions]) -> Opened:
    scanned = scan_unpacked(open_packed(part), _RECIPE, scan_lines, part.host)
    # A file of one list is ambiguous, unless other files show that these are lines.
    several = any(notes["records"] > 1 for notes in scanned.indexes.notes)
    for path, notes in zip(part.paths, scanned.indexes.notes, strict=True):
        if part.options.check_lines and notes["document"] and (notes["records"] > 1 or not several):
            raise CorruptDataError(
                f"{path} {_DOCUMENTS[notes['document']]}, or set the option check_lines=false to "
                "take each line as a record.",
                shard=path,
            )
    shifted = any_of(scanned.indexes.counts > scanned.lengths)
    return scanned.opened(_NumberedLines(scanned) if shifted else scanned.ranges)


class _NumberedLines:
    """Adds each record's line number to a reply."""

    def __init__(self, scanned: Scanned) -> None:
        self._ranges, self._tables = scanned.ranges, scanned.indexes.files
        self.hint = scanned.ranges.hint
        self._listed = scanned.indexes.counts - scanned.lengths
        self._first_listed = scanned.lengths - self._listed

    def select(self, request: Request) -> Selection:
        selection = self._ranges.select(request)
        shards, indices = request.shards[: selection.count], request.indices[: selection.count]
        lines, listed = indices + 1, indices >= self._first_listed[shards]
        if any_of(listed):
            places = (indices + self._listed[shards])[listed] * OFFSET_BYTES
            lines[listed] = read_numbers(self._tables, shards[listed], places, 1)[:, 0]
        return replace(selection, annex=lines.astype("<i8").tobytes())


def scan_lines(path: str, chunks: Iterator[bytes], emit: Emit) -> Notes:
    head, chunks = with_head(chunks)
    wide = re.match(rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]", head) and "UTF-16 text; convert it to UTF-8"
    if advice := other_than_text(head) or wide:
        raise CorruptDataError(f"{path} is not JSON Lines, but {advice}.")
    ending = _CR if _LF not in head and _CR in head.rstrip() else _LF
    at = lines = records = last_end = 0
    begun, tail = False, b""  # whether the open line has more than whitespace, and the last chunk
    marks = np.empty(0, np.bool_)
    with tempfile.SpooledTemporaryFile(_COPIED_BYTES) as numbers:

        def add(ends: Ints, line_numbers: Ints) -> None:
            nonlocal records, last_end
            emit(ends)
            if line_numbers[-1] != records + len(ends):
                shifted = line_numbers != np.arange(records + 1, records + len(ends) + 1)
                numbers.write(line_numbers[shifted].tobytes())
            records, last_end = records + len(ends), int(ends[-1])

        for chunk in chunks:
            if not at and chunk.startswith(codecs.BOM_UTF8):
                head = chunk = chunk.replace(codecs.BOM_UTF8, b"   ", 1)
            text = np.frombuffer(chunk, np.uint8)
            marks = marks if len(marks) == len(text) else np.empty(len(text), np.bool_)
            breaks = _places(np.equal(text, ending, out=marks))
            filled = _filled(text, breaks)
            filled[0] |= begun
            begun, [kept] = filled[-1], filled[:-1].nonzero()
            if at + (breaks[kept[0]] if len(kept) else len(chunk)) - last_end >= MAX_RECORD_BYTES:
                array = f"; it {_DOCUMENTS['array']}" if head.lstrip().startswith(b"[") else ""
                raise CorruptDataError(
                    f"Line {lines + 1:,} of {path} is over the limit of 1 GiB"
                    f"{'' if records else array}."
                )
            if len(kept):
                add(breaks[kept] + (at + 1), kept + (lines + 1))
            at, lines = at + len(chunk), lines + len(breaks)
            tail = chunk if len(chunk) >= _EDGE_BYTES else tail[-_EDGE_BYTES:] + chunk
        if begun:
            add(np.array([at]), np.array([lines + 1]))
        numbers.seek(0)
        while some := numbers.read(_COPIED_BYTES):
            emit(np.frombuffer(some, np.int64))
    document = _document(head.lstrip(), tail.rstrip(), records, ending)
    return {"records": records, "document": document}


def _places(marks: Mask) -> Ints:
    """Does what `np.flatnonzero` does, twice as fast where marks are few."""
    eights = np.packbits(marks)
    [some] = (eights != 0).nonzero()
    [bits] = np.unpackbits(eights[some]).view(np.bool_).nonzero()
    places: Ints = some[bits >> 3] << 3 | bits & 7
    return places


def _filled(text: Bytes, breaks: Ints) -> Mask:
    """Marks the lines that hold more than whitespace. The last is what follows the last break."""
    starts = np.concatenate([[0], breaks + 1])
    filled: Mask = text.take(starts, mode="clip") > _SPACE  # nearly every line starts with a value
    [unsure] = (~filled).nonzero()
    if len(unsure) > 2:
        solid = (text != _SPACE) & (text - 9 > 4)  # from tab to CR
        return np.logical_or.reduceat(np.append(solid, False), starts)
    for line in unsure.tolist():
        end = breaks[line] if line < len(breaks) else len(text)
        filled[line] = bool(text[starts[line] : end].tobytes().strip())
    return filled


def _document(head: bytes, tail: bytes, records: int, ending: int) -> str | None:
    """Tells from a file's edges whether it is an array, or objects that span lines."""
    if head[:1] + tail[-1:] not in (b"[]", b"{}"):
        return None
    kind = "array" if head.startswith(b"[") else "object"
    if records == 1:
        return kind if kind == "array" else None
    first, whole, _ = head.partition(bytes([ending]))
    if not whole or _is_json(first):
        return None
    # One bad line is only a bad record.
    return None if _is_json(tail.rpartition(bytes([ending]))[2]) else kind


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


FORMAT = Format("jsonl", "json", _SUFFIXES, JsonlOptions, _open, _list_shards, nested=True)
