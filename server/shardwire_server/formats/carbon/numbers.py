"""Decodes pages of numbers, which are stored in the narrowest type that holds their range."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwire_core.arrays import Mask

DIRECT, _INTEGRAL, _DELTA_INTEGRAL, _FLOATING, _DELTA_FLOATING = 6, 7, 8, 11, 13
ENCODINGS = (DIRECT, _INTEGRAL, _DELTA_INTEGRAL, _FLOATING, _DELTA_FLOATING)

# These ids are not those of the header.
_DECIMAL, BYTE_ARRAY, _THREE_BYTES, _OLD_BINARY = 10, 15, 16, 19
_TYPES = {2: "q", 3: "b", 4: "h", 5: "i", 6: "f", 7: "q", 8: "d", 14: "b"}
# Bytes in the widest stored number: a decimal of 38 digits.
WIDEST_BYTES = 16
_MOST_LONG_DIGITS = 18
_MOST_DECIMAL_PLACES = 308  # beyond this the factor is no float


@dataclass(frozen=True)
class Meta:
    """The start of a page's encoder meta."""

    value_type: int
    kind: int
    store_type: int
    decimal_places: int
    rest: bytes

    @classmethod
    def parse(cls, data: bytes) -> "Meta":
        start = 2 + int.from_bytes(data[:2])
        value_type, kind, store_type, places = struct.unpack_from(">BB8xBix", data, start)
        if store_type == _OLD_BINARY:
            raise NotImplementedError("the store type 19, of writers before 1.5.1")
        return cls(value_type, kind, store_type, places, data[start + 16 :])

    @property
    def largest(self) -> Any:
        if self.value_type == _DECIMAL:  # a length, a scale, and the unscaled value
            return int.from_bytes(self.rest[3 : 2 + int.from_bytes(self.rest[:2])], signed=True)
        return struct.unpack_from(">" + _TYPES[self.value_type], self.rest)[0]


def decode(data: bytes, count: int, encoding: int, meta: Meta, type: pa.DataType) -> NDArray[Any]:
    """Decodes the values of a page. A decimal is a row of two 64-bit halves."""
    if meta.store_type == _DECIMAL:
        if type.precision <= _MOST_LONG_DIGITS:
            raise NotImplementedError(f"the store type {_DECIMAL} for {type}")
        width = (10**type.precision - 1).bit_length() // 8 + 1
        return big_endian(data, count, width, WIDEST_BYTES, signed=True)
    stored: NDArray[Any]
    if meta.store_type == _THREE_BYTES:
        stored = big_endian(data, count, 3, 8, signed=True)[:, 0]
    elif meta.store_type in _TYPES:
        stored = fixed(data, count, "<" + _TYPES[meta.store_type])
        stored = stored.astype(np.int64) if stored.dtype.kind == "i" else stored
    else:
        raise NotImplementedError(f"the store type {meta.store_type}")
    if encoding == _DELTA_INTEGRAL:
        stored = int(meta.largest) - stored
    elif encoding in (_FLOATING, _DELTA_FLOATING):
        if abs(meta.decimal_places) > _MOST_DECIMAL_PLACES:
            raise ValueError(f"a page claims {meta.decimal_places} decimal places")
        factor = 10.0**meta.decimal_places
        if encoding == _DELTA_FLOATING:  # truncated, and in the column's own precision, as Java did
            real = np.float32 if type == pa.float32() else np.float64
            with np.errstate(over="raise"):
                stored = int(real(factor) * real(meta.largest)) - stored
        stored = stored / factor
    if pa.types.is_decimal(type):
        return np.stack([stored, np.right_shift(stored, 63)], axis=1)
    return stored


def to_arrow(values: NDArray[Any], nulls: Mask, type: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(type):
        valid = pa.py_buffer(np.packbits(~nulls, bitorder="little"))
        halves = pa.py_buffer(np.ascontiguousarray(values, np.int64))
        return pa.Array.from_buffers(type, len(values), [valid, halves])
    if pa.types.is_floating(type):
        dtype = f"f{type.byte_width}"
    else:
        dtype = "?" if type == pa.bool_() else f"i{type.byte_width}"
    with np.errstate(all="ignore"):  # the slots of nulls hold anything
        return pa.array(values.astype(dtype), type, mask=nulls)


def fixed(data: bytes, count: int, dtype: str) -> NDArray[Any]:
    if len(data) != count * np.dtype(dtype).itemsize:
        raise ValueError(f"a page of {count:,} values of the type {dtype} is {len(data):,} bytes")
    return np.frombuffer(data, dtype)


def big_endian(data: bytes, count: int, width: int, into: int, signed: bool) -> NDArray[np.int64]:
    """Widens integers of any width to `into` bytes: a row of 64-bit words each, lowest first."""
    stored = fixed(data, count, f"V{width}").view(np.uint8).reshape(count, width)
    wide = np.zeros((count, into), np.uint8)
    wide[:, :width] = stored[:, ::-1]
    if signed:
        wide[stored[:, 0] >= 0x80, width:] = 0xFF
    return wide.view("<i8")
