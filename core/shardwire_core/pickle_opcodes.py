"""Steps over the opcodes of pickles without running any. No I/O, and only the standard library.

An opcode's argument has a fixed size, states its size, or is a line or two. A regular expression
takes whole runs of opcodes with short arguments, so Python sees only the others.
"""

import functools
import pickle
import re
from typing import NamedTuple

LONGEST_HEAD_BYTES = 9  # an opcode and the size of its argument

# The bytes of an opcode's argument, the bytes that state its size, or its lines.
_FIXED = {
    **dict.fromkeys(b"N]ael)t}dsu02(1RboQ\x81\x85\x86\x87\x88\x89\x8f", 0),
    **dict.fromkeys(b"\x90\x91\x92\x93\x94\x97\x98", 0),
    **dict.fromkeys(b"Khq\x80\x82", 1),
    **dict.fromkeys(b"M\x83", 2),
    **dict.fromkeys(b"Jjr\x84", 4),
    **dict.fromkeys(b"G\x95", 8),
}
_COUNTED = {
    **dict.fromkeys(b"CU\x8a\x8c", 1),
    **dict.fromkeys(b"BTX\x8b", 4),
    **dict.fromkeys(b"\x8d\x8e\x96", 8),
}
_LINES = {**dict.fromkeys(b"FILPSVgp", 1), **dict.fromkeys(b"ci", 2)}

_STOP, _BUILD, _PROTO = pickle.STOP[0], pickle.BUILD[0], pickle.PROTO[0]
_MEMOIZE = pickle.MEMOIZE[0]
_EXTENSIONS = pickle.EXT1 + pickle.EXT2 + pickle.EXT4
_OUTSIDE = pickle.PERSID + pickle.BINPERSID + pickle.NEXT_BUFFER + pickle.READONLY_BUFFER
_MEMO = pickle.PUT + pickle.LONG_BINPUT
_NOTED = pickle.BUILD + pickle.PROTO + _EXTENSIONS + _OUTSIDE + _MEMO
# These make values whose hash or comparison goes into their parts, and those hash values.
NESTING = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.FROZENSET
_HASHING = pickle.SETITEM + pickle.SETITEMS + pickle.DICT + pickle.ADDITEMS + pickle.FROZENSET
_SMALL_MEMO = (rb"r..\0\0", rb"p[0-9]{1,4}\n")
_GETS, _PUTS = pickle.BINGET + pickle.LONG_BINGET, _MEMO + pickle.BINPUT
_MEMO_USES = _GETS + _PUTS + pickle.MEMOIZE
# From protocol 4 on, a pickle does not number the values that it remembers: the reader counts them.
_COUNTING_PROTOCOLS = (pickle.PROTO + b"\4", pickle.PROTO + b"\5")
# In the place of that count: between two pickles, and within one that needs no counting.
BETWEEN, _UNCOUNTED = -2, -1
_RUNS_AT_ONCE = 16  # counting now and then lets longer runs pass over a large pickle's references
_SHORT_BYTES = 256
_RUN_OPCODES = 512  # the matcher keeps a note of each


class Walked(NamedTuple):
    """What a chunk holds. Offsets count from the chunk's start."""

    ends: list[int]  # of the pickles that end in it
    next: int  # where the next chunk must start, which is beyond this one after a long argument
    lines: int = 0  # that are still to be skipped there
    remembered: int = BETWEEN  # how many values the pickle has remembered by then
    stuck: bool = False  # the byte at `next` is no opcode
    dangling: int | None = None  # the first reference to a value that its pickle does not hold


def walk(chunk: bytes, lines: int = 0, remembered: int = BETWEEN) -> Walked:
    """Walks from an opcode, or from within an argument that has `lines` left.

    It gets ahead in any chunk of LONGEST_HEAD_BYTES or more.
    """
    plain = _runs(b"", ()).match
    ends: list[int] = []
    uncounted: list[tuple[int, int]] = []  # runs, which are counted only once a reference needs it
    at, size, dangling = 0, len(chunk), None
    while at < size:
        if lines:
            at = chunk.find(b"\n", at) + 1
            if not at:
                at = size
                break
            lines -= 1
            continue
        if remembered == BETWEEN:
            if at + 1 == size and chunk[at] == _PROTO:
                break
            remembered = 0 if chunk.startswith(_COUNTING_PROTOCOLS, at) else _UNCOUNTED
        if remembered == _UNCOUNTED:
            at = plain(chunk, at).end()  # type: ignore[union-attr]  # an empty run matches too
        else:
            run = _counting_runs(0 if remembered < 16 else 16 if remembered < 256 else 256).match
            uncounted.append(span := run(chunk, at).span())  # type: ignore[union-attr]
            at = span[1]
        if at == size:
            break
        code = chunk[at]
        if code == _STOP:
            at, remembered = at + 1, BETWEEN
            ends.append(at)
            uncounted.clear()
        elif code in _COUNTED:
            start = at + 1 + _COUNTED[code]
            if start > size:
                break
            at = start + int.from_bytes(chunk[at + 1 : start], "little")
        elif remembered == _UNCOUNTED or code not in _MEMO_USES:
            if code in _FIXED:
                at += 1 + _FIXED[code]
            elif code in _LINES:
                at, lines = at + 1, _LINES[code]
            else:
                return Walked(ends, at, stuck=True, dangling=dangling)
        elif code in _GETS:
            end = at + 1 + _FIXED[code]
            if end > size:
                break
            number = int.from_bytes(chunk[at + 1 : end], "little")
            if number >= remembered or len(uncounted) >= _RUNS_AT_ONCE:
                remembered += _count_remembered(chunk, uncounted)
                if number >= remembered and dangling is None:
                    dangling = at
            at = end
        elif code == _MEMOIZE:
            at, remembered = at + 1, remembered + 1
        else:  # it numbers its values itself, so a bad reference fails when it is loaded
            remembered = _UNCOUNTED
    if remembered >= 0:
        remembered += _count_remembered(chunk, uncounted)
    return Walked(ends, at, lines, remembered, dangling=dangling)


