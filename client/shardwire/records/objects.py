"""Makes an `Object` of each record."""

import io
import json
from typing import Any

from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError
from shardwire_protos.fetch import Packed, Records

# What an Object takes beyond its data and its name.
_OBJECT_BYTES = 400
_Plain: Any = io.BufferedIOBase


class Object(io.BytesIO):
    """An object's bytes as a seekable, read-only binary file that is already in memory.

    Attributes:
        bucket: The bucket, or "" for a local file.
        key: The whole key, with its prefix.
        data: All the bytes, wherever the file's position is.
    """

    def __init__(self, bucket: str, key: str, data: bytes) -> None:
        self.bucket, self.key, self.data = bucket, key, data
        super().__init__(data)  # which shares them

    def __repr__(self) -> str:
        return f"Object(bucket={self.bucket!r}, key={self.key!r}, size={len(self.data)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Object, (self.bucket, self.key, self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self.bucket, self.key))

    def prefetch(self) -> None:
        """Does nothing, as the data is here. Transforms for s3torchconnector call it."""

    # As in a file that cannot be written. Closing frees nothing, so it may be read again.
    write, writelines, truncate = _Plain.write, _Plain.writelines, _Plain.truncate
    writable, close = _Plain.writable, _Plain.close


class ObjectDecoder:
    expands, apart = False, True

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        try:
            names = json.loads(packed.annex)
            if type(names) is not list or not all(map(_is_name, names)):
                raise TypeError
            named = zip(names, packed[:], strict=True)
            objects = [Object(bucket, key, data) for (bucket, key), data in named]
        except (ValueError, TypeError, RecursionError):
            raise CorruptDataError("The names in a reply do not match its objects.") from None
        return Records(objects, packed.size + len(packed.annex) + _OBJECT_BYTES * len(objects))

    def blank(self) -> Object:
        return Object("", "", b"")


def _is_name(name: object) -> bool:
    return type(name) is list and len(name) == 2 and type(name[0]) is type(name[1]) is str


def keys_in(run: bytes, count: int, dataset: str) -> list[str]:
    """Reads a run of the unit "keys"."""
    try:
        keys = json.loads(run)
    except (ValueError, RecursionError):
        keys = None
    if type(keys) is not list or list(map(type, keys)) != [str] * count:
        raise CorruptDataError(f"A reply does not list the keys of {dataset!r} as asked.")
    return keys
