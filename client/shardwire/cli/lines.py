"""Divides an input of `pack --lines` into lines, after unpacking it if it is gzip or zstd.

Everything here takes and gives chunks of bytes, so memory holds a chunk and a line at a time.
"""

import codecs
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import zstandard

from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_protos.limits import MAX_RECORD_BYTES

_HEAD_BYTES = 10
# Input of this size unpacks to 32 MiB at most.
_STEP_BYTES = 1024
_ZSTD_WINDOW_BYTES = 1 << 31  # what `zstd --long=31` needs
_UNPACKERS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    # pzstd starts with a frame to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda: zstandard.ZstdDecompressor(
        max_window_size=_ZSTD_WINDOW_BYTES
    ).decompressobj(),
}
_REFUSED = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32 text; convert it to UTF-8",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; convert it to UTF-8",
    rb"BZh[1-9]1AY&SY": "a bzip2 file; unpack it",
    rb"\xfd7zXZ\0": "an xz file; unpack it",
    rb"\x04\x22\x4d\x18": "an lz4 file; unpack it",
    rb"PK\x03\x04": "a zip file; unpack it",
}


def text_of(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """The input unpacked and without a byte order mark. No chunk ends inside a CR LF."""
    head, rest = _with_head(chunks)
    for magic, unpacker in _UNPACKERS.items():
        if re.match(magic, head):
            head, rest = _with_head(_unpacked(itertools.chain([head], rest), unpacker, label))
            break
    for magic, advice in _REFUSED.items():
        if re.match(magic, head):
            raise ConfigError(f"{label} is {advice} to pack its lines.")
    held = b""
    for chunk in itertools.chain([head.removeprefix(codecs.BOM_UTF8)], rest):
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held)
    yield held


def count_lines(text: Iterable[bytes], label: str) -> tuple[int, bool]:
    """The number of lines, and whether a CR alone ends one: it does if most endings are such."""
    feeds = returns = 0
    last = b""
    open_bytes = 0  # since the last CR or LF
    for chunk in filter(None, text):
        feeds += chunk.count(b"\n")
        if b"\r" in chunk:
            returns += chunk.count(b"\r") - chunk.count(b"\r\n")
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        open_bytes = open_bytes + len(chunk) if end < 0 else len(chunk) - end - 1
        if open_bytes > MAX_RECORD_BYTES:
            raise too_large(f"Line {max(feeds, returns) + 1:,} of {label}")
        last = chunk[-1:]
    if returns > feeds:
        return feeds + returns + (last not in b"\r\n"), True
    return feeds + (last not in b"\n"), False


def split_lines(text: Iterable[bytes], at_returns: bool, label: str) -> Iterator[bytes]:
    begun: list[bytes] = []
    size = 0
    for chunk in text:
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
            chunk = chunk.replace(b"\r", b"\n") if at_returns else chunk
        first, *others = chunk.split(b"\n")
        begun.append(first)
        if (size := size + len(first)) > MAX_RECORD_BYTES:
            raise too_large(f"A line of {label}")
        if others:
            yield b"".join(begun)
            begun = [others.pop()]
            size = len(begun[0])
            yield from others
    if size:
        yield b"".join(begun)


def too_large(what: str) -> ConfigError:
    return ConfigError(f"{what} is over the {MAX_RECORD_BYTES >> 30} GiB limit of a record.")


def _with_head(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the start to tell what follows, and the rest."""
    head, rest = b"", iter(chunks)
    while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    return head, rest


def _unpacked(chunks: Iterable[bytes], unpacker: Callable[[], Any], label: str) -> Iterator[bytes]:
    """Every member or frame in turn. zstandard's own readers take a cut file for a whole one."""
    member = unpacker()
    try:
        for chunk in chunks:
            for at in range(0, len(chunk), _STEP_BYTES):
                step = chunk[at : at + _STEP_BYTES]
                while step := step.lstrip(b"\0") if member.eof else step:  # gzip may be padded
                    member = unpacker() if member.eof else member
                    yield member.decompress(step)
                    step = member.unused_data
    except (zlib.error, zstandard.ZstdError) as error:
        raise CorruptDataError(f"{label} does not unpack ({error}).") from None
    if not member.eof:
        raise CorruptDataError(f"{label} ends inside its compressed data. Was the copy cut short?")
