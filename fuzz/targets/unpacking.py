"""Unpacks gzip and zstd, and again from each member's start, which must give the same bytes."""

import gzip

import zstandard

from shardwire_core.unpacking import codec_of, unpacked


def seeds() -> list[bytes]:
    return [pack(b"some text\n" * 9) * 3 for pack in (gzip.compress, zstandard.compress)]


def run(data: bytes) -> None:
    if codec := codec_of(data):
        starts: list[tuple[int, int]] = []
        whole = b"".join(unpacked([data], codec, "a", lambda *start: starts.append(start)))
        for packed, start in starts[-2:]:
            assert b"".join(unpacked([data[packed:]], codec, "a", limited=False)) == whole[start:]
