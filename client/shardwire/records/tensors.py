"""Gives the cells of tensor columns their shape, as NumPy arrays."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from shardwire.records.cells import TensorList
from shardwire_core.errors import CorruptDataError
from shardwire_core.tables.arrays import parts_of, storage_of
from shardwire_core.tables.tensors import Tensor, tensor_of
from shardwire_core.tables.types import fields_in, members_of


def has_tensors(field: pa.Field) -> bool:
    """Says whether a field holds tensors at any depth. Raises ValueError for an unsound shape."""
    return bool([inner for inner in fields_in(field) if tensor_of(inner)])


def item_type(tensor: pa.DataType) -> pa.DataType:
    """Returns the type of the numbers in a tensor."""
    members = members_of(tensor)
    if not members:
        return tensor
    return item_type(next((each for each in members if each.name == "data"), members[0]).type)


def shaped_values(field: pa.Field, array: pa.Array, lists: bool = False) -> list[Any]:
    """Lists the values, with an array for each tensor inside, or with `lists` nested lists."""
    if not has_tensors(field):
        return list(array.to_pylist())
    array, values = storage_of(array), list[Any]()
    valid = array.is_valid().to_pylist()
    if tensor := tensor_of(field):
        try:
            found = iter(_tensors(tensor, array.drop_null(), lists))
            return [next(found) if each else None for each in valid]
        except (ValueError, LookupError, TypeError):
            raise CorruptDataError(
                f"A tensor in {field.name!r} does not have the shape {tensor.shape} of its type."
            ) from None
    members, (borders, parts) = members_of(array.type), parts_of(array)
    inner = zip(members_of(field.type), parts, strict=True)
    items: list[Any] = list(zip(*(shaped_values(*each, lists) for each in inner), strict=True))
    if borders is None:
        values = [{m.name: value for m, value in zip(members, row, strict=True)} for row in items]
    elif pa.types.is_map(array.type):
        values = [items[start:end] for start, end in itertools.pairwise(borders)]
    else:
        items = [item for (item,) in items]
        values = [TensorList(items[start:end]) for start, end in itertools.pairwise(borders)]
    return [value if each else None for value, each in zip(values, valid, strict=True)]


def _tensors(tensor: Tensor, array: pa.Array, lists: bool) -> list[Any]:
    """Makes an array of each tensor, but nested lists of one that has nulls or holds no numbers."""
    shapes: list[Any] = [[-1 if size is None else size for size in tensor.stored]] * len(array)
    if pa.types.is_struct(array.type):
        shapes, array = array.field("shape").to_pylist(), array.field("data")
    borders = np.arange(len(array) + 1)
    for depth in itertools.count():
        inner, parts = parts_of(array)
        if inner is None:
            break
        # Hugging Face nests a list for each axis.
        if depth and (np.diff(inner) != tensor.stored[depth]).any():
            raise ValueError
        borders, array = inner[borders], parts[0]
    kinds, type = pa.types, array.type
    numbers = kinds.is_integer(type) or kinds.is_floating(type) or kinds.is_boolean(type)
    found = []
    for shape, (start, end) in zip(shapes, itertools.pairwise(borders), strict=True):
        items = array[start:end]
        exact = numbers and not items.null_count
        flat = (
            items.to_numpy(zero_copy_only=False) if exact else np.array(items.to_pylist(), object)
        )
        shaped = flat.reshape(shape).transpose(tensor.order)
        found.append(shaped.copy() if exact and not lists else shaped.tolist())
    return found
