"""Reads past damaged records, and puts the user's substitutes in their places.

A read only marks the place. The substitute is made when the record is taken, so that the user's
function runs on no fetching thread, and what was fetched ahead but never used is not counted.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, CorruptDataError
from shardwire_protos.fetch import Records

OnDamage: TypeAlias = Callable[[CorruptDataError], Any]

_MARK_BYTES = 512  # about what a mark and its error take
# A read ends after finding this many, so that a ruined file neither holds up nor outlasts a stream.
_MOST_MARKS = 64
_GROWTH = 8  # of the reads that follow a damaged record

_log = logging.getLogger("shardwire")


@dataclass(frozen=True)
class Damaged:
    """Stands for a damaged record, from a view's `read` until its `finish`."""

    error: CorruptDataError


def check_on_damage(on_damage: object) -> None:
    if on_damage is not None and not callable(on_damage):
        raise ConfigError(
            "on_damage must be a function that takes the error and returns a substitute, such as "
            f"lambda error: BLANK, not {on_damage!r:.100}."
        )


def read_past_damage(
    read: Callable[[Ints, int], Records], indices: Ints, max_bytes: int
) -> Records:
    """Returns the leading records that fit, with a mark for each damaged one.

    It bisects a read that fails, and after a damaged record asks for one, then for ever more. A
    stray damaged record costs a few dozen fetches at most, and a stretch of them one each.
    """
    values: list[Any] = []
    size, marks, most, failed_end = 0, 0, len(indices), 0
    while (done := len(values)) < len(indices) and size < max(max_bytes, 1) and marks < _MOST_MARKS:
        asked = indices[done : (done + failed_end + 1) // 2 if done < failed_end else done + most]
        try:
            records = read(asked, max_bytes - size)
        except CorruptDataError as error:
            most, failed_end = 1, done + len(asked)
            if len(asked) == 1:
                values.append(Damaged(error.replace(index=int(asked[0]))))
                size, marks = size + _MARK_BYTES, marks + 1
        else:
            if not failed_end:
                return records
            values += records.values[:]
            size, most = size + records.size, min(_GROWTH * most, len(indices))
    return Records(values, size)


def substitute(mark: Damaged, on_damage: OnDamage, dataset: str) -> Any:
    where = f"record {mark.error.index} of {dataset!r}"
    try:
        record = on_damage(mark.error)
    except StopIteration as stop:  # it would end the caller's loop in silence
        raise RuntimeError(f"on_damage raised StopIteration for {where}.") from stop
    _log.warning("Using a substitute for %s, which is damaged: %s", where, mark.error)
    return record
