"""The seam between a Source and the datasets that it reads.

A view reads as many of the records asked for as fit a byte budget, in one blocking call. Prefetch,
merging and the asyncio forms are all built on that call.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from shardwire.order.division import Division
from shardwire.transport.stats import TRANSFORM, add_wait, this_thread
from shardwire.views.origins import Origin
from shardwire_core.arrays import Ints, groups
from shardwire_core.errors import CorruptDataError, DatasetChangedError, ShardwireError
from shardwire_core.indices import Indices, checked_indices
from shardwire_protos.fetch import Records

if TYPE_CHECKING:
    from shardwire.views.dataset import DatasetView

# A gRPC message costs about 1 ms whatever it holds, and larger ones fall out of the CPU's cache.
MESSAGE_BYTES = 8 << 20
# The budget of a caller that keeps all that it asks for. Replies still have their own limit.
_NO_BUDGET = 1 << 60

_Read = TypeVar("_Read")
_Piece = TypeVar("_Piece", bound=Sized)


class View(Protocol):
    name: str
    length: int
    reach: int  # where the indices end that it can read: far past the length of a whole mix
    fingerprint: str
    parents: Sequence["View"]  # the views that it reads directly
    mixed: tuple[range, ...]  # see `Layout`
    transforms: bool  # whether `finish` does anything

    @property
    def datasets(self) -> Sequence["DatasetView"]:
        """The datasets that it reads, each once."""

    @property
    def division(self) -> Division:
        """Its blocks. Raises ConfigError if it holds a mix, which has none."""

    def leaves(self, indices: Ints) -> Iterator[tuple["Leaf", Ints]]:
        """Yields the views that read these records themselves, each with its own indices of them.

        It leaves out those whose blocks are not worth loading whole.
        """

    def locate(self, indices: Ints) -> Ints:
        """Returns the index that each of these records has in its dataset."""

    def origins(self, indices: Ints) -> list[list[Origin]]:
        """Returns the stored records that each of these is made of, in order. It reads none."""

    def read(self, indices: Ints, max_bytes: int, cancelled: threading.Event) -> Records:
        """Returns the leading records that fit, at least one. The indices are in range."""

    def finish(self, indices: Ints, records: list[Any]) -> list[Any]:
        """Applies the user's functions to records that `read` gave."""


class Leaf(View, Protocol):
    """A view that reads one dataset, and no other view."""

    def hint(self, starts: Ints, stops: Ints) -> bool:
        """Tells the servers of runs that will be read soon, and says whether they all heard."""


@runtime_checkable
class Routing(View, Protocol):
    """A view whose `read` gives its parents' records as they are."""

    def route(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns which parent has each record, and at which of its indices."""


def routes(view: View, indices: Ints) -> Iterator[tuple[View, Ints, Ints]]:
    """Yields each view that these records come through, with their positions and its indices."""
    waiting = [(view, np.arange(len(indices)), indices)]
    while waiting:
        view, positions, own = waiting.pop()
        yield view, positions, own
        if isinstance(view, Routing):
            parts, local = view.route(own)
            waiting += [
                (view.parents[part], positions[at], local[at]) for part, at in groups(parts)
            ]


def in_datasets(view: View, indices: Ints) -> Iterator[tuple[View, Ints, Ints]]:
    """Yields the views that make these records, each with their positions and its own indices."""
    return (each for each in routes(view, indices) if not isinstance(each[0], Routing))


def stored_at(view: View, indices: Ints) -> tuple[Ints, Ints]:
    """Returns which of `view.datasets` holds each of these whole records, and at which index."""
    numbers = {id(dataset): number for number, dataset in enumerate(view.datasets)}
    datasets, stored = np.empty_like(indices), np.empty_like(indices)
    for dataset, positions, own in in_datasets(view, indices):
        datasets[positions], stored[positions] = numbers[id(dataset)], own
    return datasets, stored


def checked_for(view: View, indices: Indices) -> Ints:
    return checked_indices(indices, view.length, view.name, view.reach)


def count_wait(view: View, seconds: float, unanswered: bool = False) -> None:
    """Notes that a caller waited for records, until they came or it gave up on the servers."""
    add_wait([dataset.counters for dataset in view.datasets], seconds, unanswered)


def finished(view: View, indices: Ints, records: list[Any]) -> list[Any]:
    """Applies the user's functions, and notes that the caller waited for them."""
    if not view.transforms:
        return records
    started = time.perf_counter()
    try:
        return view.finish(indices, records)
    finally:
        waits = this_thread.waits or view.datasets[0].counters.waits
        waits[TRANSFORM] += time.perf_counter() - started


def naming_the_record(read: Callable[[Ints], _Read], indices: Ints) -> _Read:
    """Calls `read`, and puts the caller's index into an error that concerns one record."""
    try:
        return read(indices)
    except ShardwireError as error:
        alone = len(indices) == 1 and isinstance(error, CorruptDataError | DatasetChangedError)
        error.index = int(indices[0]) if alone else None
        raise


def in_pieces(read: Callable[[Ints], _Piece], indices: Ints) -> Iterator[_Piece]:
    """Calls `read` until it has given every record. After damage it asks for fewer, to find it."""
    done, most = 0, len(indices)
    while done < len(indices):
        asked = indices[done : done + most]
        try:
            piece = naming_the_record(read, asked)
        except CorruptDataError:
            if len(asked) == 1:
                raise
            most = (len(asked) + 1) // 2
        else:
            done += len(piece)
            yield piece


def read_all(view: View, indices: Ints, cancelled: threading.Event) -> list[Any]:
    """Reads the records at `indices` in the caller's thread."""
    records: list[Any] = []
    for piece in in_pieces(lambda some: view.read(some, _NO_BUDGET, cancelled).values[:], indices):
        records += piece
    return records


def innermost_first(view: View) -> list[View]:
    """Lists a view and all that it is made of, each after its own parents."""
    ordered: dict[View, None] = {}
    waiting = [view]
    while waiting:
        if parents := [each for each in waiting[-1].parents if each not in ordered]:
            waiting += parents
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
