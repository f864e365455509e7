"""Finishes an epoch in the order that it began in, on a source that has gained records since.

The records of each growth get an order of their own, of the same kind. A global shuffle spreads
them evenly over the rest of the epoch. The block order reads them last, since spreading them
would keep two windows open. From the next epoch on, the whole source has its usual order.

Checkpoints rely on every step here. docs/specification.md defines them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwire.order.blocks import BlockOrder
from shardwire.order.feistel import Feistel
from shardwire.order.order import Epochs, Layout, Order
from shardwire.order.strands import Strands
from shardwire_core.arrays import Ints, scaled


class Addition(NamedTuple):
    """The records that a source had at first, or that it gained at one time."""

    order: Order  # of these records alone
    offset: int  # the position from which they come up


@dataclass(frozen=True)
class Grown(Order):
    name = "grown-1"

    whole: Order
    additions: tuple[Addition, ...]

    @property
    def setting(self) -> Any:
        return self.whole.setting

    @property
    def all_strands(self) -> tuple[tuple[Strands, float], ...]:
        return self.whole.all_strands

    @property
    def for_other_epochs(self) -> Order:
        return self.whole

    def saved(self) -> dict[str, Any]:
        parts = [
            {**order.saved(), "length": order.layout.length, "offset": offset}
            for order, offset in self.additions
        ]
        return {**self.whole.saved(), "order": self.name, "parts": parts}

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        indices = positions.ravel().copy()
        waiting, length = indices >= 0, self.layout.length
        for order, offset in reversed(self.additions):
            added = order.layout.length
            later = waiting & (indices >= offset)
            passed = indices[later] - offset
            before = scaled(passed, added, length - offset)
            is_new = scaled(passed + 1, added, length - offset) > before
            length -= added
            found = offset + passed - before  # the position in the order before this addition
            if is_new.any():
                found[is_new] = length + order.indices(before[is_new][None], epochs)[0]
            indices[later], waiting[later] = found, ~is_new
        return indices.reshape(positions.shape)


def grown_into(whole: Order, old: Order, offset: int) -> Order:
    """Returns the order of an epoch that `old` has taken to `offset`, and that `whole` outgrew."""
    if not offset or not whole.shuffle:
        return whole
    start, stop = old.layout.length, whole.layout.length
    first = Addition(replace(old, layout=_between(old.layout, 0, start)), 0)
    additions = list(old.additions) if isinstance(old, Grown) else [first]
    if start < stop:
        added = _between(whole.layout, start, stop)
        if isinstance(whole, BlockOrder):
            additions.append(Addition(BlockOrder.of(added, whole.seed, whole.blocks), start))
        else:
            additions.append(Addition(Feistel(added, whole.seed), offset))
    return Grown(whole.layout, whole.seed, whole, tuple(additions))


def restored_part(
    kind: type[Order], layout: Layout, start: int, stop: int, saved: Mapping[str, Any]
) -> Order:
    """Rebuilds the order of the records from `start` up to `stop`."""
    for each in _layouts_between(layout, start, stop):
        if each.division is None or each.division.as_saved(str(saved.get("blocks"))):
            return kind.restored(each, saved)
    return kind.restored(_between(layout, start, stop), saved)  # which says what is wrong


def _layouts_between(layout: Layout, start: int, stop: int) -> Iterator[Layout]:
    """Yields the layouts that these records may have had when the source ended at `stop`."""
    yield _between(layout, start, stop)
    for whole in layout.history(stop):  # the size of plain blocks moves with the mean record
        yield _between(whole, start, stop)


def _between(layout: Layout, start: int, stop: int) -> Layout:
    division = layout.division
    if division and stop - start < layout.length:
        division = division.sliced(range(start, stop))
    return Layout(stop - start, division=division)
