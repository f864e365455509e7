"""Limits the file descriptors that a batch holds on its way from a worker.

torch moves each tensor to shared memory, which costs a descriptor for as long as the tensor lives.
A batch of a few hundred tensors would exhaust them, so only a few large ones go that way, and the
rest are copied through the workers' pipe.
"""

import operator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

_MOST_SHARED: Final = 8  # tensors of a batch: 32 workers' batches then fit in 1,024 descriptors
_LEAST_SHARED_BYTES: Final = 64 << 10  # less is copied sooner than a descriptor is passed

_shared = 0  # in the batch that is being pickled; one thread of a worker pickles them in turn


def for_sending(batch: Any) -> Any:
    """Wraps a worker's batch in an object that unpickles as the batch itself."""
    if torch.utils.data.get_worker_info() is None:
        return batch
    ForkingPickler.register(torch.Tensor, _reduce)
    return _Sent(batch)


class _Sent:
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        global _shared
        _shared = 0
        return operator.getitem, ([self._batch], 0)


def _reduce(tensor: torch.Tensor) -> Any:
    global _shared
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if plain and not (tensor.is_nested or tensor.is_quantized) and tensor.numel():
        if tensor.nbytes < _LEAST_SHARED_BYTES or _shared == _MOST_SHARED:
            flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
            return _rebuild, (flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))
        _shared += 1
    return reduce_tensor(tensor)  # type: ignore[no-untyped-call]


def _rebuild(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor
