"""Unpickles records: only plain values and arrays, unless the user has allowed all of pickle."""

import pickle
import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwire.records import excerpt
from shardwire.records.restricted import ForeignError, array_over, in_one_frame, load_restricted
from shardwire_core.arguments import checked_flag
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_core.pickle_opcodes import NumberingError, Outline, outline
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

# Long strings and arrays load at their stored size. Numbers, short strings and containers take
# about this many times theirs: a float is 9 bytes in a pickle and 32 in a list.
_OBJECT_EXPANSION = 5
_NOT_REMEMBERED = "Memo value not found"  # the unpickler's words
_NUMPY_CORE = re.compile(r"^numpy\._?core(?=\.|$)")
_INSTALLED_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"


@dataclass(frozen=True)
class Unloaded:
    """Stands for a record that needs `allow_pickle`, for commands that can do without it."""

    size: int
    needs: str

    def __repr__(self) -> str:
        return f"<a pickle of {self.size:,} bytes that needs {self.needs}; see --allow-pickle>"


class PickleDecoder:
    expands = apart = True

    def __init__(
        self, description: Description, allow_pickle: bool, placeholders: bool = False
    ) -> None:
        # Checked, since the text "false" must not allow it.
        self._allow_pickle = checked_flag("allow_pickle", allow_pickle)
        self._names = description.shard_map.names
        self._placeholders = placeholders

    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        values: list[Any] = []
        total = 0
        for stored in packed[:]:
            try:
                record, found = _outlined(stored)
                size = found.payload + _OBJECT_EXPANSION * (len(record) - found.payload)
                if values and total + size > max_bytes:
                    break
                value = _load(record, found, self._allow_pickle, self._placeholders)
            except Exception as error:
                at = len(values)
                where = f"Record {indices[at]} of {self._names[shards[at]]}"
                raise _failure(error, where) from error
            values.append(value)
            total += size
        return Records(values, total)


def load_pickle(stored: bytes, allow_pickle: bool, where: str, placeholders: bool = False) -> Any:
    """Loads a pickle that is a part of a record. An error's sentence starts with `where`."""
    try:
        return _load(*_outlined(stored), allow_pickle, placeholders)
    except Exception as error:
        raise _failure(error, where) from error


def _load(record: bytes, found: Outline, allow_pickle: bool, placeholders: bool) -> Any:
    if allow_pickle:
        return _Trusting(in_one_frame(record), encoding="latin1").load()
    try:
        return load_restricted(record, found)
    except ForeignError as error:
        if placeholders:
            return Unloaded(len(record), str(error))
        raise


def _failure(error: Exception, where: str) -> Exception:
    if isinstance(error, ForeignError):
        return ConfigError(
            f"{where} needs {error}, which is not a plain value or array; if you trust the "
            "data to run code here, pass allow_pickle=True."
        )
    if isinstance(error, _MissingError):
        return ConfigError(f"{where} needs {error}; install or define it in this program.")
    reason = " ".join(excerpt(error).split()).rstrip(".") or type(error).__name__
    if reason.startswith(_NOT_REMEMBERED):
        reason = (
            "it refers to a value outside itself, as when one pickle.Pickler writes several "
            "records without clear_memo()"
        )
    return CorruptDataError(f"{where} does not unpickle ({reason}).")


def _outlined(record: bytes) -> tuple[bytes, Outline]:
    """Numbers a record's values from 0 where a reused Pickler has counted on too far to load."""
    try:
        return record, outline(record)
    except NumberingError:
        held = set()
        for opcode, number, _ in pickletools.genops(record):
            if opcode.name.endswith("PUT"):
                held.add(number)
            elif opcode.name.endswith("GET") and number not in held:
                raise pickle.UnpicklingError(_NOT_REMEMBERED) from None
        record = pickletools.optimize(record)
        return record, outline(record)


class _MissingError(Exception):
    """This program lacks a module or a class, so asking another replica is no use."""


class _Trusting(pickle.Unpickler):
    """Python's unpickler, with writable arrays from the pickles of both NumPy 1 and 2."""

    def find_class(self, module: str, name: str, /) -> Any:
        installed = _NUMPY_CORE.sub(_INSTALLED_CORE, module)
        if (installed, name) == (f"{_INSTALLED_CORE}.numeric", "_frombuffer"):
            return array_over
        try:
            return super().find_class(installed, name)
        except (ImportError, AttributeError) as error:
            raise _MissingError(f"{f'{module}.{name}'!r}, which is missing ({error})") from error
