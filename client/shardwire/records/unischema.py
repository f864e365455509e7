"""Reads the codecs out of a pickled Petastorm Unischema, and runs nothing.

Every name in the pickle resolves to a stand-in that only remembers what it was given.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, ClassVar

from shardwire.records import excerpt
from shardwire.records.cells import Codec
from shardwire_core.errors import ConfigError
from shardwire_core.pickle_opcodes import NESTING
from shardwire_core.tables import codecs

_PACKAGES = (
    "petastorm",
    "pycarbon",
    "pyspark",
    "numpy",
    "collections",
    "decimal",
    "dataset_toolkit",
)
_BUILTINS = ("builtins", "__builtin__", "copyreg", "copy_reg")
_NUMBERS = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_NUMBERS |= {"bool", "bool_", "float16", "float32", "float64"}


class _StandIn:
    name = ""
    arguments: tuple[Any, ...]
    items: list[Any]

    def __new__(cls, *arguments: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments, made.items = arguments, []
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))


def _as_list(load_nested: Callable[[Any], None]) -> Callable[[Any], None]:
    def load(unpickler: Any) -> None:
        load_nested(unpickler)
        unpickler.stack[-1] = list(unpickler.stack[-1])

    return load


class _Unpickler(pickle._Unpickler):  # the C one sizes its memo by a number in the pickle
    # Tuples and frozen sets become lists, which cannot be keys: hashing or comparing nested ones
    # can take for ever, or crash.
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        code: _as_list(load) if code in NESTING else load
        for code, load in pickle._Unpickler.dispatch.items()
    }

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] not in _PACKAGES + _BUILTINS:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return type("StandIn", (_StandIn,), {"name": name})


def codecs_of(pickled: bytes, dataset: str) -> dict[str, Codec]:
    try:
        for _ in pickletools.genops(pickled):  # checks each length before anything is allocated
            pass
        fields = _Unpickler(io.BytesIO(pickled), encoding="latin1").load().state["_fields"]
        if isinstance(fields, dict):
            pairs = list(fields.items())
        else:  # an OrderedDict, which Python 2 gives its items as an argument
            pairs = fields.items or (fields.arguments[0] if fields.arguments else [])
        found = {name: _codec(name, field) for name, field in dict(pairs).items()}
        # CarbonData's writers put the names of columns in lower case.
        found = {name.lower(): codec for name, codec in found.items()} | found
        return {name: codec for name, codec in found.items() if codec}
    except Exception as error:
        raise ConfigError(
            f"The Unischema in the _common_metadata of {dataset!r} cannot be read "
            f"({excerpt(error)}); declare the option `codecs` instead."
        ) from None


def _codec(name: str, field: _StandIn) -> Codec | None:
    # Under protocol 0 or 1, and under PySpark's own pickler, a tuple is made by a function.
    values = field.arguments[2] if field.name in ("_reconstructor", "_restore") else field.arguments
    dtype, shape, codec = values[1:4]
    number = dtype.name.rstrip("_") if dtype.name in _NUMBERS else None
    sizes = tuple(None if size is None else int(size) for size in shape or ())
    if codec is None:
        return Codec(codecs.SCALAR, number, ()) if not sizes else None
    kind = codec.arguments[0].name if codec.name == "_reconstructor" else codec.name
    if kind not in codecs.CLASSES:
        raise ValueError(f"the column {name!r} has the unknown codec {kind}")
    return Codec(codecs.CLASSES[kind], number, sizes)
