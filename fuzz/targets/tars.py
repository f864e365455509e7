"""The scan of a tar, wherever chunks are cut, and the parts of each record that it finds."""

import numpy as np

from fuzz.inputs import samples
from shardwire.records.parts import parts_of
from shardwire_core.arrays import Ints
from shardwire_server.formats.webdataset import Window, scan_samples


def seeds() -> list[bytes]:
    tars = [tar.rstrip(b"\0") for tar in samples("more/webdataset/**/*.tar")]
    return [bytes(1024), *(tar + bytes(1024 + -len(tar) % 512) for tar in tars)]


def run(data: bytes) -> None:
    ranges = _ranges(data, len(data) + 1)
    assert ranges == _ranges(data, 100 + len(data) % 700)
    for start, end in ranges:
        assert len(parts_of(data, start, end)) > 1


def _ranges(data: bytes, size: int) -> list[list[int]]:
    emitted: list[Ints] = [np.empty((0, 2), np.int64)]
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    scan_samples("a", Window.over(chunks), emitted.append)
    return list(np.concatenate(emitted).tolist())
