"""Has a loader's batches made: by the trainer itself, on threads, in processes or on a pool."""

import contextlib
import hashlib
import multiprocessing
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.utils.data

from shardwire.order.plan import Plan
from shardwire.prefetch.waits import Spent
from shardwire.torch.pinning import pinner, use_one_core
from shardwire.torch.processes import Processes
from shardwire.torch.reader import Reader, Reading, Start
from shardwire.torch.worker import Setup
from shardwire.transport.stats import TRANSFORM, this_thread
from shardwire.workers.maker import Maker
from shardwire.workers.pipeline import POOL_ADVICE, Pipeline, check_pool, pool_tickets, tickets_of
from shardwire.workers.schedule import Schedule
from shardwire.workers.tasks import Pool, Recipe, Ticket, Workers
from shardwire.workers.threads import Threads
from shardwire_core.arguments import checked_integer
from shardwire_core.errors import ConfigError
from shardwire_core.per_process import PerProcess

# A worker that takes longer than this for a batch that nobody wants is ended instead.
_SETTLE_SECONDS = 5.0
# What workers get to leave by themselves after a failure, which may have been a timeout.
_GRACE_SECONDS = 0.5
# Threads that have waited this long for the next pass end. They hold the user's functions, and so
# whatever holds the loader. After such a pause, starting anew costs next to nothing.
_IDLE_SECONDS = 30.0


@dataclass(frozen=True)
class Options:
    """The loader's arguments that concern workers."""

    num_workers: int
    num_threads: int
    pool: Pool | None
    pin_memory: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool

    def __post_init__(self) -> None:
        checked_integer("num_workers", self.num_workers, least=0)
        checked_integer("num_threads", self.num_threads, least=0)
        if self.prefetch_factor is not None:
            checked_integer("prefetch_factor", self.prefetch_factor, least=1)
        if self.pool is not None:
            check_pool(self.pool)
        if not isinstance(self.timeout, int | float) or not 0 <= self.timeout < 1e9:
            raise ConfigError(f"timeout must be seconds, or 0 for none, not {self.timeout!r}.")
        if not (self.generator is None or isinstance(self.generator, torch.Generator)):
            raise ConfigError(f"generator must be a torch.Generator, not {self.generator!r}.")
        chosen = self._given("num_workers", "num_threads", "pool")
        if len(chosen) > 1:
            raise ConfigError(
                f"{' and '.join(chosen)} each say where batches are made; pass only one of them."
            )
        if self.timeout and not chosen:
            raise ConfigError(
                "timeout limits the wait for a worker, so it needs num_workers, num_threads or "
                "pool; to limit the wait for a server, pass timeout to shardwire.connect."
            )
        if self.prefetch_factor and not chosen:
            raise ConfigError("prefetch_factor needs num_workers, num_threads or pool.")
        # Without any workers torch ignores the last two, and so programs pass them regardless.
        seeding = ("worker_init_fn", "generator") if chosen else ()
        needy = self._given("persistent_workers", "multiprocessing_context", *seeding)
        if needy and not self.num_workers:
            raise ConfigError(f"{needy[0]} is for worker processes, so it needs num_workers > 0.")
        self.context()

    @property
    def keyed(self) -> bool:
        """Whether the user has left the workers' global generators to the loader."""
        return self.generator is None and self.worker_init_fn is None

    @property
    def advice(self) -> dict[str, str]:
        """What to do if the trainer waits for transforms."""
        advice = "Pass num_workers, or num_threads if they release the GIL."
        if self.pool is not None:
            advice = POOL_ADVICE
        elif self.num_workers:
            advice = f"Raise num_workers, now {self.num_workers}, or with no cores left use a pool."
        elif self.num_threads:
            advice = f"Raise num_threads, now {self.num_threads}, or use num_workers instead."
        return {"transform": advice}

    def context(self) -> Any:
        given, methods = self.multiprocessing_context, multiprocessing.get_all_start_methods()
        if given is None or isinstance(given, multiprocessing.context.BaseContext):
            return given or multiprocessing
        if given not in methods:
            raise ConfigError(
                f"multiprocessing_context must be a context or one of {methods}, not {given!r}."
            )
        return multiprocessing.get_context(given)

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) not in (None, 0)]


class _Running:
    """What is open in this process."""

    reader: Reader | None = None
    workers: Workers | None = None
    pipeline: Pipeline | None = None
    # Ends the wait of `close_if_idle`. Unlike an Event, the garbage collector may use it anywhere.
    _alarm: queue.SimpleQueue[None] | None = None

    def __init__(self) -> None:
        self._idle_lock = threading.Lock()

    def close_if_idle(self) -> None:
        """Closes after a while, unless `wake` comes first."""
        self._alarm = alarm = queue.SimpleQueue[None]()

        def wait() -> None:
            with contextlib.suppress(queue.Empty):
                alarm.get(timeout=_IDLE_SECONDS)
            with self._idle_lock:
                if self._alarm is alarm:
                    self.close()

        threading.Thread(target=wait, name="shardwire-idle", daemon=True).start()

    def wake(self) -> None:
        with self._idle_lock:
            self._end_wait()

    def _end_wait(self) -> None:
        alarm, self._alarm = self._alarm, None
        if alarm:
            alarm.put(None)

    def close(self, seconds: float = _GRACE_SECONDS) -> None:
        self._end_wait()
        reader, workers, pipeline = self.reader, self.workers, self.pipeline
        self.reader = self.workers = self.pipeline = None
        try:
            for each in pipeline, reader:
                if each:
                    each.close()
        finally:
            if isinstance(workers, Threads | Processes):
                workers.close(seconds)
            elif workers:
                workers.close()


