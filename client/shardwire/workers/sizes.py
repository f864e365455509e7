"""Estimates the memory that a batch holds, whatever a user's functions have made it of."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_OBJECT_BYTES = 64  # a header, and a slot in its container
_SCALARS = frozenset({int, float, bool, type(None)})
_TEXTS = frozenset({bytes, str, bytearray})


def size_of(batch: Any) -> int:
    size, seen, waiting = 0, set(), [batch]
    while waiting:
        value = waiting.pop()
        size += _OBJECT_BYTES
        if (kind := type(value)) in _TEXTS:
            size += len(value)
        elif kind not in _SCALARS and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | set):
                waiting += value
            elif isinstance(value, Mapping):
                waiting += value.values()
            elif (own := _own_bytes(value)) is not None:
                size += own
            elif not (callable(value) or isinstance(value, ModuleType)):
                size += sys.getsizeof(value)
                waiting += getattr(value, "__dict__", {}).values()
                waiting += (getattr(value, name, None) for name in getattr(kind, "__slots__", ()))
    return size


def _own_bytes(value: Any) -> int | None:
    """The size of an array, a tensor or a PIL image."""
    try:
        if hasattr(value, "getbands"):
            return int(value.width * value.height * len(value.getbands()))
        return int(value.nbytes)
    except Exception:  # a sparse tensor raises RuntimeError
        return None
