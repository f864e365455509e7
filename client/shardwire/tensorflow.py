"""A plan's batches as a `tf.data.Dataset`.

The element spec is settled first: from a table's schema, from a few records, or by the caller. Each
batch is then built by walking that spec, so a record that does not fit is an error with a name.
"""

import datetime
import decimal
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from reprlib import repr as brief
from typing import Any

import numpy as np

from shardwire.composed import Joined, Picked
from shardwire.decoding.objects import Object
from shardwire.plan import Plan
from shardwire.source import Source
from shardwire.stream import DEFAULT_MAX_BYTES
from shardwire.view import DatasetView, View
from shardwire_protos.errors import ConfigError
from shardwire_protos.extras import require
from shardwire_protos.indices import Indices

require("tensorflow")

import tensorflow as tf  # noqa: E402

__all__ = ["dataset"]

_SAMPLE_RECORDS = 32  # enough to notice most shapes that vary, and still one fetch
_READY_BATCHES = 2  # converted while the trainer works; the stream's own read-ahead is longer
_OBJECT_FIELDS = ("bucket", "key", "data")
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
# The first match counts: a bool is an int, and a datetime is a date.
_PYTHON_TYPES = (
    (bool, tf.bool),
    (int | datetime.datetime | datetime.time | datetime.timedelta, tf.int64),
    (datetime.date, tf.int32),
    (float, tf.float32),
    (decimal.Decimal, tf.float64),
    (bytes | str, tf.string),
)

Shape = Sequence[int | None]


def dataset(
    source: Source,
    plan: Iterable[Indices],
    *,
    element_spec: Any = None,
    fill: Mapping[str, Any] | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> tf.data.Dataset:
    """Tensors for each batch of `plan`, fetched ahead. Every pass goes through the whole plan.

        pairs = source.map(lambda row: (row["image"], row["digit"]))
        model.fit(shardwire.tensorflow.dataset(pairs, shardwire.Plan(pairs, batch_size=256)))

    `element_spec` describes a batch, in place of what is inferred. `fill` gives, by column, the
    value that stands for a null.
    """
    _check(source, plan)
    spec = _spec_of(source) if element_spec is None else element_spec
    for leaf in tf.nest.flatten(spec):
        if not isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec) or not leaf.shape.rank:
            raise ConfigError(
                "element_spec takes a tf.TensorSpec or tf.RaggedTensorSpec for each part of a "
                f"batch, with the batch as its first dimension, not {leaf!r}."
            )

    def batches() -> Iterator[Any]:
        with source.stream(plan, max_bytes) as stream:
            for records in stream:
                yield _batch(records, spec, fill or {}, (source.name,))

    result = tf.data.Dataset.from_generator(batches, output_signature=spec)
    if isinstance(plan, Plan) and plan.num_batches is None:
        result = result.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    elif isinstance(plan, Sized):
        result = result.apply(tf.data.experimental.assert_cardinality(len(plan)))
    return result.prefetch(_READY_BATCHES)


def _check(source: object, plan: object) -> None:
    if not isinstance(source, Source):
        raise ConfigError(
            f"A source from shardwire.connect or shardwire.open is needed, not {brief(source)}."
        )
    if isinstance(plan, Iterator) or not isinstance(plan, Iterable):
        raise ConfigError(
            "A shardwire.Plan, or other batches of indices that can be iterated more than once, "
            f"is needed, not {brief(plan)}."
        )
    if isinstance(plan, Plan) and plan.length != len(source):
        raise ConfigError(
            f"The plan is for {plan.length:,} records, but {source.name!r} has {len(source):,}; "
            "make the plan from this source."
        )


def _spec_of(source: Source) -> Any:
    stored = _stored(source._view)
    formats = {view.description.format for view in stored or ()}
    if formats == {"bagz"}:
        return _leaf([], tf.string)
    if formats == {"objects"}:
        return {name: _leaf([], tf.string) for name in _OBJECT_FIELDS}
    path = (source.name,)
    if stored and formats <= {"carbon", "parquet"}:
        return _table_spec(source, stored[0].decoder)
    spec = _inferred(_sample(source), path)
    if formats == {"tokens"}:  # documents, even if those of the sample are equally long
        return {name: _leaf([None], leaf.dtype) for name, leaf in spec.items()}
    return spec


