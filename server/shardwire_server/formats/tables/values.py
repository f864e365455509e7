"""Measures and checks the values of a decoded page, in which those that repeat are dictionaries."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwire_core.arrays import Ints, starts_of
from shardwire_core.errors import ConfigError, CorruptDataError, ShardwireError
from shardwire_core.tables.arrays import parts_of, storage_of, with_leaves

_TEXT = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
_TEXT[pa.string_view()] = pa.binary_view()
_BYTES_AND_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# Values up to this long are written out in a page, from which they are picked faster.
SHORT_VALUE_BYTES = 64


def sizes(array: pa.Array) -> Ints:
    """Estimates how many bytes each value takes once it is written out."""
    return _summed(array, _leaf_sizes, 4)


def broken_text(array: pa.Array) -> Ints:
    """Counts the texts in each value that are not UTF-8."""
    return _summed(array, _leaf_broken_text, 0)


def validate(batch: pa.RecordBatch) -> None:
    """Raises Arrow's error for any flaw but text that is not UTF-8, which costs only its row."""
    for column in batch.columns:
        column.validate()
        with_leaves(column, _as_bytes).validate(full=True)


@contextlib.contextmanager
def naming_faults(path: str, format: str) -> Iterator[None]:
    """Turns what pyarrow raises about a file into an error that names the file."""
    try:
        yield
    except ShardwireError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise ConfigError(f"pyarrow cannot read {path}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, struct.error, StopIteration) as error:
        found = " ".join(str(error).split())[:300].rstrip(".")
        raise CorruptDataError(f"{path} is cut, damaged or not {format}: {found}.") from None


def compact(leaf: pa.Array) -> pa.Array:
    """Drops a dictionary's unused values, or expands it if it saves little."""
    if not pa.types.is_dictionary(leaf.type):
        return leaf
    used = leaf.indices.drop_null().unique()
    values = leaf.dictionary.take(used)
    leaf = pa.DictionaryArray.from_arrays(pc.index_in(leaf.indices, used), values)
    if sizes(leaf).sum() > 2 * values.nbytes + SHORT_VALUE_BYTES * len(leaf):
        return leaf
    return values.take(leaf.indices)


def encoded(leaf: pa.Array) -> pa.Array:
    """Turns text or bytes into a dictionary."""
    if pa.types.is_string_view(leaf.type) or pa.types.is_binary_view(leaf.type):
        leaf = leaf.cast(pa.string() if pa.types.is_string_view(leaf.type) else pa.binary())
    return leaf.dictionary_encode() if leaf.type in _BYTES_AND_TEXT else leaf


def _summed(array: pa.Array, measure: Callable[[pa.Array], Ints], nesting: int) -> Ints:
    """Adds up `measure` over the leaves of each value, and `nesting` for each list or struct."""
    array = storage_of(array)
    borders, parts = parts_of(array)
    total: Ints
    if pa.types.is_dictionary(array.type):
        each = np.append(_summed(array.dictionary, measure, nesting), nesting)
        found: Ints = each[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
        return found
    if not parts:
        return measure(array)
    if borders is not None and all(pa.types.is_primitive(part.type) for part in parts):
        # Lists of numbers are too long to measure one by one.
        total = np.diff(borders) * sum(int(measure(part[:1]).sum()) for part in parts)
    else:
        total = functools.reduce(np.add, (_summed(part, measure, nesting) for part in parts))
        total = total if borders is None else np.diff(starts_of(total)[borders])
    return total + nesting


def _leaf_sizes(leaf: pa.Array) -> Ints:
    if leaf.type in _BYTES_AND_TEXT:
        lengths: Ints = pc.binary_length(leaf).fill_null(0).to_numpy().astype(np.int64)
        return lengths + 4
    return np.full(len(leaf), -(-leaf.nbytes // max(1, len(leaf))), np.int64)


def _leaf_broken_text(leaf: pa.Array) -> Ints:
    try:
        if leaf.type in _TEXT:
            leaf.validate(full=True)
    except pa.ArrowInvalid:
        cells = (cell.as_py() or b"" for cell in _as_bytes(leaf))
        return np.array([cell.decode(errors="ignore").encode() != cell for cell in cells], np.int64)
    return np.zeros(len(leaf), np.int64)


def _as_bytes(leaf: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(leaf.type):
        return pa.DictionaryArray.from_arrays(leaf.indices, _as_bytes(leaf.dictionary))
    return leaf.view(_TEXT[leaf.type]) if leaf.type in _TEXT else leaf
