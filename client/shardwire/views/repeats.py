"""Finds out whether a view holds some data twice, which a split could then put in two parts."""

from collections import Counter

import numpy as np

from shardwire.views.joined import Concatenated
from shardwire.views.layout import content_of
from shardwire.views.mixed import Mixed
from shardwire.views.selected import Selected
from shardwire.views.view import View, in_datasets, innermost_first
from shardwire.views.windows import DocumentWindows, Windows
from shardwire_core.arrays import Bytes

_RECORDS_AT_ONCE = 1 << 18


def repeats_in(view: View) -> tuple[str, str] | None:
    """Returns what repeats data in a view, and how to split that data instead."""
    views = innermost_first(view)
    if any(isinstance(each, Mixed) for each in views):
        return "A mix repeats records", "Split each source, then mix the parts"
    if any(isinstance(each, Windows | DocumentWindows) and each.overlap for each in views):
        return "These windows overlap", "Split the documents, then cut windows from each part"
    if any(map(_may_repeat, views)) and _has_a_record_twice(view):
        return (
            f"This source of {view.name!r} repeats records",
            "Split first and repeat afterwards, or give a key",
        )
    return None


def _may_repeat(view: View) -> bool:
    if isinstance(view, Concatenated):
        own = ({dataset.fingerprint for dataset in part.datasets} for part in view.parents)
        return max(Counter(each for some in own for each in some).values()) > 1
    return isinstance(view, Selected) and view.may_repeat


def _has_a_record_twice(whole: View) -> bool:
    """A set of packs, buckets or windows counts as holding all the records that it is made of."""
    seen: dict[tuple[str, str | None], Bytes] = {}  # a bit for each record
    waiting = [whole]
    while waiting:
        view = waiting.pop()
        for first in range(0, view.length, _RECORDS_AT_ONCE):
            indices = np.arange(first, min(first + _RECORDS_AT_ONCE, view.length))
            for maker, _, own in in_datasets(view, indices):
                if (data := (maker.fingerprint, content_of(maker))) not in seen:
                    seen[data] = np.zeros(maker.length // 8 + 1, np.uint8)
                    waiting += maker.datasets if isinstance(maker, Windows) else maker.parents
                places, bits = own >> 3, (1 << (own & 7)).astype(np.uint8)
                if (seen[data][places] & bits).any() or not np.diff(np.sort(own)).all():
                    return True
                np.bitwise_or.at(seen[data], places, bits)
    return False
