"""The seam between a pipeline and its workers, be they threads, processes or actors.

A task names batches by their indices, and a worker reads the records itself. So a task is safe to
repeat on any worker, and a worker holds nothing that would be missed.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from shardwire.prefetch.waits import Spent
from shardwire.views.view import View, innermost_first
from shardwire_core.arrays import Ints

Augment: TypeAlias = Callable[[Any, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]
# What has been added to counters: the dataset's number in the view, the endpoint, name and amount.
Counts: TypeAlias = list[tuple[int, str | None, str, float]]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How indices become a batch. A worker gets it once."""

    view: View
    seed: int = 0
    augment: Augment | None = None
    collate: Collate | None = None  # without one, a batch is the list of its records

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle recurses, but not into what it has written already.
        return _recipe, (innermost_first(self.view), self.seed, self.augment, self.collate)


def _recipe(views: list[View], *rest: Any) -> Recipe:
    return Recipe(views[-1], *rest)


class Ticket(NamedTuple):
    """Asks for one batch. `number` counts the batches of a pipeline from 0."""

    number: int
    epoch: int
    indices: Ints


class Task(NamedTuple):
    id: int  # unique in the trainer's process
    tickets: tuple[Ticket, ...]
    max_bytes: int  # the worker stops after the batch that reaches this
    suspect: bool = False  # a worker has died with it, so it now runs alone
    trial: bool = False  # of one record, only to see whether the worker survives it


class Outcome(NamedTuple):
    """A batch, or the error that takes its place."""

    batch: Any
    error: BaseException | None = None
    size: int = 0
    counts: Counts | None = None  # of substitutes, which count once the batch is taken


class Result(NamedTuple):
    task: int
    outcomes: list[Outcome]  # of the task's leading tickets, at least one
    spent: Spent = Spent()
    counts: Counts | None = None  # of what the worker has fetched

    def handed_over(self, outcomes: list[Outcome], started: float) -> "Result":
        """Replaces the outcomes with what was made of them since that `time.perf_counter()`."""
        seconds = self.spent.hand_over + time.perf_counter() - started
        return self._replace(outcomes=outcomes, spent=self.spent._replace(hand_over=seconds))


class Events(Protocol):
    """What workers report, from any thread. News of unknown workers and tasks is ignored."""

    def joined(self, worker: Hashable) -> None:
        """The worker is ready for tasks."""

    def finished(self, worker: Hashable, result: Result) -> None: ...

    def lost(self, worker: Hashable, cause: str | None) -> None:
        """The worker is gone, and its tasks go to others.

        `cause` says how it died, such as "killed by SIGSEGV". It is None if no task can be to
        blame, as when a pool shrinks.
        """

    def failed(self, error: BaseException) -> None:
        """No batch can be made any more."""

    def ask_consumer(self, call: Callable[[], None]) -> None:
        """Has the thread that takes the batches make this call, when it asks for the next."""


class Workers(Protocol):
    """Workers that hold one recipe. They serve one pipeline at a time, and replace their dead."""

    def report_to(self, events: Events | None) -> None:
        """Sends all further news there, starting with `joined` for each worker that is ready."""

    def submit(self, worker: Hashable, task: Task) -> None:
        """Returns at once. Either `finished` or `lost` follows."""

    def close(self) -> None: ...


@runtime_checkable
class Pool(Protocol):
    """Workers elsewhere, which several loaders and streams may share."""

    def workers_for(self, recipe: Recipe) -> Workers: ...
