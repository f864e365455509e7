"""Sources of objects: whole files, in a store or below a folder."""

import json

from shardwire.sources.source import Source
from shardwire.views.dataset import DatasetView
from shardwire.views.view import MESSAGE_BYTES
from shardwire_core.errors import CorruptDataError
from shardwire_protos.limits import MAX_KEYS_IN_A_RUN


class ObjectSource(Source):
    """A source of `Object`s. `map` keeps `keys`; slices, `select`, `concat` and `mix` do not."""

    def __init__(self, view: DatasetView) -> None:
        super().__init__(view)
        self._dataset = view

    def keys(self) -> list[str]:
        """Returns the key of each record, in order. No object is downloaded for them."""
        runs = self._dataset.listing("keys", MAX_KEYS_IN_A_RUN, MESSAGE_BYTES)
        return [key for _, count, run in runs for key in self._keys_in(run, count)]

    def _keys_in(self, run: bytes, count: int) -> list[str]:
        try:
            keys = json.loads(run)
        except (ValueError, RecursionError):
            keys = None
        if type(keys) is not list or list(map(type, keys)) != [str] * count:
            raise CorruptDataError(f"A reply does not list the keys of {self.name!r} as asked.")
        return keys
