"""The Ray actor that makes batches, and the form in which they travel to the trainer.

Ray sends a value under 100 KiB with its reply. A larger one goes through the object stores of both
nodes, at about 10 ms of CPU. So a result of middling size is returned as several small values.
"""

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from ray import cloudpickle

from shardwire.ray.job import node_address
from shardwire.transport.endpoints import is_loopback
from shardwire.transport.lookup import listens
from shardwire.views.dataset import DatasetView
from shardwire.workers.maker import Maker
from shardwire.workers.pickling import pickled
from shardwire.workers.tasks import Outcome, Recipe, Result, Task
from shardwire_core.arrays import Bytes
from shardwire_core.errors import AuthError, ConfigError, DatasetChangedError, UnavailableError

_Packed: TypeAlias = tuple[bytes, list[Bytes]]

dumps: Callable[[Any], bytes] = cloudpickle.dumps  # which also takes lambdas and local classes

_LEAST_APART_BYTES = 64 << 10  # less is sooner copied along with the pickle
_PART_BYTES = 96 << 10
_MOST_PARTS = 16  # beyond which the object store is cheaper
_NEEDS: dict[Any, str] = {
    (ConfigError, DatasetChangedError): "the same files under the same paths, or a served source",
    UnavailableError: "to reach the source's servers or its store",
    AuthError: "its own token_file and SHARDWIRE_* variables, since neither is sent to it",
}


class ShardwireWorker:  # Ray shows this name in its logs and its dashboard
    """Holds the recipes of a pool's loaders and streams, by number. Calls run on threads."""

    def __init__(self) -> None:
        self._node = node_address()
        self._makers: dict[int, tuple[Maker, Recipe]] = {}

    def node(self) -> str:
        return self._node

    def stay(self) -> None:
        """Never returns, so that the call fails when this actor dies, even if it is idle."""
        threading.Event().wait()

    def load(self, number: int, data: bytes, trainers_node: str) -> ConfigError | None:
        """Takes a recipe. An error is returned, since Ray wraps one that is raised."""
        try:
            recipe: Recipe = pickle.loads(data)
        except Exception as error:
            return ConfigError(
                f"The Ray node {self._node} cannot load the source and its functions "
                f"({type(error).__name__}: {error}). Every node needs the modules that they use."
            )
        for dataset in recipe.view.datasets:
            if self._node != trainers_node and _is_out_of_reach(dataset):
                return ConfigError(
                    f"{dataset.name!r} is served on the trainer's loopback, which the Ray node "
                    f"{self._node} cannot reach. Connect by an address that every node can reach, "
                    "or use shardwire.ray.serve."
                )
        maker = Maker(recipe, away=True, keyed=True, pack=_pack, dumps=dumps)
        self._makers[number] = maker, recipe
        return None

    def drop(self, number: int) -> None:
        if loaded := self._makers.pop(number, None):
            for dataset in loaded[1].view.datasets:
                dataset.transport.close()

    def run(self, number: int, task: Task, parts: int) -> Any:
        """Returns `parts` values: the pieces of a pickled result, or else the result and Nones."""
        result = self._result(number, task)
        if parts == 1:
            return result
        if result and size_of(result) <= parts * _PART_BYTES:
            data = pickle.dumps(result, 5)
            step = -(-len(data) // parts)
            return [data[at * step : (at + 1) * step] for at in range(parts)]
        return [result, *[None] * (parts - 1)]

    def _result(self, number: int, task: Task) -> Result | None:
        if not (loaded := self._makers.get(number)):  # it was dropped while the task was on its way
            return None
        result = loaded[0].run(task)
        if error := result.outcomes[-1].error:
            for kinds, need in _NEEDS.items():
                if isinstance(error, kinds):
                    error.add_note(f"This was on the Ray node {self._node}. Each needs {need}.")
            # An error that Ray failed to unpickle would take the batches before it along.
            result.outcomes[-1] = Outcome((dumps(error), []), Exception())
        return result


def parts_for(size: float) -> int:
    """Says how many values to ask for, if a result is expected to have about that many bytes."""
    parts = 1 + int(1.2 * size / _PART_BYTES)
    return parts if parts <= _MOST_PARTS else 1


def size_of(result: Result) -> int:
    return sum(outcome.size for outcome in result.outcomes)


def joined(*parts: Any) -> Result | None:
    """Puts together what `run` has returned."""
    result: Result | None = pickle.loads(b"".join(parts)) if type(parts[0]) is bytes else parts[0]
    return result


def unpacked(result: Result) -> Result:
    """Copies a result out of the object store, whose arrays are read-only and pin its memory."""
    started, outcomes = time.perf_counter(), []
    for outcome in result.outcomes:
        stream, buffers = outcome.batch
        try:
            value = pickle.loads(stream, buffers=map(np.copy, buffers))
        except Exception as error:
            error.add_note("Raised while the trainer unpickled what a Ray actor had made.")
            outcomes.append(Outcome(None, error))
        else:
            outcomes.append(
                Outcome(None, value) if outcome.error else outcome._replace(batch=value)
            )
    return result.handed_over(outcomes, started)


def _pack(batch: Any) -> tuple[_Packed, int]:
    *buffers, stream = parts = pickled(batch, _LEAST_APART_BYTES, cloudpickle.Pickler)
    # Ray reads them only after the task's last batch, and a collate_fn may reuse its arrays.
    copies = [np.frombuffer(buffer, np.uint8).copy() for buffer in buffers]
    return (bytes(stream), copies), sum(map(len, parts))


def _is_out_of_reach(dataset: DatasetView) -> bool:
    """Says whether its servers are on loopback, and not on this machine's."""
    endpoints = dataset.waits_for
    if not isinstance(endpoints, tuple) or not all(map(is_loopback, endpoints)):
        return False
    return not any(map(listens, endpoints))
