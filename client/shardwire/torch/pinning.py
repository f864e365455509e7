"""Pins batches for the accelerator, and keeps background threads from crowding the cores."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from shardwire_core.native import _loops


def pinner() -> Callable[[Any], Any] | None:
    """Returns a function for any thread that pins for this thread's device, if there is one."""
    if hasattr(torch, "accelerator"):  # from torch 2.6
        found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        kind = found.type if found else None
    else:
        kind = "cuda" if torch.cuda.is_available() else None
    if kind in (None, "mps"):
        warnings.warn("'pin_memory' has no effect without an accelerator that pins.", stacklevel=2)
        return None
    devices = getattr(torch, str(kind))
    device, trainer = devices.current_device(), threading.get_ident()

    def pin(batch: Any) -> Any:
        if threading.get_ident() != trainer:
            devices.set_device(device)  # or every rank would take memory on the first
            use_one_core()
        return pin_memory(batch)  # type: ignore[no-untyped-call]

    return pin


def use_one_core() -> None:
    """Keeps this thread's torch operations on it. `set_num_threads` would affect others too."""
    if torch.get_num_threads() > 1:
        _loops.use_one_openmp_thread(os.fsencode(torch._C.__file__))
