"""Checks a shard of MDS against its index, and unpacks a compressed one."""

import bz2
import hashlib
import io
import zlib
from collections.abc import Iterable

import numpy as np
import xxhash
import zstandard

from shardwire_core.errors import CorruptDataError
from shardwire_core.extras import require
from shardwire_core.unpacking import Codec, check_ratio
from shardwire_server.formats.mds.index import Found

# Of the hashes that an index may list, the fastest first.
_HASHES = (
    *("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "md5"),
    *sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")),
)
_STEP_BYTES = 1 << 20


def hash_name(found: Found) -> str | None:
    return next((name for name in _HASHES if name in found.stored.hashes), None)


def check_hash(found: Found, chunks: Iterable[bytes]) -> None:
    if not (name := hash_name(found)):
        return
    digest = getattr(xxhash, name)() if name.startswith("xxh") else hashlib.new(name)
    for chunk in chunks:
        digest.update(chunk)
    if digest.hexdigest() != found.stored.hashes[name].lower():
        raise _damaged(found, f"does not match the {name} hash in {found.listed_in}")


def check_size(found: Found, size: int) -> None:
    shard = found.shard
    if size != found.stored.bytes:
        fault = f"is {size:,} bytes, but {found.listed_in} says {found.stored.bytes:,}"
        raise _damaged(found, fault + ", so one of them is cut or out of date")
    if 4 * (shard.samples + 2) > shard.raw_data.bytes:
        raise _damaged(
            found, f"is too small for the {shard.samples:,} samples in {found.listed_in}"
        )
    if found.packed:
        check_ratio(found.path, size, shard.raw_data.bytes)


def check_count(found: Found, head: bytes) -> None:
    if (count := int.from_bytes(head[:4], "little")) != found.shard.samples:
        fault = f"holds {count:,} samples, but {found.listed_in} says {found.shard.samples:,}"
        raise _damaged(found, fault)


def codec_for(found: Found, check_hashes: bool) -> Codec:
    if found.shard.codec in ("br", "snappy"):
        require("cramjam", "mds")
    return Codec(lambda: _Whole(found, check_hashes), _STEP_BYTES)


class _Whole:
    """Unpacks a shard once all of it has come, since its hash covers all, and snappy needs all."""

    eof, unused_data = False, b""

    def __init__(self, found: Found, check_hashes: bool) -> None:
        self._found, self._check_hashes, self._packed = found, check_hashes, io.BytesIO()

    def decompress(self, step: bytes) -> bytes:
        found, size = self._found, self._found.shard.raw_data.bytes
        self._packed.write(step)
        if self._packed.tell() < found.stored.bytes:
            return b""
        self.eof, packed = True, self._packed.getvalue()
        if self._check_hashes:
            check_hash(found, [packed])
        try:
            data = _unpacked(found.shard.codec, packed, size + 1)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own
            raise _damaged(found, f"does not unpack ({error})") from None
        if len(data) != size:
            raise _damaged(found, f"does not unpack to the {size:,} bytes in {found.listed_in}")
        check_count(found, data)
        return data


def _unpacked(codec: str, packed: bytes, most: int) -> bytes:
    if codec == "zstd":
        return zstandard.ZstdDecompressor().stream_reader(packed).read(most)
    if codec in ("gz", "bz2"):
        stream = zlib.decompressobj(16 + zlib.MAX_WBITS) if codec == "gz" else bz2.BZ2Decompressor()
        data = stream.decompress(packed, most)
        return data if stream.eof else b""  # the checksum stands at the end
    import cramjam

    out = np.empty(most, np.uint8)
    into = cramjam.brotli.decompress_into if codec == "br" else cramjam.snappy.decompress_raw_into
    return out[: into(packed, out.data)].tobytes()


def _damaged(found: Found, fault: str) -> CorruptDataError:
    return CorruptDataError(f"{found.path} {fault}.", shard=found.path)
