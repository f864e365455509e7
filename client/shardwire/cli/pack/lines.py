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

_HEAD_BYTES = 265  # up to the end of tar's signature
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
# Signatures of files that are often taken for text, with what to do instead. Any other binary file
# is known by a NUL byte, which text never has.
_NOT_TEXT = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32 text; convert it to UTF-8 to pack its lines",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; convert it to UTF-8 to pack its lines",
    rb"BZh[1-9]1AY&SY": "a bzip2 file; unpack it to pack its lines",
    rb"\xfd7zXZ\0": "an xz file; unpack it to pack its lines",
    rb"\x04\x22\x4d\x18": "an lz4 file; unpack it to pack its lines",
    rb"PK\x03\x04": "a zip archive; extract it and pack the folder",
    rb"(?s).{257}ustar(  )?\0": "a tar archive; extract it and pack the folder",
    rb"PAR1\x15": "a Parquet file, which `shardwire serve` and `shardwire.open` read as it is",
    rb"\x80[\x02-\x05]": "a pickle, which `shardwire serve` and `shardwire.open` read as it is",
    rb"%PDF-\d": "a PDF file; leave out --lines to pack it as one record",
}


def text_of(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """Yields the input unpacked and without a byte order mark. No chunk ends inside a CR LF."""
    head, rest = _with_head(chunks)
    for magic, unpacker in _UNPACKERS.items():
        if re.match(magic, head):
            head, rest = _with_head(_unpacked(itertools.chain([head], rest), unpacker, label))
            break
    for magic, advice in _NOT_TEXT.items():
        if re.match(magic, head):
            raise ConfigError(f"{label} is {advice}.")
    held = b""
    for chunk in itertools.chain([head.removeprefix(codecs.BOM_UTF8)], rest):
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held)
    yield held


def count_lines(text: Iterable[bytes], label: str) -> tuple[int, bool]:
    """Counts the lines, and refuses binary data.

    Also returns whether a lone CR ends a line, which it does if most line endings are such.
    """
    feeds = returns = 0
    last = b""
    open_bytes = 0  # since the last CR or LF
    for chunk in filter(None, text):
        chunk, nul, _ = chunk.partition(b"\0")
        feeds += chunk.count(b"\n")
        if b"\r" in chunk:
            returns += chunk.count(b"\r") - chunk.count(b"\r\n")
        if nul:
            raise ConfigError(
                f"{label} is not lines of text: it has a NUL byte in line "
                f"{max(feeds, returns) + 1:,}. Leave out --lines to pack whole files, convert "
                "UTF-16 to UTF-8, or remove stray bytes with `tr -d '\\000'`."
            )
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
    """Splits off enough of the start to match any signature."""
    head, rest = b"", iter(chunks)
    while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    return head, rest


def _unpacked(chunks: Iterable[bytes], unpacker: Callable[[], Any], label: str) -> Iterator[bytes]:
    """Unpacks each member or frame. zstandard's own readers take a cut file for a whole one."""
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
