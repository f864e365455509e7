"""The scan of a TFRecord file, wherever chunks are cut, and the parser of its examples."""

import contextlib
import itertools

import numpy as np

from fuzz.inputs import samples
from shardwire import CorruptDataError, parse_example
from shardwire_core.arrays import Ints
from shardwire_server.formats.tfrecord import scan_records

_EMPTY_RECORD = bytes.fromhex("000000000000000029039807d8ea82a2")


def seeds() -> list[bytes]:
    return [_EMPTY_RECORD * 3, *samples("more/tfrecord/*/*")]


def run(data: bytes) -> None:
    ends = _ends(data, len(data) + 1)
    assert ends == _ends(data, 1 + len(data) % 40)
    assert ends[-1] == len(data)
    for start, end in itertools.pairwise(ends):
        with contextlib.suppress(CorruptDataError):
            parse_example(data[start + 12 : end - 4])


def _ends(data: bytes, size: int) -> list[int]:
    emitted: list[Ints] = [np.zeros(1, np.int64)]
    scan_records("a", (data[at : at + size] for at in range(0, len(data), size)), emitted.append)
    return list(np.concatenate(emitted))
