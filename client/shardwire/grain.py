"""A plan's batches as a Grain dataset, fetched ahead and checkpointed by the plan's own state.

`mp_prefetch` gives worker w of n the batches w, w + n, ... and takes from the workers in turn,
which is the plan's order again. Grain checkpoints each worker apart. A worker's state is the
position just after the last batch that it delivered, so the furthest of them is the run's.
"""

import bisect
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from reprlib import repr as brief
from typing import Any

from shardwire.order.plan import Plan, check_plan_length
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES, Stream
from shardwire.sources.grain_stats import record_bytes, record_stage
from shardwire.sources.source import Source, check_source
from shardwire_core.errors import ConfigError
from shardwire_core.extras import require

require("grain")

import grain  # type: ignore[import-untyped, import-not-found, unused-ignore]  # noqa: E402

__all__ = ["dataset", "plan_state"]

_WORKER_KEY = "worker"
_POSITION_KEYS = ("epoch", "offset", "records_seen")


def dataset(source: Source, plan: Plan, *, max_bytes: int = DEFAULT_MAX_BYTES) -> grain.IterDataset:
    """Returns a Grain dataset with a list of records for each batch of `plan`, fetched ahead.

        batches = iter(shardwire.grain.dataset(source, plan).map(collate))

    `get_state()` is the plan's state, and restores on any ranks and batch size. Under `mp_prefetch`
    it needs the same workers and global batch size; otherwise use `plan_state`. After an error,
    `next` tries the same batch again. `max_bytes` bounds what each iterator reads ahead. Grain's
    execution summary shows the wait for batches, and its read metrics have the label `shardwire`.
    """
    check_source(source)
    if not isinstance(plan, Plan):
        raise ConfigError(f"A shardwire.Plan is needed, to checkpoint by, not {brief(plan)}.")
    check_plan_length(plan, source.name, len(source))
    plan.state(0)  # refuses a slice with a step now, and not at the first checkpoint
    return _Batches(source, plan, max_bytes)


def plan_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Finds the plan's position in the `get_state()` of a pipeline that begins with `dataset`.

        saved = shardwire.grain.plan_state(batches.get_state())
        shardwire.Plan(source, batch_size=64, rank=2, world_size=3, state=saved)

    It is exact when every later stage gives one element for each that it takes, unlike `filter`
    or packing. The state of later stages is not kept, so `random_map` starts anew.
    """
    found = list(_plan_states(state))
    if not found:
        raise ConfigError(
            f"There is no plan state in {brief(state)}; pass the get_state() of a pipeline that "
            "begins with shardwire.grain.dataset."
        )
    # Workers may stand on both sides of the end of an epoch in which the source grew.
    runs = [_without(_ungrown(each), _WORKER_KEY, *_POSITION_KEYS) for each in found]
    if any(run != runs[0] for run in runs):
        raise ConfigError(
            "The state holds several plans, so it has no one position; restore it with "
            "set_state, or join the sources with shardwire.mix under one plan."
        )
    return _without(max(found, key=_position), _WORKER_KEY)


class _Batches(grain.IterDataset):  # type: ignore[misc]
    def __init__(self, source: Source, plan: Plan, max_bytes: int) -> None:
        super().__init__()
        self.source, self.plan, self.max_bytes = source, plan, max_bytes
        self.worker, self.workers = 0, 1

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Takes a worker's share, always round robin: a sequential one would lose the order."""
        self.worker, self.workers = sl.start or 0, sl.step or 1

    def __iter__(self) -> "_BatchIterator":
        return _BatchIterator(self)

    def __str__(self) -> str:
        return f"shardwire.grain.dataset({self.source.name})"


