"""The walk over the chunks of an ArrayRecord file."""

import struct
import tempfile

from shardwire_server.formats.arrayrecord import SIGNATURE, walk_chunks
from shardwire_server.storage.local.files import LocalFiles


def seeds() -> list[bytes]:
    chunk = struct.pack("<8xQ8xQQ", 5, ord("r") | 2 << 8, 3) + b"12345"
    return [SIGNATURE + chunk * 4]


def run(data: bytes) -> None:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        before = 0
        for start, end, count, _ in walk_chunks(LocalFiles([file.name], False), 0, lambda _: None):
            assert before <= start < end <= len(data) and count <= end - start
            before = end
