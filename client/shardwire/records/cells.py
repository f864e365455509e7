"""Decodes the cells that pycarbon's and Petastorm's codecs wrote: arrays and images."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from shardwire_core.extras import require
from shardwire_core.tables import codecs
from shardwire_protos.limits import MAX_RECORD_BYTES

_PLAIN_MODES = {"1": "L", "P": "RGB", "CMYK": "RGB"}
# A PNG's bit depth and colour type.
_DEEP_COLOUR = (b"\x10\x02", b"\x10\x04", b"\x10\x06")


class TensorList(list[Any]):
    """A table's list of tensors, which a batch keeps together and does not transpose."""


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
        """Decodes a cell, or raises any kind of error if the codec did not write it."""
        if cell is None:
            return None
        if self.name == codecs.SCALAR:
            return np.dtype(self.dtype).type(cell) if self.dtype else cell
        if self.name == codecs.ARRAY:
            return read_array(io.BytesIO(cell), len(cell))
        if self.name == codecs.COMPRESSED_ARRAY:
            with zipfile.ZipFile(io.BytesIO(cell)) as archive:
                [member] = archive.infolist()
                # zipfile puts no bound on what its other methods inflate to.
                known = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                if not known or member.file_size > MAX_RECORD_BYTES:
                    raise ValueError("the array is over 1 GiB, or NumPy did not compress it")
                return read_array(archive.open(member), member.file_size)
        if isinstance(cell, dict) and (cell := cell["bytes"]) is None:
            raise ValueError("only the path of the image is stored")
        return _image(cell)


def read_array(file: IO[bytes], most_bytes: int) -> np.ndarray:
    """Loads an array without np.load, which would allocate whatever the header claims."""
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

    if cell.startswith(b"\x89PNG") and cell[24:26] in _DEEP_COLOUR:
        raise ValueError("Pillow would cut this 16-bit colour PNG to 8 bits")
    # Some of Pillow's other formats start programs.
    with Image.open(io.BytesIO(cell), formats=("PNG", "JPEG", "BMP", "TIFF", "WEBP")) as image:
        mode = _PLAIN_MODES.get(image.mode)
        pixels = np.array(image.convert(mode) if mode else image)
        # Older releases of Pillow widen 16-bit grey to int32.
        return pixels.astype(np.uint16) if (image.format, image.mode) == ("PNG", "I") else pixels
