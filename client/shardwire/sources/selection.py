"""Works out which records `select`, `filter` and `split` keep."""

import bisect
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from reprlib import repr as brief
from typing import Any, Protocol

import numpy as np
import xxhash

from shardwire.order.split import Part
from shardwire.views.layout import content_of
from shardwire.views.repeats import repeats_in
from shardwire.views.selected import ByKey, Picks, Runs, Selected
from shardwire.views.view import View, innermost_first
from shardwire_core.arguments import as_integer, checked_integer
from shardwire_core.arrays import Bytes, Ints
from shardwire_core.cache import remembered
from shardwire_core.errors import ConfigError
from shardwire_core.indices import checked_indices
from shardwire_core.progress import if_long
from shardwire_protos.description import fingerprint_of

_MOST_PARTS = 256  # a record's part is kept in one byte
_SUM_TOLERANCE = 1e-6  # lets fractions of float32, or thirds, add up to 1
_SEED_STEP = 0x9E3779B97F4A7C15  # far from any seed that a user picks
_CACHE_VERSION = b"selection-1"


class _Source(Protocol):
    _view: View

    def map(self, function: Callable[[Any], Any]) -> Iterable[Any]: ...


def selected(wanted: Any, length: int, name: str) -> Picks:
    """Checks indices, or turns a mask into them."""
    if isinstance(wanted, range):
        if wanted and min(wanted[0], wanted[-1]) >= 0 and max(wanted[0], wanted[-1]) < length:
            return Runs.of(wanted)
        return checked_indices(wanted, length, name)
    if not isinstance(wanted, np.ndarray | str | bytes):
        if hasattr(wanted, "tolist"):  # torch, JAX, pandas and Arrow
            wanted = wanted.tolist()
        elif hasattr(wanted, "__array__"):  # a column of an Arrow table
            wanted = np.asarray(wanted)
        elif isinstance(wanted, Iterable):
            wanted = list(wanted)
    if isinstance(wanted, list) and wanted and set(map(type, wanted)) <= {bool, np.bool_}:
        wanted = np.array(wanted)
    if not (isinstance(wanted, np.ndarray) and wanted.dtype == np.bool_):
        return checked_indices(wanted, length, name)
    if wanted.shape != (length,):
        raise ConfigError(
            f"A mask needs one entry for each of the {length:,} records of {name!r}, but this one "
            f"has the shape {wanted.shape}."
        )
    return np.flatnonzero(wanted)


def filtered(source: _Source, keep: Callable[[Any], object], cache_key: str | None) -> Ints:
    if not callable(keep):
        raise TypeError(f"filter takes a function, not {brief(keep)}; pass a mask to select.")
    kept = _labels(source, lambda record: bool(keep(record)), "Filtering", "", cache_key)
    return np.flatnonzero(kept)


def parts(
    source: _Source,
    fractions: Iterable[float],
    seed: int,
    key: Callable[[Any], object] | None,
    cache_key: str | None,
) -> Sequence[Picks]:
    shares = _shares(fractions, None if key else source._view.length)
    ends, seed = list(itertools.accumulate(shares)), checked_integer("seed", seed)
    picks: Sequence[Part | ByKey]
    if key is None:
        picks = _random_parts(source._view, ends, seed)
    elif callable(key):
        picks = _keyed_parts(source, ends, seed, key, cache_key)
    else:
        raise TypeError(f"key must be a function, as in lambda row: row['id'], not {brief(key)}.")
    for number, share in enumerate(shares):
        if share and not len(picks[number]):
            cause = " Are there only a few keys?" if key else ""
            warnings.warn(
                f"Part {number} gets none of the {source._view.length:,} records.{cause}",
                stacklevel=3,
            )
    return picks


def _random_parts(view: View, ends: list[Fraction], seed: int) -> list[Part]:
    if repeats := repeats_in(view):
        cause, advice = repeats
        raise ConfigError(f"{cause}, so a split could put the same data in two parts. {advice}.")
    borders = [0, *(math.floor(end * view.length + Fraction(1, 2)) for end in ends)]
    sizes = [stop - start for start, stop in itertools.pairwise(borders)]
    return [Part(sizes, number, seed) for number in range(len(sizes))]


def _keyed_parts(
    source: _Source,
    ends: list[Fraction],
    seed: int,
    key: Callable[[Any], object],
    cache_key: str | None,
) -> list[ByKey]:
    borders = [math.floor(end * 2**64) for end in ends]
    # Under the same hash, all the records of an earlier part would lie on one side again.
    seed += _SEED_STEP * _keyed_splits(source._view)
    labels = _labels(
        source,
        lambda record: bisect.bisect_right(borders, _hash(key(record), seed)),
        "Splitting",
        f"{borders}/{seed}",
        cache_key,
    )
    return [ByKey(np.flatnonzero(labels == number)) for number in range(len(ends))]


def _keyed_splits(view: View) -> int:
    """Counts the keyed splits that a view's records have come through."""
    counts: dict[View, int] = {}
    for each in innermost_first(view):
        if len(earlier := {counts[parent] for parent in each.parents if parent.length}) > 1:
            raise ConfigError(
                f"Some of {each.name!r} has come through more keyed splits than the rest, so "
                "adding to it would move records to other parts. Split each source, then join "
                "the parts."
            )
        counts[each] = max(earlier, default=0) + (isinstance(each, Selected) and each.by_key)
    return counts[view]


def _shares(fractions: object, length: int | None) -> list[Fraction]:
    """Reads fractions that add up to 1, or counts that add up to `length`."""
    given = list(fractions) if isinstance(fractions, Iterable) else []
    if all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in given):
        exact = [Fraction(str(each + 0)) for each in given]  # so that 0.1 is a tenth
        total = sum(exact)
        counts = total == length and all(each.denominator == 1 for each in exact)
        if len(exact) > _MOST_PARTS:
            raise ConfigError(f"A split has at most {_MOST_PARTS} parts, not {len(exact):,}.")
        if total and (counts or abs(total - 1) < _SUM_TOLERANCE):
            return [each / total for each in exact]
    or_counts = "" if length is None else f", or counts that add up to {length:,}"
    raise ConfigError(
        f"split takes fractions that add up to 1, such as [0.98, 0.02]{or_counts}, not "
        f"{brief(fractions)}."
    )


def _hash(key: object, seed: int) -> int:
    if (number := as_integer(key)) is not None:
        key = str(number)
    if isinstance(key, str):
        key = key.encode(errors="surrogatepass")
    if not isinstance(key, bytes | bytearray | memoryview):
        raise TypeError(f"A split's key must be a str, bytes or an integer, not {brief(key)}.")
    return xxhash.xxh3_64_intdigest(key, seed % 2**64)


def _labels(
    source: _Source, label: Callable[[Any], int], work: str, settings: str, cache_key: str | None
) -> Bytes:
    """Returns a byte for each record, from the cache or else by reading them all."""

    def read() -> bytes:
        labels = bytearray()
        with if_long(f"{work} {source._view.name}", source._view.length) as advance:
            for each in source.map(label):
                labels.append(each)
                advance(1)
        return bytes(labels)

    if cache_key is None:
        return np.frombuffer(read(), np.uint8)
    if not isinstance(cache_key, str) or not cache_key:
        raise ConfigError(f"cache_key must be a str such as 'long-v1', not {brief(cache_key)}.")
    identity = repr((work, settings, cache_key, source._view.fingerprint, content_of(source._view)))
    name = fingerprint_of(_CACHE_VERSION, identity.encode())
    return np.frombuffer(remembered("selections", name, repr(cache_key), read), np.uint8)
