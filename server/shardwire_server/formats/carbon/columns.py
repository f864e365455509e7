"""Builds the tree of columns from a file's header, and gives each its Arrow type."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from shardwire_server.formats.carbon.thrift import Struct

_DECIMAL, _DATE, _ARRAY, _STRUCT, _MAP = 5, 7, 20, 21, 23
_TYPES = {
    0: pa.string(),
    1: pa.int16(),
    2: pa.int32(),
    3: pa.int64(),
    4: pa.float64(),
    6: pa.timestamp("ms"),
    _DATE: pa.date32(),
    8: pa.bool_(),
    22: pa.string(),
    24: pa.float32(),
    25: pa.int8(),
    26: pa.binary(),
}
_DICTIONARY = 0
_DEEPEST = 32


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    chunk: int  # its place in each blocklet
    children: tuple["Column", ...] = ()


def top_columns(listed: list[Struct]) -> list[Column]:
    """Returns the visible columns in the user's order. The header lists them depth first."""
    remaining, columns = enumerate(listed), []
    for chunk, fields in remaining:
        column = _column(chunk, fields, remaining, 0)
        if not fields.get(14):
            columns.append((fields.get(16, chunk), column))
    if len({column.name for _, column in columns}) < len(columns):
        raise ValueError("two of its columns have one name")
    return [column for _, column in sorted(columns, key=lambda each: each[0])]


def _column(
    chunk: int, fields: Struct, remaining: Iterator[tuple[int, Struct]], depth: int
) -> Column:
    kind, name = fields[1], fields[2].decode()
    if _DICTIONARY in fields.get(5, ()) and kind != _DATE:
        raise NotImplementedError(
            f"a global dictionary or dictionary timestamp, in the column {name!r}"
        )
    if kind in (_ARRAY, _STRUCT, _MAP):
        if depth == _DEEPEST:
            raise ValueError(f"its columns are nested more than {_DEEPEST} deep")
        children = []
        for _ in range(fields.get(10, 0)):
            if (child := next(remaining, None)) is None:
                raise ValueError(f"the column {name!r} has more children than there are columns")
            children.append(_column(*child, remaining, depth + 1))
        return Column(name, _nested_type(kind, name, children), chunk, tuple(children))
    if kind == _DECIMAL:
        if not 0 <= fields[8] <= fields[9]:
            raise ValueError(
                f"the column {name!r} has {fields[8]} of {fields[9]} digits as decimals"
            )
        return Column(name, pa.decimal128(fields[9], fields[8]), chunk)
    if kind not in _TYPES:
        raise NotImplementedError(f"the type {kind}, in the column {name!r}")
    return Column(name, _TYPES[kind], chunk)


def _nested_type(kind: int, name: str, children: list[Column]) -> pa.DataType:
    if kind == _STRUCT and children:
        return pa.struct([(child.name.rpartition(".")[2], child.type) for child in children])
    if kind == _ARRAY and len(children) == 1:
        return pa.list_(children[0].type)
    if kind == _MAP and len(children) == 1 and len(children[0].children) == 2:
        return pa.map_(*(part.type for part in children[0].children))
    raise ValueError(f"the column {name!r} has {len(children)} children, which its type cannot")
