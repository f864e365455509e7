"""Applies a parsed `where` to a page. As in SQL, a comparison with null keeps no row."""

import functools
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, unknown_name
from shardwire_server.formats.tables import values
from shardwire_server.formats.tables.partitions import NUMBER, are_numbers
from shardwire_server.formats.tables.where import Tree

_FUNCTIONS = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "and": "and_kleene",
    "or": "or_kleene",
}
# No column holds more, and `int` takes time that grows with the square of a number's digits.
_BEYOND_INTEGERS = 1 << 64
_IS_NUMBER = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
_COMPARED_BYTES = 16 << 20


def kept_rows(tree: Tree, page: pa.RecordBatch, numbers: Collection[str] = ()) -> Ints:
    """Returns the numbers of the rows that pass. An empty page checks the filter's types.

    `numbers` names the columns of text, such as `01` or `0.5`, that compare as numbers.
    """
    kept = _test(tree, page, numbers)
    return np.flatnonzero(kept.fill_null(False).to_numpy(zero_copy_only=False))


def _test(tree: Tree, page: pa.RecordBatch, numbers: Collection[str]) -> pa.Array:
    kind, *parts = tree
    if kind in ("and", "or"):
        return functools.reduce(
            getattr(pc, _FUNCTIONS[kind]), (_test(part, page, numbers) for part in parts)
        )
    if kind == "not":
        return pc.invert(_test(parts[0], page, numbers))
    named = next(part for part in parts if part[0] == "column")
    if kind == "null":
        return _column(named, page).is_null()
    operands = [_column(part, page) if part[0] == "column" else part[1] for part in parts]
    if any(isinstance(each, pa.NullArray) for each in operands):
        return pa.nulls(len(page), pa.bool_())
    try:
        written = [part[0] == "column" and part[1] in numbers for part in parts]
        return _compared(kind, _as_numbers(kind, operands, written) if any(written) else operands)
    except (pa.ArrowException, ValueError, TypeError):
        others = ", ".join(str(part[1]) for part in parts[:6] if part is not named)
        raise ConfigError(
            f"The option 'where' cannot compare {'.'.join(named[1:])}, of the type "
            f"{_column(named, page).type}, with {others[:100]!r}."
        ) from None


def _as_numbers(kind: str, operands: list[Any], written: list[bool]) -> list[Any]:
    """Makes numbers of both sides, except where text is tested for equality, as in `id = '007'`."""
    others = [each for each, flag in zip(operands, written, strict=True) if not flag]
    texts = [each for each in others if isinstance(each, str)]
    columns = [each for each in others if isinstance(each, pa.Array)]
    if not all(any(test(c.type) for test in _IS_NUMBER) for c in columns) or not are_numbers(texts):
        return operands
    if kind in ("=", "!=", "in") and len(texts) == len(others):
        return operands
    return [
        each.cast(NUMBER) if flag else Decimal(each) if isinstance(each, str) else each
        for each, flag in zip(operands, written, strict=True)
    ]


def _compared(kind: str, operands: list[Any]) -> pa.Array:
    """Compares operands without expanding a dictionary for the whole page, as Arrow would."""
    columns = [each for each in operands if isinstance(each, pa.Array)]
    column = columns[0]
    if any(isinstance(each, pa.DictionaryArray) for each in columns):
        if len(columns) == 1:
            distinct = [column.dictionary if each is column else each for each in operands]
            return _compared(kind, distinct).take(column.indices)
        longest = max(int(values.sizes(each).max(initial=1)) for each in columns)
        step, compare = max(1, _COMPARED_BYTES // longest), getattr(pc, _FUNCTIONS[kind])
        starts = range(0, max(1, len(column)), step)
        return pa.concat_arrays([compare(*(c[at : at + step] for c in columns)) for at in starts])
    operands = [
        each if isinstance(each, pa.Array) else _scalar(each, column.type) for each in operands
    ]
    if kind != "in":
        return pc.call_function(_FUNCTIONS[kind], operands)
    exact = [value for value in operands[1:] if value.type == column.type]
    found = pc.is_in(column, pa.array(exact, column.type))
    floating = pa.types.is_floating(column.type)
    for value in operands[1:]:
        if value.type != column.type or (floating and value.as_py() == 0):  # -0.0 is 0 too
            found = pc.or_(found, pc.equal(column, value))
    return pc.if_else(column.is_null(), pa.scalar(None, pa.bool_()), found)


def _column(operand: Tree, page: pa.RecordBatch) -> pa.Array:
    column = page.column(operand[1])
    for member in operand[2:]:
        if pa.types.is_null(column.type):  # the struct is in the files of other servers
            break
        members = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
        if member not in members:
            raise unknown_name("member", member, members, f" of {operand[1]!r} in 'where'")
        column = pc.struct_field(column, members.index(member))
    return column


def _scalar(value: object, type: pa.DataType) -> pa.Scalar:
    """Converts a value to the column's type if it fits, so that `x = 0.1` finds a float32."""
    if isinstance(value, Decimal):
        if pa.types.is_floating(type):
            return pa.scalar(float(value), type)
        try:
            whole = value.copy_abs() < _BEYOND_INTEGERS and value == value.to_integral_value()
            if pa.types.is_decimal(type) or (pa.types.is_integer(type) and whole):
                return pa.scalar(value if pa.types.is_decimal(type) else int(value), type)
        except (pa.ArrowException, OverflowError):
            pass
        return pa.scalar(value)
    if isinstance(value, str) and type in (pa.large_string(), pa.binary(), pa.large_binary()):
        return pa.scalar(value).cast(type)
    if isinstance(value, str) and pa.types.is_temporal(type):
        try:
            return pa.scalar(value).cast(type)
        except pa.ArrowInvalid:
            if not getattr(type, "tz", None):
                raise
            return pa.scalar(value).cast(pa.timestamp(type.unit)).cast(type)  # no zone means UTC
    return pa.scalar(value)
