"""A Megatron index, whose documents must follow one another."""

import struct

import numpy as np

from fuzz.inputs import samples
from shardwire_server.formats.megatron.index import Index

_EMPTY = struct.pack("<9sQBQQq", b"MMIDIDX", 1, 8, 0, 1, 0)


def seeds() -> list[bytes]:
    return [_EMPTY, *samples("more/megatron/*.idx")]


def run(data: bytes) -> None:
    index = Index("file.idx", len(data), lambda start, size: data[start : start + size])
    ends = np.concatenate([[0], *index.document_ends(lambda _: None)])
    assert (np.diff(ends) >= 0).all()
    assert index.count_tokens("file.bin", int(ends[-1]) * index.dtype.itemsize) == ends[-1]
