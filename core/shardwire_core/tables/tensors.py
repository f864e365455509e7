"""Reads the shape of a tensor column from its type.

Ray's and Hugging Face's types exist only in a process that has imported those libraries. So that
all processes agree, a table has such a column in its storage type, with the shape as a mark in the
field's metadata. Arrow's `fixed_shape_tensor` exists everywhere, and stays.
"""

import json
import pickletools
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

MARK = b"shardwire.tensor"
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARIABLE, _ARROW_VARIABLE = (
    "ray.data.arrow_variable_shaped_tensor",
    "arrow.variable_shape_tensor",
)
_HUGGING_FACE = re.compile(r"datasets\.features(\.features)?\.Array\dDExtensionType")
_PERMUTATION = re.compile(r'permutation"?\s*[=:]\s*(\[[\d, ]*\])')
_MOST_AXES = 32  # of an array in NumPy 1


@dataclass(frozen=True)
class Tensor:
    """A tensor's shape. None is a size that varies. Its axis i is stored axis `order[i]`."""

    stored: tuple[int | None, ...]
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple(self.stored[axis] for axis in self.order)


def tensor_of(field: pa.Field) -> Tensor | None:
    """Returns the tensor that a field holds, if any. Raises ValueError for an unsound mark."""
    if isinstance(field.type, pa.FixedShapeTensorType):
        shape, order = field.type.shape, field.type.permutation
    elif mark := (field.metadata or {}).get(MARK):
        shape, order = json.loads(mark)
    else:
        return None
    axes = list(range(len(shape)))
    sizes = all(size is None or (type(size) is int and size >= 0) for size in shape)
    if not sizes or sorted(order or axes) != axes or len(axes) > _MOST_AXES:
        raise ValueError(f"the tensor {field.name!r} has an impossible shape")
    return Tensor(tuple(shape), tuple(order or axes))


def tensor_mark(field: pa.Field) -> bytes | None:
    """Returns the mark for a file's field, if not every process knows its tensor type."""
    type, metadata = field.type, field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    stored = metadata.get(b"ARROW:extension:metadata", b"")
    if isinstance(type, pa.BaseExtensionType):
        python = isinstance(type, pa.ExtensionType)
        stored = type.__arrow_ext_serialize__() if python else str(type).encode()
        name, type = type.extension_name, type.storage_type
    try:
        order = None
        if name in _RAY_FIXED:
            shape = _ray_numbers(stored)
        elif name == _RAY_VARIABLE:
            shape = [None] * min(_ray_numbers(stored)[0], _MOST_AXES + 1)
        elif name == _ARROW_VARIABLE:
            shape = [None] * min(type.field("shape").type.list_size, _MOST_AXES + 1)
            order = (
                json.loads(found[1]) if (found := _PERMUTATION.search(stored.decode())) else None
            )
        elif _HUGGING_FACE.fullmatch(name):
            shape = json.loads(stored)[0]
        else:
            return metadata.get(MARK)  # as in a file that was written from `get_table`
        mark = json.dumps([shape, order]).encode()
        tensor_of(pa.field(field.name, type, metadata={MARK: mark}))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"the {name} in {field.name!r} has no sound shape") from None
    return mark


def _ray_numbers(stored: bytes) -> list[Any]:
    """Reads the numbers in Ray's metadata: JSON, or a pickle, which is not loaded."""
    if stored.startswith(b"\x80"):
        steps = pickletools.genops(stored)
        return [int(str(value)) for step, value, _ in steps if step.name.startswith("BININT")]
    numbers = json.loads(stored)
    return numbers if isinstance(numbers, list) else [numbers]
