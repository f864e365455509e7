"""Finds the source and the record at each position of a mix."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardwire.order.blocks import Blocks
from shardwire.order.division import Division
from shardwire.order.feistel import Permutation
from shardwire.order.mixture import Stage, Stages
from shardwire.order.order import MAX_LENGTH
from shardwire.order.strands import Strands
from shardwire.views.joined import Joined
from shardwire.views.view import View
from shardwire_core.arrays import Ints, groups
from shardwire_core.errors import ConfigError


class Mixed(Joined):
    """Each source gives its records in an order of its own, shuffled anew for each pass."""

    def __init__(
        self,
        parents: Sequence[View],
        stages: Sequence[Stage],
        seed: int,
        start: Sequence[int],
        blocks: Blocks | None = None,
    ) -> None:
        length = sum(stage.length for stage in stages)
        shares = [stage.shares for stage in stages]
        weights = ";".join(f"{','.join(map(str, each.shares))}/{each.length}" for each in stages)
        definition = f"{weights}/{seed}/{','.join(map(str, start))}"
        # Keyed by what a source is, not where it stands, so that others may come and go.
        copies = zip(parents, copies_among(parents), strict=True)
        streams = [(parent, f"{parent.fingerprint}/{copy}") for parent, copy in copies]
        self.blocks = blocks
        self._orders: Sequence[Permutation | Strands]
        self.strands: list[tuple[Strands, float]] = []  # see `Layout`
        if blocks:
            # Each has the whole window: a share by weight would change its order with the weights.
            orders = [Strands.within(blocks.window, p.division, seed, key) for p, key in streams]
            cuts = ";".join(order.text for order in orders)
            super().__init__(parents, f"mix-blocks-1/{definition}/{cuts}")
            self._orders = orders
            most = map(max, zip(*shares, strict=True))
            self.strands = [
                (o, float(share)) for o, share in zip(orders, most, strict=True) if share
            ]
        else:
            super().__init__(parents, f"mix-1/{definition}")
            self._orders = [Permutation(parent.length, seed, key) for parent, key in streams]
        self.length, self.mixed = length, (range(length),) if length else ()
        self.reach = length and MAX_LENGTH - max(start)  # it goes on while records can be counted
        self._stages = Stages(stages, start)

    @property
    def division(self) -> Division:
        raise ConfigError(
            f"The mix of {self.name} has its own order, so it cannot be shuffled in blocks again. "
            "List all the sources in one shardwire.mix, pass shuffle='blocks' to that, and select "
            "from its sources instead of from it."
        )

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        sources, local = self._stages.sources_at(indices)
        for source, at in groups(sources):
            order = self._orders[source]
            passes, positions = np.divmod(local[at], order.length)
            local[at] = order.take(positions, passes)
        return sources, local

    def counts(self, position: int) -> list[int]:
        return self._stages.counts(position)


def copies_among(views: Sequence[View]) -> list[int]:
    """Counts, for each view, the earlier ones that have its fingerprint."""
    copies, seen = [], Counter[str]()
    for view in views:
        copies.append(seen[view.fingerprint])
        seen[view.fingerprint] += 1
    return copies