class _BatchIterator(grain.DatasetIterator):  # type: ignore[misc]
    def __init__(self, batches: _Batches) -> None:
        super().__init__()
        self._source, self._plan, self._max_bytes = batches.source, batches.plan, batches.max_bytes
        self._worker, self._workers = batches.worker, batches.workers
        self._stream: Stream | None = None
        self._begin(self._plan, follows_own_batch=False)

    def __next__(self) -> list[Any]:
        started = time.perf_counter()
        stream = self._started()
        try:
            batch = next(stream)
        except Exception:
            self._stop()  # so that the next call tries the same batch again
            raise
        self._delivered = self._due + 1
        self._due += self._workers
        self._follows_own_batch = True
        record_stage(self, batch, time.perf_counter() - started)
        return batch

    def get_state(self) -> dict[str, Any]:
        state = self._rest.state(self._delivered)
        if self._workers > 1 and self._follows_own_batch:
            state[_WORKER_KEY] = self._share()
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        try:
            rest = _resumed(self._plan, state)
            share = state.get(_WORKER_KEY)
            if share is not None and state["length"] != self._plan.length:
                raise ConfigError(
                    "Workers that stand at different positions cannot take in new records alike. "
                    "Start a new plan with state=shardwire.grain.plan_state(saved)."
                )
            if share not in (None, self._share()):
                raise ConfigError(
                    f"The state is that of a worker with {share}, but this one has "
                    f"{self._share()}. To change these, start a new plan with "
                    "state=shardwire.grain.plan_state(saved)."
                )
        except ConfigError as refusal:
            if not multiprocessing.current_process().name.startswith("grain-process-prefetch"):
                raise
            # Grain's trainer can wait forever for a worker whose set_state raised.
            self._refusal: ConfigError | None = refusal
        else:
            self._begin(rest, follows_own_batch=share is not None)

    def start_prefetch(self) -> None:
        self._started()

    def close(self) -> None:
        self._closed = True
        self._stop()

    def __str__(self) -> str:
        return f"shardwire.grain.dataset({self._source.name})"

    def _begin(self, rest: Plan, follows_own_batch: bool) -> None:
        self._stop()
        self._rest = rest
        self._refusal = None
        self._follows_own_batch = follows_own_batch
        self._delivered = 0  # batches of `rest` up to the last one returned, other workers' too
        self._due: int = self._workers - 1 if follows_own_batch else self._worker

    def _share(self) -> dict[str, Any]:
        """Returns the settings that decide what other workers read between two of our batches."""
        return {
            "index": self._worker,
            "num_workers": self._workers,
            "global_batch_size": self._plan.batch_size * self._plan.world_size,
            "drops_tail": self._plan.tail == "drop",
            **({"spreads_tail": True} if self._plan.tail == "spread" else {}),
        }

    def _started(self) -> Stream:
        if self._closed:
            raise ValueError(f"The iterator of {self} is closed.")
        if self._refusal is not None:
            raise self._refusal
        if self._stream is None:
            own = self._rest[self._due :: self._workers]
            self._stream = self._source._stream(own, self._max_bytes, record_bytes)
        return self._stream

    def _stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


def _resumed(plan: Plan, state: Mapping[str, Any]) -> Plan:
    """Resumes a plan so that a slice such as `plan[:100]` still ends where it did."""
    rest = plan._from(plan._read(state))  # a pipeline at its end is restored as it was
    if plan.num_batches is None:
        return rest
    end = _position(plan.state(plan.num_batches))
    most = rest.num_batches
    if most is None:
        most = (end[0] - rest.start_epoch + 1) * rest.batches_per_epoch
    return rest[: bisect.bisect_left(range(most), end, key=lambda k: _position(rest.state(k)))]


def _position(state: Mapping[str, Any]) -> tuple[int, int]:
    return state["epoch"], state["offset"]


def _plan_states(state: object) -> Iterator[Mapping[str, Any]]:
    """Searches by shape, because how Grain nests the states of its stages is private."""
    if isinstance(state, Mapping):
        if all(key in state for key in _POSITION_KEYS):
            yield state
        else:
            yield from _plan_states(list(state.values()))
    elif isinstance(state, list | tuple):
        for part in state:
            yield from _plan_states(part)


def _ungrown(state: Mapping[str, Any]) -> Mapping[str, Any]:
    parts = state.get("parts")
    return {**_without(state, "parts"), "order": parts[0]["order"]} if parts else state


def _without(state: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in keys}
