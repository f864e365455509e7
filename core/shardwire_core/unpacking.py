"""Unpacks gzip and zstd as a stream of chunks, in bounded memory.

A file may hold many members or frames. The libraries' own readers stop after the first, or take a
cut file for a whole one, so this drives their decompressors itself.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import zstandard
from isal import isal_zlib

from shardwire_core.errors import CorruptDataError

_HEAD_BYTES = 265  # up to the end of tar's signature
_ZSTD_WINDOW_BYTES = 1 << 31  # what `zstd --long=31` needs
# The limit on a compression bomb. Text unpacks to about 4 times its size, and logs to about 50.
_FREE_BYTES, _MOST_RATIO = 128 << 20, 500


class Codec(NamedTuple):
    """`start` makes an object like zlib's, which is fed so little that it gives 128 MiB at most."""

    start: Callable[[], Any]
    step_bytes: int


# ISA-L is over twice as fast as zlib. This also takes zlib's own header.
GZIP = Codec(lambda: isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS), 64 << 10)
ZSTD = Codec(
    lambda: zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES).decompressobj(), 4 << 10
)
_FAILURES: Any = isal_zlib.error, zstandard.ZstdError, OSError  # the last is that of bz2
_MAGIC = {
    rb"\x1f\x8b\x08": GZIP,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ZSTD,  # pzstd starts with a frame to be skipped
}
# Signatures of files that are often taken for text, with what to do instead.
_NOT_TEXT = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32 text; convert it to UTF-8",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; convert it to UTF-8",
    rb"BZh[1-9]1AY&SY": "a bzip2 file; unpack it",
    rb"\xfd7zXZ\0": "an xz file; unpack it",
    rb"\x04\x22\x4d\x18": "an lz4 file; unpack it",
    rb"PK\x03\x04": "a zip archive; extract it",
    rb"(?s).{257}ustar(  )?\0": "a tar archive; extract it",
    rb"PAR1\x15": "a Parquet file, which `shardwire serve` and `shardwire.open` read as it is",
    rb"\x80[\x02-\x05]": "a pickle, which `shardwire serve` and `shardwire.open` read as it is",
    rb"%PDF-\d": "a PDF file, which `shardwire pack` takes whole, without --lines",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def with_head(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns enough of the start to match any signature, and all the chunks, with that start."""
    head, rest = b"", iter(chunks)
    while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    return head, itertools.chain([head] if head else [], rest)


def codec_of(head: bytes) -> Codec | None:
    return next((codec for magic, codec in _MAGIC.items() if re.match(magic, head)), None)


def other_than_text(head: bytes) -> str | None:
    """Says what a file is and what to do with it, if its start shows that it is not UTF-8 text."""
    return next((advice for magic, advice in _NOT_TEXT.items() if re.match(magic, head)), None)


def unpacked(
    chunks: Iterable[bytes],
    codec: Codec,
    label: str,
    on_member: Callable[[int, int], None] = lambda packed, given: None,
    limited: bool = True,
) -> Iterator[bytes]:
    """Unpacks every member. `on_member` learns where each later one starts, packed and unpacked."""
    member, taken, given = codec.start(), 0, 0
    for chunk in chunks:
        for at in range(0, len(chunk), codec.step_bytes):
            step = chunk[at : at + codec.step_bytes]
            taken += len(step)
            while step := step.lstrip(b"\0") if member.eof else step:  # gzip may be padded
                if member.eof:
                    member = codec.start()
                    on_member(taken - len(step), given)
                try:
                    out = member.decompress(step)
                except _FAILURES as error:
                    raise CorruptDataError(
                        f"{label} does not unpack before byte {taken:,} ({error})."
                    ) from None
                step, given = member.unused_data, given + len(out)
                if limited:
                    check_ratio(label, taken, given)
                if out:
                    yield out
    if not member.eof:
        raise CorruptDataError(
            f"{label} ends inside its compressed data, at byte {taken:,}. Was the copy cut short?"
        )


def check_ratio(label: str, packed: int, size: int) -> None:
    """Refuses a compression bomb."""
    if size > _FREE_BYTES + _MOST_RATIO * packed:
        raise CorruptDataError(
            f"The first {packed:,} bytes of {label} unpack to {size:,}, but the limit "
            f"is {_FREE_BYTES >> 20} MiB plus {_MOST_RATIO} times their size. If that "
            "is real data, unpack the file yourself."
        )


def in_pieces(chunks: Iterable[bytes], size: int, skip: int = 0) -> Iterator[bytes]:
    """Drops the first `skip` bytes, and cuts the rest into pieces of `size` and a shorter last."""
    held: list[memoryview] = []
    room = size
    for chunk in chunks:
        view, skip = memoryview(chunk)[skip:], max(0, skip - len(chunk))
        while len(view) >= room:
            yield b"".join([*held, view[:room]])
            view, held, room = view[room:], [], size
        if view:
            held.append(view)
            room -= len(view)
    if held:
        yield b"".join(held)
