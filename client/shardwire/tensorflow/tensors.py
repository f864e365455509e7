"""Builds a batch's tensors from its records, by walking the element spec."""

import datetime
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from shardwire.records.objects import Object
from shardwire_core.errors import ConfigError

# The dataset's name, and then the keys that lead from a record to one of its fields.
FieldPath: TypeAlias = tuple[Any, ...]

_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def batch_of(values: list[Any], spec: Any, fill: Mapping[str, Any], path: FieldPath) -> Any:
    def part(key: Any) -> Any:
        return batch_of(field_of(values, key, path), spec[key], fill, (*path, key))

    if isinstance(spec, Mapping):
        return {key: part(key) for key in spec}
    if isinstance(spec, tuple | list):
        return tuple_like(spec, map(part, range(len(spec))))
    name = ".".join(map(str, path[1:]))
    try:
        if isinstance(spec, tf.TensorSpec):
            return _dense(values, spec.shape[1:], spec.dtype, fill.get(name))
        return _ragged(values, spec, fill.get(name))
    except _Null:
        raise ConfigError(
            f"{named(path)} has a null, which a tensor of {spec.dtype.name} cannot hold. "
            f"Give a value for it, as in fill={{{name!r}: ...}}, or leave such rows out."
        ) from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ConfigError(
            f"{named(path)} does not fit {spec} ({error}). "
            "Make the records alike with `map`, or give an element_spec that fits them all."
        ) from None


def check_all_kept(values: list[Any], spec: Any, path: FieldPath) -> None:
    """Refuses a field that an inferred spec lacks, since the records it came from lacked it."""
    if not isinstance(spec, Mapping | tuple):
        return
    keys = spec.keys() if isinstance(spec, Mapping) else range(len(spec))
    for value in values:
        if isinstance(value, list) and isinstance(spec, Mapping):  # of structs
            check_all_kept(value, spec, path)
        elif isinstance(value, Mapping | tuple) and len(value) > len(spec):
            found = value if isinstance(value, Mapping) else range(len(value))
            extra = next(key for key in found if key not in keys)
            raise ConfigError(
                f"Only some records have {named((*path, extra))}. Make them alike with `map`, or "
                "give an element_spec of the fields to keep."
            )
    for key in keys:
        if isinstance(spec[key], Mapping | tuple):
            check_all_kept(field_of(values, key, path), spec[key], (*path, key))


def field_of(values: list[Any], key: Any, path: FieldPath) -> list[Any]:
    """Takes one field of each value. A list of structs gives a list of fields."""

    def part(value: Any) -> Any:
        if isinstance(value, list) and isinstance(key, str):
            return [part(item) for item in value]
        if isinstance(value, Object):
            return getattr(value, key)
        return None if value is None else value[key]

    try:
        return [part(value) for value in values]
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"A record lacks {named((*path, key))}.") from None


def tuple_like(model: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def named(path: FieldPath) -> str:
    return f"{path[0]}[i]" + "".join(f"[{key!r}]" for key in path[1:])


class _Null(Exception):
    """A null for which there is no value."""


def _ragged(values: list[Any], spec: tf.RaggedTensorSpec, fill: Any) -> tf.RaggedTensor:
    lengths, items = [], values
    for _ in range(spec.ragged_rank):
        if fill is None and any(row is None for row in items):
            raise _Null
        rows = [(fill if isinstance(fill, list) else ()) if row is None else row for row in items]
        lengths.append(np.array([len(row) for row in rows], spec.row_splits_dtype.as_numpy_dtype))
        arrays = len(rows) and all(isinstance(row, np.ndarray) for row in rows)
        alike = arrays and len({np.shape(row)[1:] for row in rows}) == 1
        items = np.concatenate(rows) if alike else [*itertools.chain(*rows)]  # type: ignore[assignment]
    flat = _dense(items, spec.shape[spec.ragged_rank + 1 :], spec.dtype, fill)
    return tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)


def _dense(values: Any, shape: tf.TensorShape, dtype: tf.DType, fill: Any) -> np.ndarray:
    sizes = [size or 0 for size in shape]
    if not len(values):
        return np.empty([0, *sizes], dtype.as_numpy_dtype)

    def plain(value: Any, depth: int) -> Any:
        if value is None:
            if fill is None:
                raise _Null
            return np.full(sizes[depth:], fill, object).tolist()
        if isinstance(value, list):
            return [plain(item, depth + 1) for item in value]
        return _number(value)

    # NumPy's own string types would drop a record's trailing zero bytes.
    kind = object if dtype == tf.string else None
    whole = isinstance(values, np.ndarray) or all(value is not None for value in values)
    array = np.asarray(values, kind) if whole else None
    if array is None or array.dtype == object:
        array = np.asarray([plain(value, 0) for value in values], kind)
    if not shape.is_compatible_with(array.shape[1:]):
        raise ValueError(f"it has the shape {array.shape[1:]}")
    if dtype == tf.string:
        if not all(isinstance(item, bytes | str) for item in array.flat):
            raise ValueError("it is neither text nor bytes, or its shape varies")
        return array
    if array.dtype.kind in "mM":
        if fill is None and np.isnat(array).any():
            raise _Null
        array = np.where(np.isnat(array), fill or 0, array.view(np.int64))
    elif array.dtype.kind == "f" and dtype == tf.uint64:  # NumPy's type for 1 next to 2**63
        array = np.asarray([plain(value, 0) for value in values], object)
    with np.errstate(over="raise"):  # or 1e300 would be an infinite float32
        converted: np.ndarray = array.astype(dtype.as_numpy_dtype, copy=False)
    exact = dtype.is_integer or dtype.is_bool
    if exact and converted is not array and (converted != array).any():
        raise ValueError(f"it has values that {dtype.name} cannot hold")
    return converted


def _number(value: Any) -> Any:
    """Converts dates to days since 1970, and other times to microseconds."""
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # of pandas
        raise ValueError("it has nanoseconds, and the tensor counts microseconds")
    if isinstance(value, datetime.datetime):
        epoch = _EPOCH.replace(tzinfo=datetime.UTC) if value.tzinfo else _EPOCH
        return (value - epoch) // _MICROSECOND
    if isinstance(value, datetime.date):
        return (value - _EPOCH.date()).days
    if isinstance(value, datetime.time):
        return _number(datetime.datetime.combine(_EPOCH, value))
    return value // _MICROSECOND if isinstance(value, datetime.timedelta) else value
