"""Applies a parsed `where` to a page. As in SQL, a comparison with null keeps no row."""

import functools
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwire_protos.arrays import Ints
from shardwire_protos.errors import ConfigError, unknown_name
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


def kept_rows(tree: Tree, page: pa.RecordBatch) -> Ints:
    """An empty page will do to check the filter against a schema."""
    return np.flatnonzero(_test(tree, page).fill_null(False).to_numpy(zero_copy_only=False))


def _test(tree: Tree, page: pa.RecordBatch) -> pa.Array:
    kind, *parts = tree
    if kind in ("and", "or"):
        return functools.reduce(
            getattr(pc, _FUNCTIONS[kind]), (_test(part, page) for part in parts)
        )
    if kind == "not":
        return pc.invert(_test(parts[0], page))
    named = next(part for part in parts if part[0] == "column")
    column = _column(named, page)
    if kind == "null":
        return column.is_null()
    try:
        operands = [
            _column(part, page) if part[0] == "column" else _scalar(part[1], column.type)
            for part in parts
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
    except (pa.ArrowException, ValueError, TypeError):
        others = ", ".join(str(part[1]) for part in parts[:6] if part is not named)
        raise ConfigError(
            f"The option 'where' cannot compare {'.'.join(named[1:])}, of the type {column.type}, "
            f"with {others[:100]!r}."
        ) from None


def _column(operand: Tree, page: pa.RecordBatch) -> pa.Array:
    column = page.column(operand[1])
    for member in operand[2:]:
        members = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
        if member not in members:
            raise unknown_name("member", member, members, f" of {operand[1]!r} in 'where'")
        column = pc.struct_field(column, members.index(member))
    return column


def _scalar(value: object, type: pa.DataType) -> pa.Scalar:
    """In the column's own type where that holds it, so that `x = 0.1` finds a float32's 0.1."""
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
