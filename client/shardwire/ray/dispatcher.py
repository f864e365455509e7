"""Keeps a pool's actors alive, and carries tasks and results between them and the pipelines.

All its state belongs to one thread, to which other threads and Ray's futures post steps. That
thread never waits inside Ray, which would end the process if Ray were shut down meanwhile.

Which actor gets a task is each pipeline's decision. But a pipeline blames a record for the deaths
of its workers, so a suspect task starts only on an actor that has just answered, and that runs
nothing else for any pipeline.
"""

import contextlib
import itertools
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayTaskError

from shardwire.ray.job import Job, node_address
from shardwire.ray.worker import joined, parts_for, size_of, unpacked
from shardwire.workers.tasks import Events, Task
from shardwire_core.errors import ConfigError, ShardwireError, UnavailableError

_TICK_SECONDS = 0.5  # between looks at the time limits, and between tries of a start that fails
_QUIET_SECONDS = 15.0  # longer than actors take to start where there is room

_log = logging.getLogger("shardwire")


@dataclass(eq=False)
class Client:
    """A loader or a stream."""

    number: int
    recipe: Any  # pickled, in the object store
    events: Events | None = None
    error: ShardwireError | None = None
    batch_bytes: float = 0  # in the latest result
    deaths: int | None = 0  # of actors as they loaded the recipe, until one has survived that


@dataclass(eq=False)
class _Actor:
    handle: Any
    node: str | None = None  # once it runs
    loaded: dict[Client, bool] = field(default_factory=dict)  # False while the recipe is on its way
    waiting: deque[tuple[Client, Task]] = field(default_factory=deque)
    sent: list[tuple[Client, Task]] = field(default_factory=list)
    pinged: bool = False  # whether a suspect is waiting for its answer


