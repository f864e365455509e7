"""The encodings of an MDS column. The server checks their names, and the client decodes them."""

import decimal
import json
import math
import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

# The byte by which an array names its type.
_DTYPES = {
    bits + number: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for number, kind in enumerate("ui" if bits == 8 else "uif")
}
_BY_NAME = {dtype.name: dtype for dtype in _DTYPES.values()}
_ARRAY = re.compile(r"ndarray(?::(?:(\w+)(?::((?: *\d{1,10} *,){0,62} *\d{1,10} *))?)?)?")
PICKLE = "pkl"


class Encoding(NamedTuple):
    decode: Callable[[bytes], Any]  # raises any kind of error if the bytes do not fit
    size: int | None = None  # if all values have the same
    expands: bool = False  # whether a value takes several times its stored size


def _array(dtype: np.dtype | None, shape: tuple[int, ...] | None, data: bytes) -> np.ndarray:
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()  # aligned, and writable


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _items(at: int, data: bytes) -> list[bytes]:
    """Cuts up a list, whose count stands at `at`, before the items' sizes."""
    [count] = struct.unpack_from("<I", data, at)
    sizes, at = struct.unpack_from(f"<{count}I", data, at + 4), at + 4 + 4 * count
    if at + sum(sizes) != len(data):
        raise ValueError("the sizes of its items do not add up")
    return [data[at : (at := at + size)] for size in sizes]


_ENCODINGS = {
    **dict.fromkeys(("bytes", "jpeg", "png", "pil"), Encoding(bytes)),
    **dict.fromkeys(("list[jpeg]", "list[png]", "list[pil]"), Encoding(partial(_items, 4))),
    **dict.fromkeys(("jpeg_array", "jpegarray"), Encoding(partial(_items, 0))),
    **{name: Encoding(partial(_scalar, it), it.itemsize) for name, it in _BY_NAME.items()},
    "str": Encoding(bytes.decode),
    "int": Encoding(partial(int.from_bytes, byteorder="little", signed=True), 8),
    "str_int": Encoding(int),
    "str_float": Encoding(float),
    "str_decimal": Encoding(lambda data: decimal.Decimal(data.decode())),
    "json": Encoding(lambda data: json.loads(data.decode()), expands=True),
    PICKLE: Encoding(bytes, expands=True),  # which is for the client to load
}


def encoding_named(name: str) -> Encoding | None:
    if not (array := _ARRAY.fullmatch(name)):
        return _ENCODINGS.get(name)
    dtype = _BY_NAME.get(array[1])
    if dtype is None:
        return None if array[1] else Encoding(partial(_array, None, None))
    shape = tuple(map(int, array[2].split(","))) if array[2] else None
    size = math.prod(shape) * dtype.itemsize if shape else None
    return Encoding(partial(_array, dtype, shape), size or None)