def _count_remembered(chunk: bytes, runs: list[tuple[int, int]]) -> int:
    """Empties `runs`, and returns the number of MEMOIZE opcodes in them."""
    find, count = _up_to_memoize().findall, 0
    while runs:
        start, end = runs.pop()
        if chunk.find(pickle.MEMOIZE, start, end) >= 0:
            count += find(chunk, start, end).count(pickle.MEMOIZE)
    return count


class NumberingError(ValueError):
    """A pickle gives its values numbers that are far too high for its size."""


class Outline(NamedTuple):
    builds: list[int]  # where its BUILD opcodes are
    payload: int  # bytes in long strings
    extensions: bool  # whether it names classes by copyreg's codes
    hashings: list[int]  # where its opcodes are that hash keys which may be nested


def outline(record: bytes) -> Outline:
    """Outlines a pickle. Raises ValueError unless it stands alone and states no false size."""
    run = _runs(_NOTED + NESTING, _SMALL_MEMO).match
    builds: list[int] = []
    hashings: list[int] = []
    size, payload, extensions, nested = len(record), 0, False, False
    at = 2 if record.startswith(pickle.PROTO) else 0
    while at < size and (at := run(record, at).end()) < size:  # type: ignore[union-attr]
        code, start = record[at], at + 1
        if code == _STOP:
            if start < size:
                raise ValueError(f"it goes on after its end at byte {start:,}")
            return Outline(builds, payload, extensions, hashings)
        if nested and code in _HASHING:
            hashings.append(at)
            at = start
        elif code == _BUILD or code in NESTING:
            if code == _BUILD:
                builds.append(at)
            if not nested:  # until now, every key was flat
                run, nested = _runs(_NOTED + _HASHING, _SMALL_MEMO).match, True
            at = start
        elif code in _COUNTED:
            length = int.from_bytes(record[start : start + _COUNTED[code]], "little")
            at = start + _COUNTED[code] + length
            payload += length
        elif code == _PROTO:
            raise ValueError(f"it is cut at byte {at:,}, where another pickle starts")
        elif code in _OUTSIDE:
            raise ValueError("it refers to a persistent id or a buffer outside itself")
        elif code in _FIXED or code in _LINES:
            at = start + _FIXED.get(code, 0)
            for _ in range(_LINES.get(code, 0)):
                at = record.find(b"\n", at) + 1 or size
            extensions |= code in _EXTENSIONS
            if code in _MEMO:  # the unpickler would make a table as long as the number
                text = record[start:at]
                if (int(text) if code in _LINES else int.from_bytes(text, "little")) > size:
                    raise NumberingError("it numbers more objects than it can hold")
        else:
            raise ValueError(f"its byte {at:,} is no opcode")
    raise ValueError("it has no end")


@functools.cache
def _runs(without: bytes, others: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """Matches opcodes with short arguments, apart from STOP and those of `without`."""

    def any_of(table: dict[int, int], value: int) -> bytes:
        codes = bytes(code for code in table if table[code] == value and code not in without)
        return b"[%b]" % re.escape(codes)

    def counted(width: int) -> bytes:
        sizes = (
            re.escape(size.to_bytes(width, "little")) + b".{%d}" % size
            for size in range(_SHORT_BYTES)
        )
        return any_of(_COUNTED, width) + b"(?:%b)" % b"|".join(sizes)

    line = rb"[^\n]{0,%d}\n" % _SHORT_BYTES
    choices = [
        any_of(_FIXED, 0),
        *(any_of(_FIXED, size) + b"." * size for size in (1, 2, 4, 8)),
        counted(1),
        counted(4),
        any_of(_LINES, 1) + line,
        any_of(_LINES, 2) + line + line,
        *others,
    ]
    return re.compile(b"(?:%b){0,%d}" % (b"|".join(choices), _RUN_OPCODES), re.DOTALL)


@functools.cache
def _counting_runs(held: int) -> re.Pattern[bytes]:
    """Matches runs whose only numbered opcodes are references to the first `held` values."""
    return _runs(_GETS + _PUTS, (rb"h[\0-\x%02x]" % (held - 1),) if held else ())


@functools.cache
def _up_to_memoize() -> re.Pattern[bytes]:
    return re.compile(b"%b(%b?)" % (_runs(pickle.MEMOIZE, ()).pattern, pickle.MEMOIZE), re.DOTALL)
