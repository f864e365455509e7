"""Decides which source gives each position of a mix, with no table, and reads it in that order.

The sources are the leaves of a Huffman tree over their weights. Of the first n positions that reach
a node, n times its left share, rounded, go left. A rounding error shrinks with each level below it,
so every prefix keeps every weight to within two records.

Checkpoints rely on every step here; docs/specification.md defines them.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardwire.order.order import MAX_LENGTH, Epochs, Layout, Order
from shardwire_core.arrays import Hashes, Ints, groups, locate_in, starts_of

_HALF = 1 << 63  # shares are counted in units of 2^-64


class Mixture(Order):
    """Each epoch goes on where the last ended, so indices run past the mix's length."""

    name = "mixture-1"

    @classmethod
    def fits(cls, layout: Layout) -> bool:
        return layout.endless

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        passed, before, each = epochs.passed, epochs.records_before, epochs.records_each
        if before + int(passed[-1]) * each + self.layout.length > MAX_LENGTH:
            raise IndexError(f"A mix ends after 2**63 - 1 records, near epoch {epochs.first:,}.")
        positions += (before + passed * each).astype(np.int64)[:, None]
        return positions


class Stage(NamedTuple):
    length: int
    weights: Sequence[Fraction]

    @property
    def shares(self) -> list[Fraction]:
        total = sum(self.weights)
        return [weight / total for weight in self.weights]


class Stages:
    """Each stage has a tree of its own, and the last never ends."""

    def __init__(self, stages: Sequence[Stage], start: Sequence[int]) -> None:
        self._trees = [WeightTree(stage.weights) for stage in stages]
        self._starts = starts_of(np.array([stage.length for stage in stages], np.int64))[:-1]
        self._before = np.empty((len(stages), len(start)), np.int64)
        self._before[0] = start
        for number, stage in enumerate(stages[:-1]):
            self._before[number + 1] = self._before[number] + self._trees[number].counts(
                stage.length
            )

    def sources_at(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the source of each position, and how many records that source gave before it."""
        stages, turns = locate_in(self._starts, positions)
        sources = np.empty_like(turns)
        for stage, at in groups(stages) if len(self._trees) > 1 else [(0, slice(None))]:
            sources[at], turns[at] = self._trees[stage].sources_at(turns[at])
        return sources, turns + self._before[stages, sources]

    def counts(self, position: int) -> list[int]:
        """Returns how many records each source gives before `position`."""
        stage = int(np.searchsorted(self._starts, position, side="right")) - 1
        within = self._trees[stage].counts(position - int(self._starts[stage]))
        counts: list[int] = (self._before[stage] + within).tolist()
        return counts


class WeightTree:
    """Nodes are numbered after the sources, and each after its children."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._sources = len(weights)
        heap = sorted((weight, source) for source, weight in enumerate(weights) if weight)
        nodes = [(0, 0, 0)] * len(weights)
        while len(heap) > 1:
            (light, left), (heavy, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(nodes)))
            nodes.append((left, right, (light * 2**64) // (light + heavy)))
        self._root = heap[0][1]
        self._children = np.array([node[:2] for node in nodes], np.int64)
        self._shares = np.array([node[2] for node in nodes], np.uint64)

    def sources_at(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the source of each position, and how many records that source gave before it."""
        nodes, before = np.full(len(positions), self._root), positions.astype(np.uint64)
        while len(inner := np.flatnonzero(nodes >= self._sources)):
            shares, count = self._shares[nodes[inner]], before[inner]
            went_left = _rounded_product(count, shares)
            goes_right = _rounded_product(count + np.uint64(1), shares) == went_left
            before[inner] = np.where(goes_right, count - went_left, went_left)
            nodes[inner] = self._children[nodes[inner], goes_right.view(np.uint8)]
        return nodes, before.astype(np.int64)

    def counts(self, position: int) -> list[int]:
        """Returns how many records each source gives before `position`."""
        counts = [0] * len(self._shares)
        counts[self._root] = position
        for node in reversed(range(self._sources, len(counts))):
            left, right = self._children[node]
            counts[left] = (counts[node] * int(self._shares[node]) + _HALF) >> 64
            counts[right] = counts[node] - counts[left]
        return counts[: self._sources]


def _rounded_product(counts: Hashes, shares: Hashes) -> Hashes:
    """Computes (count * share + 2^63) >> 64 by halves, since NumPy has no wider integer."""
    bits, mask = np.uint64(32), np.uint64(0xFFFFFFFF)
    count_high, count_low = counts >> bits, counts & mask
    share_high, share_low = shares >> bits, shares & mask
    first = count_high * share_low + (count_low * share_low >> bits)
    second = count_low * share_high + (first & mask) + np.uint64(_HALF >> 32)
    product: Hashes = count_high * share_high + (first >> bits) + (second >> bits)
    return product
