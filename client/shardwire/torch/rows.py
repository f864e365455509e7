"""Batches the columns of rows: a tensor where one holds the values exactly, and else a list."""

import datetime
import decimal
import uuid
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shardwire.records.cells import TensorList
from shardwire.torch.sharing import stack
from shardwire_core.errors import ConfigError

# What a table's cell may be, and a tensor cannot.
_LISTED = (
    type(None),
    str,
    bytes,
    decimal.Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    np.datetime64,
    np.timedelta64,
    uuid.UUID,
)
_NUMBERS: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.float64}


def collate_column(values: list[Any]) -> Any:
    """Batches one column. Rows themselves are a column of dicts."""
    types = set(map(type, values))
    if any(issubclass(each, _LISTED) for each in types):
        return values
    if types == {dict}:
        return {
            key: collate_column([value[key] for value in values]) for key in shared_keys(values)
        }
    if types == {np.ndarray}:
        return _collate_arrays(values)
    if types == {np.uint64}:  # which torch takes only in an array
        return _tensor(np.array(values))
    if types == {TensorList}:
        return _collate_tensor_lists(values)
    if types == {list} or types <= _NUMBERS.keys():
        return _collate_numbers(values)
    if types == {np.ndarray, list}:  # a table's tensor that has a null is nested lists
        return values
    if len(types) > 1 and all(issubclass(each, int | float | np.number) for each in types):
        # Torch would cast them to the type of the first, or to float32.
        return _collate_numbers([v.item() if isinstance(v, np.number) else v for v in values])
    return default_collate(values)


def shared_keys(rows: list[dict[Any, Any]]) -> list[Any]:
    """Returns the rows' keys, and refuses rows that differ: the first would decide."""
    for row in rows:
        if row.keys() != rows[0].keys():
            differing = ", ".join(sorted(map(repr, row.keys() ^ rows[0].keys())))
            raise ConfigError(
                f"Only some records of this batch have {differing}; give them all the same keys "
                "with the option `columns` or with map, or pass a collate_fn."
            )
    return list(rows[0])


def _collate_arrays(arrays: list[np.ndarray]) -> Any:
    if any(array.dtype.kind not in "biufc" for array in arrays):
        return arrays
    if len({array.shape for array in arrays}) == 1:
        stacked = stack(arrays)
        if all(map(_holds, stacked, arrays)):
            return _tensor(stacked)
    return [_tensor(array.copy()) for array in arrays]


def _holds(promoted: np.ndarray, array: np.ndarray) -> bool:
    """Checks that no value was rounded, as when NumPy promotes large integers to float64."""
    if array.dtype.kind not in "iu" or promoted.dtype.kind in "iu":
        return True
    return bool(promoted.tolist() == array.tolist())


def _collate_tensor_lists(values: list[Any]) -> Any:
    items = [item for value in values for item in value]
    alike = len(set(map(len, values))) == 1 and set(map(type, items)) == {np.ndarray}
    if alike and isinstance(stacked := _collate_arrays(items), torch.Tensor):
        return stacked.reshape(len(values), len(values[0]), *stacked.shape[1:])
    return list(map(list, values))


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


def _collate_numbers(values: list[Any]) -> Any:
    """Batches numbers, or lists of them nested to any depth."""
    shape, items = [len(values)], values
    while (types := set(map(type, items))) == {list}:
        if len(set(map(len, items))) > 1:
            return values
        shape.append(len(items[0]))
        items = [item for each in items for item in each]
    if types and all(issubclass(each, torch.Tensor | np.ndarray | np.number) for each in types):
        return default_collate(values)  # no table has these, so they are as in torch
    if not types or not types <= _NUMBERS.keys():
        return values
    widest = next(each for each in (float, int, bool) if each in types)
    try:
        array: np.ndarray = np.array(items, _NUMBERS[widest])
    except OverflowError:
        return values
    if {int, float} <= types and any(type(item) is int and float(item) != item for item in items):
        return values
    return torch.from_numpy(array.reshape(shape))
