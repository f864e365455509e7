"""Decompresses the parts of a page, up to a limit."""

import zlib

import numpy as np
import pyarrow as pa
import zstandard

from shardwire_core.arrays import Mask

MOST_PAGE_BYTES = 1 << 30
# Snappy's longest copy is 64 bytes, and takes 3 to state.
_MOST_SNAPPY_EXPANSION = 22
_STEP_BYTES = 1 << 20


def inflate(data: bytes, compressor: str, limit: int = MOST_PAGE_BYTES) -> bytes:
    if not data:
        return b""
    limit = min(limit, MOST_PAGE_BYTES)
    try:
        if compressor == "snappy":
            inflated = _snappy(data, limit)
        elif compressor == "zstd":
            inflated = _zstd(data, limit)
        elif compressor == "gzip":
            stream = zlib.decompressobj(wbits=31)
            inflated = stream.decompress(data, limit + 1)
            if not stream.eof and len(inflated) <= limit:
                raise ValueError("a gzip block breaks off")
        else:
            raise NotImplementedError(f"the compressor {compressor[:40]!r}")
    except (OSError, zlib.error, zstandard.ZstdError):
        raise ValueError(f"a {compressor} block does not decompress") from None
    if len(inflated) > limit:
        raise ValueError(f"a block decompresses to more than the {limit:,} bytes that it may have")
    return inflated


def bitmap(data: bytes, compressor: str, count: int) -> Mask:
    """Unpacks at most `count` bits, since zeros at the end are not stored."""
    stored = np.frombuffer(inflate(data, compressor, count // 8 + 8), np.uint8)
    return np.unpackbits(stored, bitorder="little")[:count].view(np.bool_)


def _snappy(data: bytes, limit: int) -> bytes:
    size = 0
    for place, byte in enumerate(data[:5]):
        size |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            break
    if size > min(limit, _MOST_SNAPPY_EXPANSION * len(data)):
        raise ValueError(f"a snappy block of {len(data):,} bytes claims to hold {size:,}")
    return bytes(pa.decompress(data, size, "snappy", asbytes=True)) if size else b""


def _zstd(data: bytes, limit: int) -> bytes:
    """Decompresses in steps, so that memory follows what the frame holds, not what it claims."""
    reader, pieces, size = zstandard.ZstdDecompressor().stream_reader(data), [], 0
    while size <= limit and (piece := reader.read(_STEP_BYTES)):
        pieces.append(piece)
        size += len(piece)
    if size <= limit and zstandard.frame_content_size(data) not in (-1, size):
        raise ValueError("a zstd block breaks off")
    return b"".join(pieces)
