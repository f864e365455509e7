"""Batches the columns of rows: a tensor where one holds the values exactly, and else a list."""

import datetime
import decimal
import uuid
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shardwire_protos.errors import ConfigError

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
    """One column's batch. Rows themselves are a column of dicts."""
    types = set(map(type, values))
    if any(issubclass(each, _LISTED) for each in types):
        return values
    if types == {dict}:
        return {
            key: collate_column([value[key] for value in values]) for key in shared_keys(values)
        }
    if types == {np.ndarray}:
        return _collate_arrays(values)
    if types == {list} or types <= _NUMBERS.keys():
        return _collate_numbers(values)
    return default_collate(values)


def shared_keys(rows: list[dict[Any, Any]]) -> list[Any]:
    """The keys of the rows, which must all have the same, or the first row would decide."""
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
        return _tensor(np.stack(arrays))
    return [_tensor(array.copy()) for array in arrays]


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))


def _collate_numbers(values: list[Any]) -> Any:
    """Numbers, or lists of them nested to any depth."""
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
        return torch.from_numpy(np.array(items, _NUMBERS[widest]).reshape(shape))
    except OverflowError:
        return values
