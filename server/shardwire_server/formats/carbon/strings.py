"""Decodes values that are stored as bytes: text, binary, and nested dates and decimals."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwire_core.arrays import Ints
from shardwire_server.formats.carbon import numbers
from shardwire_server.formats.carbon.inflate import bitmap, inflate
from shardwire_server.formats.carbon.thrift import Struct

_NULL_TEXT = b"@NU#LL$!"
_NULL_KEY = 1
_KEYS = 1 << 24
_LONG_VALUE_KIND = 8
_KEY_OF_1970 = 1_073_741_823


def prefixed(data: bytes, count: int, width: int) -> pa.Array:
    """Decodes values that each follow their length, which is `width` bytes."""
    if count * width > len(data):
        raise ValueError(f"a page of {len(data):,} bytes cannot hold {count:,} values")
    borders, at, number = [0], 0, int.from_bytes
    for _ in range(count):
        start = at + width
        at = start + number(data[at:start])
        borders += (start, at)
    if at != len(data):
        raise ValueError(f"the values of a page end at byte {at:,} of {len(data):,}")
    buffers = [None, pa.py_buffer(np.array(borders, np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), 2 * count, buffers).take(np.arange(1, 2 * count, 2))


def looked_up(
    data: bytes, count: int, dictionary: Struct, compressor: str
) -> tuple[pa.Array, pa.Array]:
    """Returns the entries of a chunk's dictionary, and the entry of each 3-byte key."""
    keys = numbers.big_endian(data, count, 3, 8, signed=False)[:, 0]
    used = np.flatnonzero(bitmap(dictionary[3], compressor, _KEYS))
    long = numbers.Meta.parse(dictionary[1][2][0]).kind == _LONG_VALUE_KIND
    entries = prefixed(inflate(dictionary[2], compressor), len(used), 4 if long else 2)
    places, null = np.searchsorted(used, keys), keys == _NULL_KEY
    if (~null & (np.append(used, -1)[places] != keys)).any():
        raise ValueError("a page has a key that is not in its dictionary")
    return entries, pa.array(places, mask=null)


def take(values: pa.Array, places: Ints | pa.Array) -> pa.Array:
    """Picks values. Text and bytes become a dictionary, in which repeats cost no memory."""
    if values.type not in (pa.string(), pa.binary()):
        return values.take(places)
    entries = pa.array(np.arange(len(values)), mask=values.is_null().to_numpy(zero_copy_only=False))
    return pa.DictionaryArray.from_arrays(entries.take(places), values)


def to_arrow(values: pa.Array, type: pa.DataType) -> pa.Array:
    """Converts stored bytes to `type`. Null is a marker in text, and empty in anything else."""
    marker = _NULL_TEXT if type == pa.string() else b""
    values = pc.if_else(pc.equal(values, marker), pa.scalar(None, pa.binary()), values)
    if type in (pa.string(), pa.binary()):
        return values.view(type)  # broken text is found later, and costs only its row
    listed = values.to_pylist()
    nulls = np.array([value is None for value in listed], np.bool_)
    if type == pa.date32():
        keys = numbers.fixed(b"".join(value or bytes(4) for value in listed), len(listed), ">u4")
        return dates(np.where(nulls, _NULL_KEY, keys.astype(np.int64) ^ 1 << 31))
    if pa.types.is_decimal(type):
        unscaled = b"".join(_unscaled(value or b"\0", type.scale) for value in listed)
        return numbers.to_arrow(np.frombuffer(unscaled, "<i8").reshape(-1, 2), nulls, type)
    raise NotImplementedError(f"{type} values stored as bytes, as by writers before 1.5.0")


def dates(keys: Ints) -> pa.Array:
    return numbers.to_arrow(keys - _KEY_OF_1970, keys == _NULL_KEY, pa.date32())


def _unscaled(packed: bytes, scale: int) -> bytes:
    """Rescales a decimal that is stored as a byte of its own scale and then its digits."""
    shift = scale - int.from_bytes(packed[:1], signed=True)
    digits = int.from_bytes(packed[1:], signed=True)
    if shift >= 0:
        digits *= 10**shift
    else:  # halves go away from zero, as in Java
        digits = (abs(digits) + 10**-shift // 2) // 10**-shift * (-1 if digits < 0 else 1)
    return int(digits).to_bytes(numbers.WIDEST_BYTES, "little", signed=True)
