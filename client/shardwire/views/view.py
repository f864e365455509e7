"""The seam between a Source and the datasets that it reads.

A view reads as many of the records asked for as fit a byte budget, in one blocking call. Prefetch,
merging and the asyncio forms are all built on that call.
"""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from shardwire.transport.stats import add_wait
from shardwire_core.arrays import Ints
from shardwire_core.errors import CorruptDataError, DatasetChangedError, ShardwireError
from shardwire_core.indices import Indices, checked_indices
from shardwire_protos.fetch import Records

if TYPE_CHECKING:
    from shardwire.views.dataset import DatasetView

# The budget of a caller that keeps all that it asks for. Replies still have their own limit.
_NO_BUDGET = 1 << 60


class View(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def length(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def datasets(self) -> Sequence["DatasetView"]:
        """The datasets that it reads, each once."""

    @property
    def transforms(self) -> bool:
        """Whether `finish` does anything."""

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        """The leading records that fit, at least one. The indices are in range."""

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        """Applies the user's functions to records that `read` gave."""


def reach_of(view: View) -> int:
    """Where the indices end that a view can read. Only a mix goes on past its length."""
    return getattr(view, "reach", view.length)


def checked_for(view: View, indices: Indices) -> Ints:
    return checked_indices(indices, view.length, view.name, reach_of(view))


def count_wait(view: View, seconds: float) -> None:
    """Notes that a caller waited for records."""
    add_wait([dataset.counters for dataset in view.datasets], seconds)


def read_leading(view: View, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
    """Like `view.read`, with the caller's index in an error that concerns one record."""
    try:
        return view.read(indices, max_bytes, cancelled)
    except ShardwireError as error:
        alone = len(indices) == 1 and isinstance(error, CorruptDataError | DatasetChangedError)
        error.index = int(indices[0]) if alone else None
        raise


def read_all(view: View, indices: Ints, cancelled: threading.Event) -> list[Any]:
    """Reads in the caller's thread. After damage it reads ever fewer, to find the record."""
    records: list[Any] = []
    suspects = len(indices)
    while (done := len(records)) < len(indices):
        asked = indices[done : done + suspects]
        try:
            records += read_leading(view, asked, _NO_BUDGET, cancelled).values[:]
        except CorruptDataError:
            if len(asked) == 1:
                raise
            suspects = (len(asked) + 1) // 2
    return records
