"""Pickles a batch with its large arrays and tensors left out, so that they need not be copied.

`pickle.loads(stream, buffers=buffers)` gives the batch back, writable if the buffers are.
"""

import copyreg
import io
import pickle
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwire_core.arrays import Bytes

if TYPE_CHECKING:
    import torch

ALIGNMENT = 64  # as torch's own memory has


def pickled(batch: Any, least: int, pickler: Any = pickle.Pickler) -> list[memoryview]:
    """Returns the buffers that have `least` bytes or more, and last the stream."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= least:
            buffers.append(raw)
        return raw.nbytes < least

    usual = copyreg.dispatch_table if pickler is pickle.Pickler else pickler.dispatch_table
    writer = pickler.__new__(pickler)  # a subclass with a table reads it only in __init__
    writer.dispatch_table = {**usual, np.ndarray: _reduce_array}
    if tensor := getattr(sys.modules.get("torch"), "Tensor", None):
        writer.dispatch_table[tensor] = _reduce_tensor
    writer.__init__(stream, 5, buffer_callback=is_small)
    writer.dump(batch)
    return [*buffers, stream.getbuffer()]


def is_plain(tensor: "torch.Tensor") -> bool:
    import torch

    odd = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not odd and tensor.numel() > 0


def _reduce_tensor(tensor: "torch.Tensor") -> Any:
    import torch

    if not is_plain(tensor):
        return tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
    dense = tensor.resolve_conj().resolve_neg()
    if not dense.is_contiguous():
        # A copy has no gaps, and keeps the order of the dimensions, as for channels_last.
        dense = dense.clone()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
    return _tensor, (pickle.PickleBuffer(data), dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(data: Any, dtype: "torch.dtype", shape: Any, strides: Any) -> "torch.Tensor":
    import torch

    data = _aligned(data) if isinstance(data, bytearray) else data
    flat = torch.frombuffer(data, dtype=dtype)
    storage: Any = flat.untyped_storage()
    # A queue moves a storage to shared memory, on its own thread, and would free this under a
    # running operation or a NumPy view.
    storage._first_memory = data
    return flat.set_(storage, 0, shape, strides)


def _aligned(data: bytearray) -> Bytes:
    """Copies without torch, which would start a team of threads for each thread that receives."""
    room = np.empty(len(data) + ALIGNMENT, np.uint8)
    start = -room.__array_interface__["data"][0] % ALIGNMENT
    room.data[start : start + len(data)] = data
    return room[start : start + len(data)]


def _reduce_array(array: np.ndarray) -> Any:
    return (array if array.flags.writeable else array.copy()).__reduce_ex__(5)