class Batches:
    """Delivers the batches of one pass at a time."""

    def __init__(self, reading: Reading, recipe: Recipe, options: Options) -> None:
        self._reading, self._recipe, self._options = reading, recipe, options
        self._setup = Setup(reading, recipe, options.keyed, options.worker_init_fn)
        self._running: PerProcess[_Running] = PerProcess()

    def of_pass(self, plan: Plan) -> Iterator[tuple[Any, Sequence[float]]]:
        """Returns the batches of `plan`, which lie in one epoch, and what went into each."""
        options, running = self._options, self._running.get(self._new_running)
        running.wake()
        start = Start(plan.state(0), plan.rank, plan.world_size, plan.tail)
        pin = pinner() if options.pin_memory else None
        view, ahead = self._recipe.view, options.prefetch_factor or 0
        if options.pool is not None:
            running.workers = running.workers or options.pool.workers_for(self._recipe)
        elif options.num_workers:
            self._begin_in_processes(running, start)
            if options.persistent_workers and not options.keyed:
                ahead = ahead or 2  # their draws depend on how many batches a `break` leaves unused
        else:
            reader = running.reader = running.reader or Reader(self._reading)
            reader.begin(start)
            if not options.num_threads:
                return _made_here(self._recipe, reader, plan.start_epoch, pin)
            running.workers = running.workers or Threads(
                options.num_threads, self._recipe, reader.read, use_one_core
            )
        assert running.workers
        pooled, max_bytes = options.pool is not None, int(self._reading.max_bytes)
        running.pipeline = Pipeline(
            view,
            (pool_tickets if pooled else tickets_of)(view, plan),
            running.workers,
            Schedule(view.name, max_bytes, turns=options.num_workers, ahead=ahead, hedge=pooled),
            on_arrival=pin,
            timeout=options.timeout,
        )
        return running.pipeline.with_times()

    def end_pass(self, complete: bool) -> None:
        options, running = self._options, self._running.get(self._new_running)
        if running.pipeline:
            running.pipeline.close()
            running.pipeline = None
        if options.pool is not None or options.persistent_workers:
            return
        if complete and not options.num_workers:
            running.close_if_idle()
        else:
            running.close(_SETTLE_SECONDS)

    def close(self, failed: bool = False) -> None:
        if running := self._running.peek():
            running.close(_GRACE_SECONDS if failed else _SETTLE_SECONDS)

    def _new_running(self) -> _Running:
        running = _Running()
        # When the loader is dropped, or at exit before multiprocessing waits for its processes.
        Finalize(self, running.close, exitpriority=100)
        return running

    def _begin_in_processes(self, running: _Running, start: Start) -> None:
        options = self._options
        if not isinstance(running.workers, Processes):
            # Drawing from the global generator, as torch does, would make a resumed run draw from
            # it once more than a run that was never stopped.
            generator = options.generator or torch.Generator().manual_seed(_seed_for(start))
            seed = torch.empty((), dtype=torch.int64, device=generator.device)
            running.workers = Processes(
                self._setup, options.context(), int(seed.random_(generator=generator))
            )
        running.workers.begin(start, _SETTLE_SECONDS)


def _made_here(
    recipe: Recipe, reader: Reader, epoch: int, pin: Callable[[Any], Any] | None
) -> Iterator[tuple[Any, Sequence[float]]]:
    """Makes each batch in the trainer's own thread."""
    maker, collate, waits = Maker(recipe), recipe.collate, list(Spent())
    only_collates = not (recipe.augment or recipe.view.transforms)

    # This is `Making`, unrolled: after a step, every call runs cold and takes 5 µs.
    def make() -> tuple[Any, Sequence[float]]:
        outer, this_thread.waits = this_thread.waits, (spent := waits[:])
        try:
            indices, records = reader.take()
        finally:
            this_thread.waits = outer
        started = time.perf_counter()
        if only_collates and collate and records:
            batch = collate(records)
        else:
            batch = maker.batch(Ticket(0, epoch, indices), records)
        batch = pin(batch) if pin else batch
        spent[TRANSFORM] += time.perf_counter() - started
        return batch, spent

    return iter(make, None)


def _seed_for(start: Start) -> int:
    key = "{seed}/{epoch}/{offset}/{rank}".format(**start.state, rank=start.rank)
    return int.from_bytes(hashlib.shake_128(key.encode()).digest(8), "little")
