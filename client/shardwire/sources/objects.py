"""Sources of objects: whole files, in a store or below a folder."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from shardwire.records.objects import keys_in
from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.selected import Picks, Selected
from shardwire.views.view import MESSAGE_BYTES, View, stored_at
from shardwire_protos.limits import MAX_KEYS_IN_A_RUN


class ObjectSource(Source):
    """A source of `Object`s. All but `mix` keep `keys`, and `concat` if all its parts have it."""

    def keys(self) -> list[str]:
        """Returns the key of each record, in order. No object is downloaded for them."""
        keys = [self._keys_of(dataset) for dataset in self._view.datasets]
        datasets, stored = stored_at(self._view, np.arange(len(self)))
        return [keys[each][at] for each, at in zip(datasets.tolist(), stored.tolist(), strict=True)]

    def _picked(self, picks: Picks) -> Self:
        return self._over(Selected(self._view, picks))

    def _joined(self, sources: Sequence[Source], view: View) -> Source:
        keyed = all(isinstance(each, ObjectSource) for each in sources)
        return ObjectSource(view) if keyed else Source(view)

    def _keys_of(self, dataset: DatasetView) -> list[str]:
        runs = dataset.listing("keys", MAX_KEYS_IN_A_RUN, MESSAGE_BYTES)
        return [key for _, count, run in runs for key in keys_in(run, count, self.name)]
