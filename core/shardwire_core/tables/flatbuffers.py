"""Reads FlatBuffers, in which Arrow writes its headers, with no schema."""

import struct
from typing import NamedTuple


class Table(NamedTuple):
    """A table in a FlatBuffer. What lies out of bounds raises struct.error or ValueError."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, field: int, form: str) -> int:
        return self._read(form, place) if (place := self._place(field)) else 0

    def child(self, field: int) -> "Table | None":
        place = self._place(field)
        return Table(self.data, place + self._read("<I", place)) if place else None

    def structs(self, field: int, words: int) -> tuple[int, ...]:
        """Reads a vector of structs of so many 64-bit words."""
        if (vector := self.child(field)) is None:
            return ()
        count = words * self._read("<I", vector.at)
        return struct.unpack_from(f"<{count}q", self.data, vector.at + 4)

    def _place(self, field: int) -> int:
        slots, slot = self.at - self._read("<i", self.at), 4 + 2 * field
        if slots < 0:
            raise ValueError("a header points outside itself")
        offset = self._read("<H", slots + slot) if slot < self._read("<H", slots) else 0
        return offset and self.at + offset

    def _read(self, form: str, at: int) -> int:
        number: int = struct.unpack_from(form, self.data, at)[0]
        return number
