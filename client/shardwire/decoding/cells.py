"""Decodes the cells that pycarbon's and Petastorm's codecs wrote: arrays and images."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from shardwire_protos import codecs
from shardwire_protos.extras import require
from shardwire_protos.limits import MAX_RECORD_BYTES


@dataclass(frozen=True)
class Codec:
    """How a column's cells are decoded. `dtype` and `shape` are None unless a Unischema says."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    def __post_init__(self) -> None:
        if self.name == codecs.IMAGE:
            require("PIL", "tables")

    def decode(self, cell: Any) -> Any:
        """Raises any kind of error if the cell is not what the codec wrote."""
        if cell is None:
            return None
        if self.name == codecs.SCALAR:
            return np.dtype(self.dtype).type(cell) if self.dtype else cell
        if self.name == codecs.ARRAY:
            return _array(io.BytesIO(cell), len(cell))
        if self.name == codecs.COMPRESSED_ARRAY:
            with zipfile.ZipFile(io.BytesIO(cell)) as archive:
                [member] = archive.infolist()
                return _array(archive.open(member), min(member.file_size, MAX_RECORD_BYTES))
        return _image(cell)


def _array(file: IO[bytes], most_bytes: int) -> np.ndarray:
    """Like np.load, which would allocate whatever the header claims."""
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not 0 <= size <= most_bytes:
        raise ValueError("the array holds objects, or is larger than its cell")
    array = np.frombuffer(bytearray(file.read(size)), dtype)
    return array.reshape(shape, order="F" if fortran else "C")


def _image(cell: bytes) -> np.ndarray:
    from PIL import Image

    # Some of Pillow's other formats start programs.
    with Image.open(io.BytesIO(cell), formats=("PNG", "JPEG", "BMP", "TIFF", "WEBP")) as image:
        return np.array(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
