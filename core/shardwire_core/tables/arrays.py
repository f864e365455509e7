"""Takes nested Arrow arrays apart, and puts them together in another form.

Arrow's own casts lack many of these steps, such as from null inside a list, and expand every
dictionary that they meet.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.tables.types import members_of, with_members


def storage_of(array: pa.Array) -> pa.Array:
    return storage_of(array.storage) if isinstance(array, pa.ExtensionArray) else array


def parts_of(array: pa.Array) -> tuple[Ints | None, list[pa.Array]]:
    """Returns the borders of the rows of a list or map, and an array for each member."""
    array = storage_of(array)
    type = array.type
    if pa.types.is_struct(type):
        return None, [array.field(at) for at in range(type.num_fields)]
    if not type.num_fields:
        return None, []
    if isinstance(type, pa.ListViewType | pa.LargeListViewType):
        starts, lengths = (
            each.to_numpy().astype(np.int64) for each in (array.offsets, array.sizes)
        )
        borders = starts_of(lengths) + starts[:1].sum()
        if not np.array_equal(borders[:-1], starts):  # as they are when read from Parquet
            raise ValueError("the views of a list do not follow one another")
    elif pa.types.is_fixed_size_list(type):
        borders = np.arange(array.offset, array.offset + len(array) + 1) * type.list_size
    else:  # an empty array need not have offsets
        borders = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    items = array.values[borders[0] : borders[-1]]
    return borders - borders[0], parts_of(items)[1] if pa.types.is_map(type) else [items]


def leaves_of(array: pa.Array) -> Iterator[pa.Array]:
    """Yields the arrays inside that are not nested, in the order of Parquet's columns."""
    if not (parts := parts_of(array)[1]):
        yield storage_of(array)
    for part in parts:
        yield from leaves_of(part)


def with_leaves(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies `change` to each leaf of an array, and drops its extension types."""
    array = storage_of(array)
    borders, parts = parts_of(array)
    if not parts:
        return change(array)
    return _joined(array, array.type, borders, [with_leaves(part, change) for part in parts])


def conformed(array: pa.Array, type: pa.DataType, expand: bool = True) -> pa.Array:
    """Converts values to a type that was united with theirs. Dictionaries stay unless `expand`."""
    if array.type == type:
        return array
    array = storage_of(array)
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), type)
    if isinstance(type, pa.BaseExtensionType):
        storage = conformed(array, type.storage_type, expand)
        return type.wrap_array(storage) if storage.type == type.storage_type else storage
    if pa.types.is_dictionary(array.type):
        values = conformed(array.dictionary, type)
        if expand:
            return values.take(array.indices)
        return pa.DictionaryArray.from_arrays(array.indices, values)
    borders, parts = parts_of(array)
    if not parts:
        return array.cast(type)
    members, names = members_of(type), [member.name for member in members_of(array.type)]
    if pa.types.is_struct(type) and names != [member.name for member in members]:
        parts = [parts[names.index(member.name)] for member in members]
    parts = [conformed(p, member.type, expand) for p, member in zip(parts, members, strict=True)]
    return _joined(array, type, borders, parts)


def conformed_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = [conformed(batch.column(field.name), field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _joined(
    array: pa.Array, kind: pa.DataType, borders: Ints | None, parts: Sequence[pa.Array]
) -> pa.Array:
    """Builds a struct, list or map like `kind` that holds `parts`, and is null where `array` is."""
    members = zip(members_of(kind), parts, strict=True)
    type = with_members(kind, [m.with_type(part.type).with_nullable(True) for m, part in members])
    buffers = [array.is_valid().buffers()[1] if array.null_count else None]
    if borders is not None and not pa.types.is_fixed_size_list(type):
        width = pa.int64() if pa.types.is_large_list(type) else pa.int32()
        buffers.append(pa.array(borders, width).buffers()[1])
    if pa.types.is_map(type):
        parts = [pa.StructArray.from_arrays(parts, fields=members_of(type))]
    return pa.Array.from_buffers(type, len(array), buffers, children=parts)