def _stored(view: View) -> list[DatasetView] | None:
    """The datasets that a view reads, if it hands their records on as they are."""
    if isinstance(view, DatasetView):
        return [view]
    if isinstance(view, Picked):
        return _stored(view._parent)
    if isinstance(view, Joined):
        parts = [_stored(part) for part in view._parents]
        return [each for part in parts for each in part or ()] if all(parts) else None
    return None


def _sample(source: Source) -> list[Any]:
    return source.get_batch(range(min(len(source), _SAMPLE_RECORDS)))


def _table_spec(source: Source, decoder: Any) -> dict[str, Any]:
    spec, sample = {}, _sample(source) if decoder.codecs else []
    for column in decoder.schema:
        path, codec = (source.name, column.name), decoder.codecs.get(column.name)
        if codec is None or (codec.name == "scalar" and not codec.dtype):
            spec[column.name] = _column_spec(column.type, [], path)
        elif codec.dtype and codec.shape is not None:
            spec[column.name] = _leaf(codec.shape, _dtype_of(np.empty(0, codec.dtype), path))
        else:
            spec[column.name] = _inferred([row[column.name] for row in sample], path)
    return spec


def _column_spec(type: Any, shape: Shape, path: tuple[Any, ...]) -> Any:
    import pyarrow as pa

    kinds = pa.types
    if kinds.is_dictionary(type):
        return _column_spec(type.value_type, shape, path)
    if kinds.is_struct(type):
        return {each.name: _column_spec(each.type, shape, (*path, each.name)) for each in type}
    if kinds.is_list(type) or kinds.is_large_list(type) or kinds.is_fixed_size_list(type):
        return _column_spec(type.value_type, [*shape, getattr(type, "list_size", None)], path)
    if kinds.is_integer(type) or kinds.is_floating(type) or kinds.is_boolean(type):
        return _leaf(shape, tf.as_dtype(pa.array([], type).to_numpy(zero_copy_only=False).dtype))
    if kinds.is_decimal(type) or kinds.is_null(type):
        return _leaf(shape, tf.float64)
    if kinds.is_date(type):
        return _leaf(shape, tf.int32)
    if kinds.is_timestamp(type) or kinds.is_time(type) or kinds.is_duration(type):
        return _leaf(shape, tf.int64)
    text = (pa.string(), pa.large_string(), pa.string_view())
    binary = (pa.binary(), pa.large_binary(), pa.binary_view())
    if type in text + binary or kinds.is_fixed_size_binary(type):
        return _leaf(shape, tf.string)
    raise ConfigError(
        f"{_named(path)} is {type}, which no tensor holds. "
        "Leave it out with `columns`, or convert it with `map`."
    )


def _inferred(values: list[Any], path: tuple[Any, ...], shape: Shape = ()) -> Any:
    values = [value for value in values if value is not None]
    if not values:
        raise ConfigError(
            f"The first records have no value of {_named(path)} to tell its type by. "
            "Give element_spec."
        )
    first = values[0]
    if isinstance(first, Object):
        return {name: _leaf(shape, tf.string) for name in _OBJECT_FIELDS}
    if isinstance(first, Mapping):
        return {key: _inferred(_parts(values, key, path), (*path, key), shape) for key in first}
    if isinstance(first, tuple):
        parts = (_inferred(_parts(values, i, path), (*path, i), shape) for i in range(len(first)))
        return _like(first, parts)
    if all(isinstance(value, list) for value in values):
        items = list(itertools.chain.from_iterable(values))
        return _inferred(items, path, [*shape, _common(map(len, values))])
    dtypes = {_dtype_of(value, path) for value in values}
    shapes = [np.shape(value) for value in values]
    if dtypes == {tf.int64, tf.float32}:  # Python's 1 and 1.5
        dtypes = {tf.float32}
    if len(dtypes) > 1 or len(set(map(len, shapes))) > 1:
        raise ConfigError(
            f"{_named(path)} changes its type or its number of dimensions from record to record. "
            "Make them alike with `map`."
        )
    return _leaf([*shape, *map(_common, zip(*shapes, strict=True))], dtypes.pop())


def _dtype_of(value: Any, path: tuple[Any, ...]) -> tf.DType:
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        dtype = np.asarray(value).dtype
        if dtype.kind in "biufc":
            return tf.as_dtype(dtype.newbyteorder("="))
        return tf.int64 if dtype.kind in "mM" else tf.string
    for python_type, tensor_type in _PYTHON_TYPES:
        if isinstance(value, python_type):
            return tensor_type
    raise ConfigError(
        f"{_named(path)} is a {type(value).__name__}, which no tensor holds. Convert it with `map`."
    )


