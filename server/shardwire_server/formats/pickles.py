"""Pickles back to back, with no header and no index, as Chainer's PickleDataset keeps them.

A scan finds where each one ends by walking its opcodes. Nothing is ever unpickled here.
"""

import contextlib
import logging

import numpy as np

from shardwire_core.errors import CorruptDataError
from shardwire_core.pickle_opcodes import BETWEEN, walk
from shardwire_core.pickle_walker import Walker
from shardwire_core.progress import Advance
from shardwire_core.text import counted
from shardwire_server.config.options import Options
from shardwire_server.formats.format import Format, Opened, Part
from shardwire_server.formats.indexes import Emit, Indexes, Notes
from shardwire_server.formats.ranges import scan_ranges
from shardwire_server.storage.files import Files

_RECIPE = "pickle ends 2"
# Chunks double from the first size to the second, and start again after a long payload.
_FIRST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 8 << 10, 1 << 20
_LONG_PAYLOAD_BYTES = 64 << 10
# A child takes about as long to start as a megabyte of small records takes to walk.
_CHILD_FILE_BYTES = 4 << 20

_log = logging.getLogger(__name__)


class PickleOptions(Options):
    allow_partial: bool = False
    check_pickles: bool = True


def _open(part: Part[PickleOptions]) -> Opened:
    data = part.open(part.paths)
    large = data.sizes >= _CHILD_FILE_BYTES

    def scan(file: int, emit: Emit, advance: Advance) -> Notes:
        return _scan(data, file, emit, advance, in_child=large[file] and large.sum() > 1)

    opened, indexes = scan_ranges(data, _RECIPE, scan, part.host, gaps=False)
    for file in range(len(data.paths)):
        _check_scan(data, file, indexes, part.options)
    return opened


def _scan(data: Files, file: int, emit: Emit, advance: Advance, in_child: bool) -> Notes:
    """Notes where the last whole record ends, and the first bad opcode and bad reference."""
    size, chunk_bytes = int(data.sizes[file]), _FIRST_CHUNK_BYTES
    at = lines = end = 0
    remembered, dangling = BETWEEN, None
    with contextlib.closing(Walker()) as walker:
        while at < size:
            [chunk] = data.read(file, [(at, min(chunk_bytes, size - at))])
            apart = in_child and len(chunk) >= _LONG_PAYLOAD_BYTES  # or the trip costs more
            walked = (walker.walk if apart else walk)(chunk, lines, remembered)
            if dangling is None and walked.dangling is not None:
                dangling = at + walked.dangling
            if walked.ends:
                emit(at + np.array(walked.ends, np.int64))
                end = at + walked.ends[-1]
            if walked.stuck:
                return {"end": end, "stuck": at + walked.next, "dangling": dangling}
            if not walked.next:  # the file ends within an opcode
                break
            advance(min(walked.next, size - at))
            at, lines, remembered = at + walked.next, walked.lines, walked.remembered
            skipped = walked.next - len(chunk) >= _LONG_PAYLOAD_BYTES
            chunk_bytes = min(2 * chunk_bytes, _LARGEST_CHUNK_BYTES)
            if skipped:
                chunk_bytes = _FIRST_CHUNK_BYTES
    return {"end": end, "stuck": None, "dangling": dangling}


def _check_scan(data: Files, file: int, indexes: Indexes, options: PickleOptions) -> None:
    """Refuses a file in which the scan found faults, unless the options allow them."""
    path, size, count = data.paths[file], int(data.sizes[file]), int(indexes.counts[file])
    end, stuck, dangling = (indexes.notes[file].get(k, "") for k in ("end", "stuck", "dangling"))
    places = [end, *(place for place in (stuck, dangling) if place is not None)]
    if not all(type(place) is int and 0 <= place <= size for place in places):
        raise CorruptDataError(
            f"The index of {path} does not fit it; delete {indexes.files.paths[file]} to have it "
            "built again."
        )
    # Its other records may refer to one another too, and those would load as wrong values.
    if options.check_pickles and dangling is not None and dangling < end:
        raise CorruptDataError(
            f"At byte {dangling:,} of {path} a record refers to a value outside itself, so one "
            "pickle.Pickler wrote several records without clear_memo(), or the file is damaged. "
            "Read it with one pickle.Unpickler and write it with shardwire.write_pickles; "
            "check_pickles=false serves it, perhaps with wrong values."
        )
    if end == size:
        return
    if stuck is None:
        damage = f"{path} is cut short in the pickle that starts at byte {end:,}"
    else:
        where = "" if stuck == end else f" (byte {stuck:,} is no opcode)"
        damage = f"{path} holds something other than a pickle from byte {end:,} on{where}"
    damage += f", after {counted(count, 'whole record')}"
    if not options.allow_partial:
        to = "serve those" if count else "take it as empty"
        raise CorruptDataError(f"{damage}; set the option allow_partial=true to {to}.")
    _log.warning("%s; its last %s bytes are left out.", damage, f"{size - end:,}")


FORMAT = Format("pickle", "pickle", (".pkl", ".pickle"), PickleOptions, _open)
