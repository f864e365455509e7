"""zstd frames, whose headers and blocks the client measures by itself."""

import zstandard

from fuzz.inputs import decoded, described, packed
from shardwire_protos.compression import Decompressor

_BETWEEN = b"|||"
_WORDS = b"words that the records share " * 4
_DECOMPRESS = Decompressor(described("bytes", {"dictionary": _WORDS}, compressed=1))


def seeds() -> list[bytes]:
    compressors = [
        zstandard.ZstdCompressor(),
        zstandard.ZstdCompressor(write_checksum=True),
        zstandard.ZstdCompressor(write_content_size=False),
        zstandard.ZstdCompressor(dict_data=zstandard.ZstdCompressionDict(_WORDS)),
    ]
    groups = [[b"a"], [_WORDS, b"", bytes(300)], [bytes(300_000), bytes(range(256))]]
    return [_BETWEEN.join(map(each.compress, group)) for each in compressors for group in groups]


def run(data: bytes) -> None:
    decoded(_DECOMPRESS, packed(data.split(_BETWEEN)))