def _common(sizes: Iterable[int]) -> int | None:
    distinct = set(sizes)
    return distinct.pop() if len(distinct) == 1 else None


def _leaf(shape: Shape, dtype: tf.DType) -> Any:
    """The spec of a batch of values of that shape: ragged up to the last size that varies."""
    ragged = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
    if not ragged:
        return tf.TensorSpec([None, *shape], dtype)
    return tf.RaggedTensorSpec([None] * (ragged + 1) + list(shape[ragged:]), dtype, ragged)


def _batch(values: list[Any], spec: Any, fill: Mapping[str, Any], path: tuple[Any, ...]) -> Any:
    def part(key: Any) -> Any:
        return _batch(_parts(values, key, path), spec[key], fill, (*path, key))

    if isinstance(spec, Mapping):
        return {key: part(key) for key in spec}
    if isinstance(spec, tuple | list):
        return _like(spec, map(part, range(len(spec))))
    name = ".".join(map(str, path[1:]))
    try:
        if isinstance(spec, tf.TensorSpec):
            return _dense(values, spec.shape[1:], spec.dtype, fill.get(name))
        return _ragged(values, spec, fill.get(name))
    except _Null:
        raise ConfigError(
            f"{_named(path)} has a null, which a tensor of {spec.dtype.name} cannot hold. "
            f"Give a value for it, as in fill={{{name!r}: ...}}, or leave such rows out."
        ) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"{_named(path)} does not fit {spec} ({error}). "
            "Make the records alike with `map`, or give an element_spec that fits them all."
        ) from None


def _parts(values: list[Any], key: Any, path: tuple[Any, ...]) -> list[Any]:
    """That field of each value. A list of structs gives a list of fields."""

    def part(value: Any) -> Any:
        if isinstance(value, list) and isinstance(key, str):
            return [part(item) for item in value]
        if isinstance(value, Object):
            return getattr(value, key)
        return None if value is None else value[key]

    try:
        return [part(value) for value in values]
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"A record lacks {_named((*path, key))}.") from None


class _Null(Exception):
    """A null for which there is no value."""


def _ragged(values: list[Any], spec: tf.RaggedTensorSpec, fill: Any) -> tf.RaggedTensor:
    lengths, items = [], values
    for _ in range(spec.ragged_rank):
        rows = [() if row is None else row for row in items]
        lengths.append(np.array([len(row) for row in rows], spec.row_splits_dtype.as_numpy_dtype))
        arrays = len(rows) and all(isinstance(row, np.ndarray) for row in rows)
        items = np.concatenate(rows) if arrays else [*itertools.chain(*rows)]  # type: ignore[assignment]
    flat = _dense(items, spec.shape[spec.ragged_rank + 1 :], spec.dtype, fill)
    return tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)


def _dense(values: Any, shape: tf.TensorShape, dtype: tf.DType, fill: Any) -> np.ndarray:
    sizes = [size or 0 for size in shape]
    if not len(values):
        return np.empty([0, *sizes], dtype.as_numpy_dtype)
    if fill is None and dtype.is_floating:
        fill = math.nan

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
        array = array.view(np.int64)
    elif array.dtype.kind == "f" and dtype == tf.uint64:  # NumPy's type for 1 next to 2**63
        array = np.asarray([plain(value, 0) for value in values], object)
    converted: np.ndarray = array.astype(dtype.as_numpy_dtype, copy=False)
    exact = dtype.is_integer or dtype.is_bool
    if exact and converted is not array and (converted != array).any():
        raise ValueError(f"it has values that {dtype.name} cannot hold")
    return converted


def _number(value: Any) -> Any:
    """Dates as days since 1970, and other times as microseconds."""
    if isinstance(value, datetime.datetime):
        epoch = _EPOCH.replace(tzinfo=datetime.UTC) if value.tzinfo else _EPOCH
        return (value - epoch) // _MICROSECOND
    if isinstance(value, datetime.date):
        return (value - _EPOCH.date()).days
    if isinstance(value, datetime.time):
        return _number(datetime.datetime.combine(_EPOCH, value))
    return value // _MICROSECOND if isinstance(value, datetime.timedelta) else value


def _like(model: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def _named(path: tuple[Any, ...]) -> str:
    return f"{path[0]}[i]" + "".join(f"[{key!r}]" for key in path[1:])
