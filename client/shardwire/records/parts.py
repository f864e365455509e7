"""Gives each record as a dict of named parts. On the wire it is a run of a tar's members."""

from typing import Any

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import CorruptDataError
from shardwire_core.tar import KEY, Members, TarError, key_and_extension
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records


class PartsDecoder:
    expands = apart = False  # a member's header takes more than its place in a dict

    def __init__(self, description: Description) -> None:
        self._names = description.shard_map.names

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        borders = (starts_of(packed.sizes) + packed.start).tolist()
        records: list[dict[str, Any]] = []
        try:
            for at in range(packed.count):
                records.append(parts_of(packed.buffer, borders[at], borders[at + 1]))
        except TarError as error:
            at = len(records)
            raise CorruptDataError(
                f"Record {indices[at]} of {self._names[shards[at]]} {error}."
            ) from None
        return Records(records, packed.size)


def bytes_in(record: dict[str, Any]) -> int:
    """The size of a record's parts, without the tar's headers and padding."""
    return sum(map(len, record.values())) - len(record[KEY])


def parts_of(buffer: bytes, start: int, end: int) -> dict[str, Any]:
    def read(at: int, size: int) -> bytes:
        return buffer[start + at : min(start + at + size, end)]

    members, record = Members(read), dict[str, Any]()
    for name, _, data, size in members:
        if named := key_and_extension(name):
            if record.setdefault(KEY, named[0]) != named[0] or named[1] in record:
                raise TarError("is not one sample")
            record[named[1]] = buffer[start + data : start + data + size]
    if not record or members.end != end - start:
        raise TarError("is not a run of whole members of a tar")
    return record
