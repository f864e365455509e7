"""Parses Thrift's compact protocol with no schema: a struct becomes {field id: value}."""

from typing import Any, TypeAlias

Struct: TypeAlias = dict[int, Any]

_DEEPEST = 16
# A value can take one byte in the file, but a microsecond and 200 bytes once parsed.
_MOST_VALUES = 1 << 20
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def parse(data: bytes) -> Struct:
    """Parses the struct at the start of `data`."""
    return _Parser(data).struct(0)


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._values = data, 0, 0

    def struct(self, depth: int) -> Struct:
        fields, number = {}, 0
        while head := self._take(1)[0]:
            number = number + (head >> 4) if head >> 4 else self._signed()
            kind = head & 15
            self._count(1)
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, _I32, _I64):
            return self._signed()
        if kind == _BINARY:
            return self._take(self._varint())
        if kind in (_TRUE, _FALSE):
            return self._take(1)[0] == _TRUE
        if kind == _BYTE:
            return self._take(1)[0]
        if kind == _DOUBLE:
            return self._take(8)  # no field that is used has one
        if depth == _DEEPEST:
            raise ValueError("its metadata is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_LIST, _SET):
            head = self._take(1)[0]
            count = self._count(self._varint() if head >> 4 == 15 else head >> 4)
            return [self._value(head & 15, depth + 1) for _ in range(count)]
        if kind == _MAP:
            count = self._count(self._varint())
            key, value = divmod(self._take(1)[0], 16) if count else (0, 0)
            return {
                self._value(key, depth + 1): self._value(value, depth + 1) for _ in range(count)
            }
        raise ValueError(f"its metadata has a field of the unknown type {kind}")

    def _count(self, values: int) -> int:
        self._values += values
        if self._values > _MOST_VALUES:
            raise ValueError(f"its metadata claims more than {_MOST_VALUES:,} values")
        return values

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ValueError("its metadata breaks off")
        return self._data[start : self._at]

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._take(1)[0]
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("a number in its metadata does not end")

    def _signed(self) -> int:
        number = self._varint()
        return number >> 1 ^ -(number & 1)
