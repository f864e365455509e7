"""Packs a worker's batch for the trainer: a pickle, with its large arrays and tensors in slabs.

In a worker, collation stacks straight into a slab, so the usual batch is never copied.
"""

import math
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from shardwire.workers.pickling import is_plain, pickled
from shardwire.workers.slabs import LEAST_SHARED_BYTES, Borrower, Lender, Part
from shardwire_core.arrays import Bytes

_lenders: dict[tuple[int, int], Lender] = {}  # by process and thread


def collate_into(lender: Lender) -> None:
    """Makes this thread's collations use `lender`. torch's own makes new shared memory."""
    _lenders[os.getpid(), threading.get_ident()] = lender
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stack_tensors


def stack(arrays: Sequence[np.ndarray], dtype: Any = None) -> np.ndarray:
    """Stacks arrays of one shape as NumPy does, but in a worker into a slab."""
    dtype = np.dtype(dtype or np.result_type(*{array.dtype for array in arrays}))
    shape = len(arrays), *arrays[0].shape
    if dtype.hasobject or (memory := _lease(math.prod(shape) * dtype.itemsize)) is None:
        return np.stack(arrays, dtype=dtype)
    out: np.ndarray = memory.view(dtype).reshape(shape)
    np.stack(arrays, out=out)
    return out


def pack(batch: Any, lender: Lender) -> tuple[list[Part], int]:
    """Returns what to send for a batch, and its size."""
    buffers = pickled(batch, LEAST_SHARED_BYTES)
    return lender.place(buffers), sum(map(len, buffers))


def unpack(parts: list[Part], borrower: Borrower) -> Any:
    *buffers, stream = borrower.buffers(parts)
    return pickle.loads(stream, buffers=buffers)


def _lease(size: int) -> Bytes | None:
    lender = _lenders.get((os.getpid(), threading.get_ident())) if _lenders else None
    return lender.lease(size) if lender else None


def _stack_tensors(tensors: Sequence[torch.Tensor], **options: Any) -> Any:
    first = tensors[0]
    if first.is_nested or first.layout != torch.strided:
        return collate_tensor_fn(tensors, **options)
    alike = all(type(each) is torch.Tensor and each.dtype == first.dtype for each in tensors)
    if alike and is_plain(first) and (memory := _lease(len(tensors) * first.nbytes)) is not None:
        out = torch.frombuffer(memory, dtype=first.dtype).view(len(tensors), *first.shape)
        return torch.stack(tuple(tensors), out=out)
    return torch.stack(tuple(tensors))
