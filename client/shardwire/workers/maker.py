"""The work of a worker: reads a task's records, then maps, augments and collates them."""

import contextlib
import itertools
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from shardwire.prefetch.waits import Making
from shardwire.prefetch.window import RECORD_ERRORS
from shardwire.records.packs import Bucket
from shardwire.views.mapped import Mapped
from shardwire.views.view import checked_for, innermost_first, read_all
from shardwire.workers.randomness import generator_for, key_globals
from shardwire.workers.sizes import size_of
from shardwire.workers.tasks import Counts, Outcome, Recipe, Result, Task, Ticket
from shardwire_core.per_process import PerProcess

Read: TypeAlias = Callable[[Ticket], list[Any]]  # gives records as a view's `read` does
Dumps: TypeAlias = Callable[[Any], bytes]
Pack: TypeAlias = Callable[[Any], tuple[Any, int]]  # gives what to send for a batch, and its size

_turn: PerProcess[threading.Lock] = PerProcess()  # at the global generators


class Maker:
    """Makes batches by a recipe. Threads may share one.

    Args:
        away: Whether this is another process than the trainer's. Outcomes then carry what its
            counters have gained, and errors that survive pickling.
        keyed: Whether to seed the global generators for each record, and for each collation. Only
            one thread of the process then makes a batch at a time, while the others read.
        pack: Serialises each batch at once, before `collate` can use its buffers for the next.
        dumps: What errors will be pickled with.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        away: bool = False,
        keyed: bool = False,
        pack: Pack | None = None,
        dumps: Dumps = pickle.dumps,
    ) -> None:
        self._recipe, self._away, self._keyed = recipe, away, keyed
        self._dumps = dumps
        self._pack = pack or (lambda batch: (batch, size_of(batch)))
        self._keys_records = keyed and (
            recipe.augment is not None
            or any(isinstance(view, Mapped) for view in innermost_first(recipe.view))
        )
        self._reported = [each.counters.counts() for each in recipe.view.datasets if away]

    def run(self, task: Task, read: Read | None = None) -> Result:
        """Does a task, up to its first error. Without `read`, it fetches the records itself."""
        had_torch = "torch" in sys.modules
        outcomes: list[Outcome] = []
        records = map(read, task.tickets) if read else self._fetched(task.tickets)
        counts: Counts = []
        packing, size = 0.0, 0
        with Making() as making:
            for ticket in task.tickets:
                try:
                    outcome, seconds = self._outcome(ticket, next(records), task.trial, counts)
                except Exception as raised:
                    # One that is false, as an empty collection is, would pass for a success.
                    error = raised or RuntimeError(_described(raised))
                    outcomes.append(
                        Outcome(None, portable(error, self._dumps) if self._away else error)
                    )
                    break
                outcomes.append(outcome)
                packing, size = packing + seconds, size + outcome.size
                if size >= task.max_bytes:
                    break
        if self._keyed and not had_torch and "torch" in sys.modules:
            return self.run(task)  # a function imported torch, and so drew from it unkeyed
        spent = making.spent
        transform, hand_over = max(0.0, spent.transform - packing), spent.hand_over + packing
        spent = spent._replace(transform=transform, hand_over=hand_over)
        return Result(task.id, outcomes, spent, counts)

    def _outcome(
        self, ticket: Ticket, records: list[Any], trial: bool, counts: Counts
    ) -> tuple[Outcome, float]:
        """Returns a packed batch and the seconds that packing took. Adds fetches to `counts`."""
        with _turn.get(threading.Lock) if self._keyed else contextlib.nullcontext():
            batch = (self._records if trial else self.batch)(ticket, records)
            began = time.perf_counter()
            packed, size = self._pack(None if trial else batch)
            news = self._news()
            counts += (each for each in news if each[2] != "substitutes")
            substitutes = [each for each in news if each[2] == "substitutes"]
            return Outcome(packed, None, size, substitutes), time.perf_counter() - began

    def batch(self, ticket: Ticket, records: list[Any]) -> Any:
        """Makes one batch of the records that were read for it."""
        if not records:
            return []
        try:
            records = self._records(ticket, records)
            if self._recipe.collate is None:
                return records
            if self._keyed:
                key_globals(
                    f"{self._recipe.seed}/{ticket.epoch}:".encode() + ticket.indices.tobytes()
                )
            return self._recipe.collate(records)
        except StopIteration as stop:  # it would end the trainer's loop in silence
            raise RuntimeError("augment or collate_fn raised StopIteration.") from stop

    def _records(self, ticket: Ticket, records: list[Any]) -> list[Any]:
        view, epoch = self._recipe.view, ticket.epoch
        indices = checked_for(view, ticket.indices) if view.transforms else ticket.indices
        if self._keys_records:
            made, prefix = [], f"{self._recipe.seed}/{epoch}/".encode()
            for at, index in enumerate(ticket.indices.tolist()):
                key_globals(b"%b%d" % (prefix, index))
                [record] = view.finish(indices[at : at + 1], records[at : at + 1])
                made.append(self._augmented(record, epoch, index))
            return made
        if view.transforms:
            records = view.finish(indices, records)
        if self._recipe.augment is None:
            return records
        pairs = zip(records, ticket.indices.tolist(), strict=True)
        return [self._augmented(record, epoch, index) for record, index in pairs]

    def _augmented(self, record: Any, epoch: int, index: int) -> Any:
        if (augment := self._recipe.augment) is None:
            return record
        rng = generator_for(f"{self._recipe.seed}/{epoch}/{index}")
        try:
            if isinstance(record, Bucket):
                return Bucket([augment(each, rng) for each in record])
            return augment(record, rng)
        except Exception as error:
            error.add_note(f"Raised by augment for record {index} in epoch {epoch}.")
            raise

    def _fetched(self, tickets: tuple[Ticket, ...]) -> Iterator[list[Any]]:
        """Reads the batches together, or if that fails one by one, to find whose error it is."""
        view = self._recipe.view
        wanted = [checked_for(view, ticket.indices) for ticket in tickets]
        together = None
        if len(wanted) > 1:
            with contextlib.suppress(*RECORD_ERRORS):
                together = iter(read_all(view, np.concatenate(wanted), threading.Event()))
        for indices in wanted:
            if together:
                yield list(itertools.islice(together, len(indices)))
            else:
                yield read_all(view, indices, threading.Event())

    def _news(self) -> Counts:
        """Returns what the counters have gained since the last batch."""
        news: Counts = []
        for number, dataset in enumerate(self._recipe.view.datasets if self._away else ()):
            before, now = self._reported[number], dataset.counters.counts()
            if now != before:
                self._reported[number] = now
                gains = ((key, amount - before.get(key, 0)) for key, amount in now.items())
                news += [(number, *key, gain) for key, gain in gains if gain]
        return news


def portable(error: BaseException, dumps: Dumps = pickle.dumps) -> BaseException:
    """Returns `error` with its traceback as a note, or a stand-in if it would not unpickle."""
    where = "In the worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        copy: BaseException = pickle.loads(dumps(error))
        if type(copy) is not type(error) or str(copy) != str(error):
            raise TypeError
        if notes := getattr(error, "__notes__", None):
            copy.__notes__ = list(notes)
    except Exception:
        copy = RuntimeError(_described(error))
    copy.add_note(where)
    return copy


def _described(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()