class Dispatcher:
    def __init__(
        self, job: Job, actor_class: Any, resources: dict[str, float], timeout: float
    ) -> None:
        self.job, self.node = job, node_address()
        self.size = self.running = 0
        self.started: Future[None] = Future()  # ends when the first actor runs, or cannot
        self._actor_class, self._resources, self._timeout = actor_class, resources, timeout
        self._actors: dict[_Actor, None] = {}  # oldest first
        self._clients: set[Client] = set()
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._to_tell: dict[Client, Events] = {}  # of the end, even before their step is taken
        self._end: ShardwireError | None = None
        self._last_running = self._short_since = time.monotonic()
        self._start_failure = ""
        self._thread = threading.Thread(target=self._run, name="shardwire-pool", daemon=True)
        self._thread.start()

    # For any thread.

    def post(self, step: Callable[[], None]) -> None:
        if not self._end:
            self._steps.put(step)

    def ended(self) -> ShardwireError | None:
        if not self._end and not self.job.is_current:
            self._end = ShardwireError("Ray was shut down, and its pool with it.", reason="closed")
        return self._end and self._end.replace()

    def report_to(self, client: Client, events: Events | None) -> None:
        if events:
            self._to_tell[client] = events
        else:
            self._to_tell.pop(client, None)
        self.post(partial(self._attach, client, events))
        if self._end:
            self._tell_the_end()

    def close(self) -> None:
        self._end = self._end or ShardwireError("The Ray pool is closed.", reason="closed")
        self._steps.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    # Steps.

    def resize(self, size: int) -> None:
        self.size, self._short_since = size, time.monotonic()
        for actor in sorted(self._actors, key=lambda actor: actor.node is None)[size:]:
            self._remove(actor, None)
        self._fill()

    def submit(self, client: Client, actor: Any, task: Task) -> None:
        if actor in self._actors:  # or else its pipeline has been told
            actor.waiting.append((client, task))
            self._send(actor)

    def drop(self, client: Client) -> None:
        self._attach(client, None)
        self._clients.discard(client)
        for actor in self._actors:
            if actor.loaded.pop(client, False):
                actor.handle.drop.remote(client.number)

    def _run(self) -> None:
        next_tick = 0.0
        try:
            while True:
                step: Callable[[], None] = self._tick
                if (wait := next_tick - time.monotonic()) <= 0:
                    next_tick = time.monotonic() + _TICK_SECONDS
                else:
                    with contextlib.suppress(queue.Empty):
                        step = self._steps.get(timeout=wait)
                if self.ended():
                    break
                step()
        except BaseException as error:
            self._end = ShardwireError(f"The Ray pool failed: {error!r}")
            _log.exception("The Ray pool failed.")
        self._wind_up()

    def _wind_up(self) -> None:
        if not self.started.done():
            self.started.set_exception(self.ended())
        self._tell_the_end()
        while self._actors and self.job.is_current:
            ray.kill(self._actors.popitem()[0].handle)
        self._clients.clear()
        self._steps = queue.SimpleQueue()  # lets go of results
        self.running = 0

    def _tell_the_end(self) -> None:
        for events in list(self._to_tell.values()):
            if error := self.ended():
                events.failed(error)

    def _tick(self) -> None:
        self._fill()
        now = time.monotonic()
        if self.running < self.size and now - self._short_since > _QUIET_SECONDS:
            self._short_since = math.inf  # once is enough
            _log.warning("%d of the pool's %d actors run. %s", self.running, self.size, self._why())
        waiting = [client.events for client in self._clients if client.events]
        if self.running or (self.started.done() and not waiting):
            self._last_running = now
        elif now - self._last_running > self._timeout:
            text = f"No actor of the pool has run for {self._timeout:g} s. {self._why()}"
            if not self.started.done():
                self._end = UnavailableError(text, reason="timeout")
            for events in waiting:
                events.failed(UnavailableError(text, reason="timeout"))

    def _why(self) -> str:
        return self._start_failure or (
            f"Each needs {self._resources}, and Ray has yet to find room or to start it; add "
            "nodes, ask for less, or raise placement_timeout."
        )

    def _expect(self, actor: _Actor, call: Any, then: Callable[..., None]) -> None:
        """Gives the values that a call returns to `then`. If it fails, the actor is removed."""
        futures = [each.future() for each in (call if isinstance(call, list) else [call])]
        ended = itertools.count(1)

        def note(_: Future[Any]) -> None:
            if next(ended) == len(futures):
                self.post(answered)

        def answered() -> None:
            answers = futures.copy()
            futures.clear()  # they refer to `note`, and a cycle would hold on to the batches
            if actor in self._actors:
                if errors := [error for each in answers if (error := each.exception())]:
                    self._failed(actor, errors[0])
                else:
                    then(*(each.result() for each in answers))

        for future in futures.copy():
            future.add_done_callback(note)

    def _fill(self) -> None:
        while len(self._actors) < self.size:
            actor = _Actor(self._actor_class.remote())
            self._actors[actor] = None
            self._expect(actor, actor.handle.node.remote(), partial(self._runs, actor))

    def _runs(self, actor: _Actor, node: str) -> None:
        actor.node, self._start_failure = node, ""
        self.running += 1
        self._expect(actor, actor.handle.stay.remote(), lambda _: None)
        if not self.started.done():
            self.started.set_result(None)
        for client in self._clients:
            self._load(actor, client)

    def _failed(self, actor: _Actor, error: BaseException) -> None:
        if actor.node is None:
            self._remove(actor, None)
            said = str(error).strip().rpartition("\n")[2]
            self._start_failure = f"One failed to start. Is shardwire on every node? {said}"
            if getattr(error, "actor_init_failed", False) and not self.started.done():
                self._end = UnavailableError(self._start_failure)
            return
        kind = repr(error.cause) if isinstance(error, RayTaskError) else type(error).__name__
        cause = f"{kind} on the Ray node {actor.node}"
        for client, loaded in actor.loaded.items():
            if not loaded and client.deaths is not None:
                client.deaths += 1
                if client.deaths > 2 * self.size:  # more than a lost node explains
                    text = f"Loading the source and its functions kills each actor ({cause})."
                    self._refuse(client, ShardwireError(text, reason="worker"))
        self._remove(actor, cause)
        self._fill()

    def _remove(self, actor: _Actor, cause: str | None) -> None:
        if self.running == self.size:
            self._short_since = time.monotonic()
        del self._actors[actor]
        self.running -= actor.node is not None
        ray.kill(actor.handle)  # it may only be out of reach
        for client in actor.loaded:
            if client.events:
                busy = any(each is client for each, _ in actor.sent)
                client.events.lost(actor, cause if busy else None)

    def _attach(self, client: Client, events: Events | None) -> None:
        client.events = events
        for actor in self._actors:
            actor.waiting = deque(each for each in actor.waiting if each[0] is not client)
            self._send(actor)
        if events and client.error:
            events.failed(client.error.replace())
        elif events:
            self._clients.add(client)
            for actor in self._actors:
                if actor.loaded.get(client):
                    events.joined(actor)
                elif actor.node and client not in actor.loaded:
                    self._load(actor, client)

    def _load(self, actor: _Actor, client: Client) -> None:
        def loaded(error: ConfigError | None) -> None:
            if client not in actor.loaded:
                actor.handle.drop.remote(client.number)
            elif error:
                self._refuse(client, error)
            else:
                actor.loaded[client], client.deaths = True, None
                if client.events:
                    client.events.joined(actor)

        if not client.error:
            actor.loaded[client] = False
            call = actor.handle.load.remote(client.number, client.recipe, self.node)
            self._expect(actor, call, loaded)

    def _refuse(self, client: Client, error: ShardwireError) -> None:
        client.error = error
        if client.events:
            client.events.failed(error.replace())

    def _send(self, actor: _Actor, answered: bool = False) -> None:
        def pinged(_: str) -> None:
            actor.pinged = False
            self._send(actor, answered=True)

        while actor.waiting and not (actor.pinged or any(task.suspect for _, task in actor.sent)):
            client, task = entry = actor.waiting[0]
            if task.suspect and actor.sent:
                return
            if task.suspect and not answered:
                actor.pinged = True
                self._expect(actor, actor.handle.node.remote(), pinged)
                return
            actor.sent.append(actor.waiting.popleft())
            parts = parts_for(client.batch_bytes * len(task.tickets))
            call = actor.handle.run.options(num_returns=parts).remote(client.number, task, parts)
            self._expect(actor, call, partial(self._finished, actor, entry))

    def _finished(self, actor: _Actor, entry: tuple[Client, Task], *parts: Any) -> None:
        actor.sent = [each for each in actor.sent if each is not entry]
        self._send(actor)
        client = entry[0]
        if client.events and (result := joined(*parts)):
            client.batch_bytes = size_of(result) / len(result.outcomes)
            client.events.finished(actor, unpacked(result))
