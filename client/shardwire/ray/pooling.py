"""A pool of Ray actors that make the batches of loaders and streams."""

import atexit
import contextlib
import itertools
import os
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import ray

from shardwire.ray.dispatcher import Client, Dispatcher
from shardwire.ray.job import Job
from shardwire.ray.worker import ShardwireWorker, dumps
from shardwire.transport.cluster.retry import DEFAULT_TIMEOUT_SECONDS, checked_seconds
from shardwire.workers.tasks import Events, Recipe, Task, Workers
from shardwire_core.arguments import checked_integer
from shardwire_core.errors import ConfigError, ShardwireError

# An actor's threads. Each loader keeps two tasks on it, so that one reads while one transforms.
_CALLS_AT_ONCE = 16
_OPTION_OF = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}

_numbers = itertools.count()


def pool(
    workers: int,
    *,
    resources: Mapping[str, float] | None = None,
    placement_timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> "Pool":
    """Starts actors on the Ray cluster that read, map, augment and collate for this process.

        with shardwire.ray.pool(workers=64) as pool:
            loader = shardwire.torch.DataLoader(source.map(decode), 256, augment=flip, pool=pool)
            batches = source.map(decode).stream(plan, pool=pool)

    It returns once one actor runs, and the others join as Ray finds room for them. Each actor gets
    the pickled source and functions, and reads for itself. So every node needs shardwire and the
    functions' modules, and must reach the source's servers or see its files under the same paths.

    Args:
        workers: How many actors.
        resources: What each reserves: one `CPU`, unless this says otherwise. A custom resource, as
            in `{"decode": 1}`, keeps actors on the nodes that have it.
        placement_timeout: Seconds to wait while no actor runs, now or later.

    Raises:
        UnavailableError: Ray found no room for any actor, or none could start.
    """
    workers = checked_integer("workers", workers, least=1)
    timeout = checked_seconds("placement_timeout", placement_timeout)
    if not isinstance(resources, Mapping | None):
        raise ConfigError(f"resources are amounts by name, as in {{'CPU': 2}}, not {resources!r}.")
    wanted = {"CPU": 1, **(resources or {})}
    remote: Any = ray.remote  # whose annotations lack most options
    try:
        actor_class = remote(
            **{option: wanted[name] for name, option in _OPTION_OF.items() if name in wanted},
            resources={name: wanted[name] for name in wanted.keys() - _OPTION_OF},
            max_concurrency=_CALLS_AT_ONCE,
            scheduling_strategy="SPREAD",  # which also keeps out of the trainer's placement group
            enable_task_events=False,
        )(ShardwireWorker)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray cannot reserve the resources {wanted}: {error}") from None
    return Pool(Dispatcher(Job(), actor_class, wanted, timeout), workers)


class Pool(contextlib.AbstractContextManager["Pool"]):
    """Actors that the loaders and streams of one process share, until `close` or its end.

    An actor that dies is replaced, and its batches are made again. No batch depends on which actor
    made it, or on how many there are.
    """

    def __init__(self, dispatcher: Dispatcher, workers: int) -> None:
        self._dispatcher = dispatcher
        atexit.register(self.close)  # before Ray's own hook
        try:
            self.resize(workers)
            dispatcher.started.result()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"Pool(workers={self._dispatcher.size}, running={self.running})"

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A pool stays in the process that made it; make one in each rank.")

    @property
    def running(self) -> int:
        """How many actors have started and are not known to have died."""
        return self._dispatcher.running

    def resize(self, workers: int) -> None:
        """Sets the number of actors, also in the middle of an epoch. It returns at once."""
        workers = checked_integer("workers", workers, least=1)
        self._check_open()
        self._dispatcher.post(partial(self._dispatcher.resize, workers))

    def close(self) -> None:
        """Removes the actors. Loaders and streams that still use them raise an error."""
        atexit.unregister(self.close)
        if os.getpid() == self._dispatcher.job.process:
            self._dispatcher.close()

    def workers_for(self, recipe: Recipe) -> Workers:
        self._check_open()
        try:
            data = dumps(recipe)
        except Exception as error:
            raise ConfigError(
                f"The source {recipe.view.name!r} and its functions must be pickled to reach the "
                f"pool's actors, but that failed: {error}"
            ) from error
        return _Workers(self._dispatcher, Client(next(_numbers), ray.put(data)))

    def _check_open(self) -> None:
        if os.getpid() != self._dispatcher.job.process:
            raise ShardwireError(
                "A pool stays in the process that made it, since Ray hangs after a fork.",
                reason="closed",
            )
        if error := self._dispatcher.ended():
            raise error


class _Workers:
    """The actors as one loader or stream sees them."""

    def __init__(self, dispatcher: Dispatcher, client: Client) -> None:
        self._dispatcher, self._client = dispatcher, client

    def report_to(self, events: Events | None) -> None:
        self._dispatcher.report_to(self._client, events)

    def submit(self, worker: Hashable, task: Task) -> None:
        self._dispatcher.post(partial(self._dispatcher.submit, self._client, worker, task))

    def close(self) -> None:
        self._dispatcher.post(partial(self._dispatcher.drop, self._client))
