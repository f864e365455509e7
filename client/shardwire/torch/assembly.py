"""Collates a list of records into the batch that a trainer gets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils.collate import default_collate_fn_map

from shardwire.records.objects import Object
from shardwire.records.packs import IGNORED_LABEL, Bucket
from shardwire.torch.rows import collate_column, shared_keys
from shardwire.torch.sharing import stack
from shardwire.workers.tasks import Collate
from shardwire_core.errors import ConfigError

# Objects stay a list, as bytes do, however deep in a record. This is torch's way to add a type.
default_collate_fn_map[Object] = lambda objects, **_: list(objects)


def collate(records: list[Any]) -> Any:
    """Batches records, for a loader that has no `collate_fn`."""
    if type(records[0]) is bytes:  # as in torch, the first decides
        return records
    kinds = set(map(type, records))
    if any(issubclass(kind, Bucket) for kind in kinds):
        return collate_padded(only_bucket(records))
    if all(isinstance(record, dict) and _are_ids(record.get("input_ids")) for record in records):
        return _collate_tokens(records)
    if kinds == {dict}:
        return collate_column(records)
    return default_collate(records)


def collate_alone(function: Collate | None, records: list[Any]) -> Any:
    """Makes a batch of one record: a bucket, or what a map has made of one."""
    [record] = records
    if function:
        return function(record)
    if isinstance(record, list):
        return collate_padded(record)
    return default_convert(record)  # type: ignore[no-untyped-call]


def only_bucket(records: list[Any]) -> list[Any]:
    """Returns the records of a batch's one bucket. Several together would break its budget."""
    if len(records) > 1:
        raise ConfigError(
            f"Each record of a bucketed source is a whole batch, but this batch has {len(records)} "
            "of them. Set the loader's batch size to 1."
        )
    return list(records[0])


def collate_padded(records: list[Any]) -> Any:
    """Pads each array that is as long as its record's ids, and adds an `attention_mask`."""
    if not all(isinstance(record, Mapping) and "input_ids" in record for record in records):
        return collate(records)
    rows = [{"attention_mask": np.ones(len(r["input_ids"]), np.int64), **r} for r in records]
    if any("label_mask" in row for row in rows):
        rows = [{"label_mask": np.ones(len(row["input_ids"]), np.bool_), **row} for row in rows]
    lengths, batch = np.array([len(row["input_ids"]) for row in rows]), {}
    for key in shared_keys(rows):
        values = [row[key] for row in rows]
        flat = np.empty(0, object)
        if [isinstance(v, list | np.ndarray) and len(v) for v in values] == lengths.tolist():
            flat = np.concatenate([value for value in values if len(value)] or [lengths[:0]])
        if flat.ndim != 1 or flat.dtype.kind not in "biuf":
            batch[key] = collate_column(values)
            continue
        dtype = np.int64 if flat.dtype.kind in "iu" else flat.dtype
        padded = np.full((len(rows), lengths.max()), IGNORED_LABEL * (key == "labels"), dtype)
        padded[np.arange(lengths.max()) < lengths[:, None]] = flat
        batch[key] = torch.from_numpy(padded)
    return batch


def _are_ids(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def _collate_tokens(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Widens ids to int64: torch's embeddings and losses refuse the types that files hold."""
    lengths = {len(record["input_ids"]) for record in records}
    if len(lengths) > 1:
        raise ConfigError(
            f"This batch has documents of {min(lengths):,} to {max(lengths):,} tokens, but a "
            "tensor needs one length. Read source.packed, windows or bucketed, or pass a "
            "collate_fn that pads."
        )
    if any("label_mask" in record for record in records):  # a mix may have masks in only one part
        unmasked = {"label_mask": np.ones(lengths.pop(), np.bool_)}
        records = [record if "label_mask" in record else record | unmasked for record in records]
    keys = shared_keys(records)
    return {key: _collate_field(key, [record[key] for record in records]) for key in keys}


def _collate_field(key: str, values: list[Any]) -> Any:
    if key in ("input_ids", "labels", "position_ids") and all(map(_are_ids, values)):
        return torch.from_numpy(stack(values, np.int64))
    if key == "label_mask":
        return torch.from_numpy(np.stack(values))  # torch would warn of a read-only array
    return collate_column(values)
