"""Applies a user's function to each record, on the thread that takes the batch."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwire.order.division import Division
from shardwire.views.growth import earlier
from shardwire.views.origins import Origin
from shardwire.views.substitutes import note_substitute
from shardwire.views.view import Leaf, View
from shardwire_core.arrays import Ints
from shardwire_protos.fetch import Records

_log = logging.getLogger("shardwire")


class Mapped:
    transforms = True

    def __init__(
        self,
        parent: View,
        function: Callable[[Any], Any],
        on_error: Callable[[Any, Exception], Any] | None,
    ) -> None:
        self._parent, self._function, self._on_error = parent, function, on_error
        self.name, self.length, self.datasets = parent.name, parent.length, parent.datasets
        self.reach, self.mixed = parent.reach, parent.mixed
        self.parents: Sequence[View] = (parent,)
        self.fingerprint = parent.fingerprint  # so that editing a function strands no checkpoint

    @property
    def division(self) -> Division:
        return self._parent.division

    def leaves(self, indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        return self._parent.leaves(indices)

    def earlier(self, least: int, most: int) -> Iterator[View]:
        return earlier(self._parent, least, most)  # a map changes neither identity nor blocks

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), indices

    def locate(self, indices: Ints) -> Ints:
        return self._parent.locate(indices)

    def origins(self, indices: Ints) -> list[list[Origin]]:
        return self._parent.origins(indices)

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        return self._parent.read(indices, max_bytes, cancelled)

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        results: list[Any] = []
        for record in self._parent.finish(indices, records):
            try:
                results.append(self._function(record))
            except Exception as error:
                results.append(self._substitute(record, int(indices[len(results)]), error))
        return results

    def _substitute(self, record: Any, index: int, error: Exception) -> Any:
        where = f"record {index} of {self.name!r}"
        try:
            if self._on_error is None:
                raise error
            substitute = self._on_error(record, error)
        except StopIteration as stop:  # it would end the caller's loop in silence
            raise RuntimeError(f"Mapping {where} raised StopIteration.") from stop
        except Exception as raised:
            raised.add_note(f"This happened while mapping {where}.")
            raise
        _log.warning("Using a substitute for %s, whose map raised %r.", where, error)
        self.datasets[0].counters.add(substitutes=1)
        note_substitute(self, index)
        return substitute
