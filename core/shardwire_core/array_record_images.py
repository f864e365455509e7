"""Runs the ArrayRecord library on chunks that were read elsewhere. This is the code of a child.

The library reads only from a path. So it is given an image: a sparse file in memory, as long as the
real one, into which the chunks of each read are copied first. It keeps threads whose locks hang a
forked process, which is why no process of the user's may load it.
"""

import contextlib
import os
import resource
from collections import OrderedDict
from typing import Any, TypeAlias

from shardwire_core.temporary import memory_file, path_for_reading

# Where some bytes of the real file start, and those bytes.
Placed: TypeAlias = tuple[int, bytes]
# A name for the file, its end if that may be needed, chunks, and the indices of records in those.
Job: TypeAlias = tuple[str, Placed | None, list[Placed], list[int]]

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0,footer_prefetch_bytes:0"
_MOST_IMAGES = 4096  # each holds two descriptors, and about 8 bytes for each chunk

_images: OrderedDict[str, tuple[Any, Any, int]] = OrderedDict()


def decode(jobs: list[Job]) -> list[tuple[int, list[bytes]] | bool | None]:
    """Gives each file's length and records, or False for damage, or None to ask for its end."""
    return [_decode(*job) for job in jobs]


def _decode(
    name: str, tail: Placed | None, chunks: list[Placed], indices: list[int]
) -> tuple[int, list[bytes]] | bool | None:
    if name not in _images and not (tail and _add(name, *tail)):
        return False if tail else None
    _images.move_to_end(name)
    file, reader, size = _images[name]
    try:
        for start, chunk in chunks:
            os.pwrite(file.fileno(), chunk, start)
        return reader.num_records(), reader.read(indices) if indices else []
    except RuntimeError:
        return False
    finally:
        file.truncate(0)
        file.truncate(size)


def _add(name: str, start: int, tail: bytes) -> bool:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    if len(_images) >= min(_MOST_IMAGES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4):
        _images.popitem(last=False)
    file = memory_file()
    os.pwrite(file.fileno(), tail, start)
    reader = ArrayRecordReader(path_for_reading(file), _RANDOM_ACCESS, file_reader_buffer_size=4096)
    if reader.ok():  # if not, it raises nothing, and gives empty records
        _images[name] = file, reader, start + len(tail)
    return name in _images
