"""Finds the records that a run read between two saved states."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardwire.order.order import Epochs
from shardwire.order.state import CheckData, Position, read_as_saved
from shardwire.sources.source import Source, check_source
from shardwire.views.origins import Origin
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError

_RECORDS_AT_ONCE = 1 << 14


def explain(
    source: Source,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    check_data: CheckData = True,
) -> list[Origin]:
    """Returns the origins of all that the ranks read between two states, in the run's order.

        files = collections.Counter(each.file for each in shardwire.explain(source, before, after))

    The states give the seed and the order, and the ranks and batch size do not matter. No record is
    read. States do not show the repeats that padded an epoch's last step, which are left out, nor
    what was passed over by `skip` or `set_epoch`, which is listed. `check_data` is as for a `Plan`.
    """
    check_source(source)
    start, end = (read_as_saved(state, source, check_data) for state in (before, after))
    runs = [(each.order.for_other_epochs.name, each.order.seed) for each in (start, end)]
    if runs[0] != runs[1] or start.order.setting != end.order.setting:
        first, second = (f"{name} with seed={seed}" for name, seed in runs)
        raise ConfigError(
            f"The states are not from one run: one follows {first} and shuffle="
            f"{start.order.setting}, the other {second} and shuffle={end.order.setting}."
        )
    if start.epoch < end.epoch and start.order.layout.length != end.order.layout.length:
        raise ConfigError(
            "The data grew between these states, and they do not show at which step. Explain the "
            "steps up to the state that was resumed, and then those from "
            "Plan(source, state=resumed, check_data='grown', ...).state(0) on."
        )
    if (start.epoch, start.offset) > (end.epoch, end.offset):
        raise ConfigError("The state `before` lies after the state `after`; swap them.")
    batches = map(source._view.origins, _indices_between(start, end))
    return [origin for batch in batches for origins in batch for origin in origins]


def _indices_between(start: Position, end: Position) -> Iterator[Ints]:
    whole = start.order.layout.length - _dropped_each(start, end)
    seen = start.records_seen - start.offset
    for epoch in range(start.epoch, end.epoch + 1):
        first = start.offset if epoch == start.epoch else 0
        stop = end.offset if epoch == end.epoch else whole
        epochs = Epochs(epoch, np.zeros(1, np.int64), seen, whole)
        # The later state knows of any growth in its own epoch.
        order = start.order if epoch == start.epoch else start.order.for_other_epochs
        order = end.order if epoch == end.epoch else order
        for low, high in itertools.pairwise([*range(first, stop, _RECORDS_AT_ONCE), stop]):
            yield order.indices(np.arange(low, high)[None], epochs)[0]
        seen += whole


def _dropped_each(start: Position, end: Position) -> int:
    """Works out how many records tail="drop" left out of each epoch that ends in between."""
    length, ends = start.order.layout.length, end.epoch - start.epoch
    dropped = ends * length + end.offset - start.offset - (end.records_seen - start.records_seen)
    if not dropped:
        return 0
    if not 0 < dropped <= ends * length - start.offset:
        raise ConfigError("The states are not from one run: their 'records_seen' do not agree.")
    each, uneven = divmod(dropped, ends)
    # They lost the same if one size of step, larger than that loss, fits everything that was read.
    if uneven or (ends > 1 and math.gcd(length - each, start.offset, end.offset) <= each):
        raise ConfigError(
            f"The {ends:,} epochs that end between these states dropped different numbers of "
            "records, which the states do not show. Pass states with one such end at most."
        )
    return each
