"""The stored index of a file of pickles, with its stamp and its checksum made right."""

import functools
import json
import pickle
import tempfile
from pathlib import Path

import xxhash

import shardwire

_RECORDS = [None, "text", [1, 2, 3]]
# Stands for the stamp, which differs from run to run.
_STAMP = b"@"
_BEFORE_TRAILER = b"|||"


def seeds() -> list[bytes]:
    _, numbers, trailer = _stored()
    return [numbers + _BEFORE_TRAILER + trailer.replace(_stamp(), _STAMP)]


def run(data: bytes) -> None:
    numbers, _, trailer = data.rpartition(_BEFORE_TRAILER)
    trailer = trailer.replace(_STAMP, _stamp(), 1)
    index = numbers + trailer + len(trailer).to_bytes(8, "little")
    path = _stored()[0]
    path.unlink(missing_ok=True)
    path.write_bytes(index + xxhash.xxh3_64_intdigest(index).to_bytes(8, "little"))
    with _open() as source:
        assert len(source) <= max(len(numbers) // 8, len(_RECORDS))
        source.get_batch(range(len(source)))


@functools.cache
def _folder() -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "data.pkl").write_bytes(b"".join(map(pickle.dumps, _RECORDS)))
    return folder


def _open() -> shardwire.Source:
    return shardwire.open(Path(_folder().name, "data.pkl"), cache_dir=_folder().name, timeout=1)


@functools.cache
def _stored() -> tuple[Path, bytes, bytes]:
    """Where the index is, and the numbers and the trailer of the true one."""
    _open().close()
    [path] = Path(_folder().name).glob("indexes/*.index")
    index, cut = path.read_bytes(), 8 * len(_RECORDS)
    return path, index[:cut], index[cut:-16]


@functools.cache
def _stamp() -> bytes:
    return json.dumps(json.loads(_stored()[2])["stamp"]).encode()
