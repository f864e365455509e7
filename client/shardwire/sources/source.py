"""Reads a dataset like a list, wherever its records are."""

import copy
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar, overload

import numpy as np

from shardwire.order.blocks import Blocks
from shardwire.order.order import Layout
from shardwire.order.plan import Plan
from shardwire.prefetch.coalesce import Coalescer
from shardwire.prefetch.prefetcher import OnRead
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES, Stream, checked_max_bytes
from shardwire.prefetch.waits import Adviser, feeds_another
from shardwire.prefetch.window import MOST_SPAN_RECORDS
from shardwire.sources import selection
from shardwire.sources.grain_stats import record_read
from shardwire.transport.stats import summary
from shardwire.views.bucketed import Buckets
from shardwire.views.documents import documents_of
from shardwire.views.layout import content_of, layout_of
from shardwire.views.mapped import Mapped
from shardwire.views.origins import Origin
from shardwire.views.packed import Packs
from shardwire.views.selected import Picks, Runs, Selected
from shardwire.views.view import View, checked_for, count_wait, finished, innermost_first, read_all
from shardwire_core.arguments import checked_flag, checked_integer
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.indices import Indices, checked_index
from shardwire_core.per_process import PerProcess
from shardwire_core.threads import Group, submit
from shardwire_protos.shard_map import ShardMap

if TYPE_CHECKING:
    from shardwire.prefetch.async_stream import AsyncStream
    from shardwire.workers.pipeline import Pipeline
    from shardwire.workers.tasks import Pool

_S = TypeVar("_S", bound="Stream | Pipeline")

# The batch that is due may exceed max_bytes, so plain iteration keeps its batches small.
_ITERATION_BATCH = 64
_ASYNC_READS = 8  # that run at once for the same servers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SourceMap(ShardMap):
    view: View

    def locate(self, indices: Indices) -> tuple[Ints, Ints]:
        """Returns the shard of each of these records, and its index within that shard."""
        whole = self.view.datasets[0].description.shard_map
        return whole.locate(self.view.locate(checked_for(self.view, indices)))


class Source:
    """Records by index. Get one from `shardwire.connect` or `shardwire.open`.

    Indices are Python or NumPy integers, which may repeat; negative ones count from the end. A
    message costs as much as a thousand small records, so prefer `stream`, then `get_batch`.

    A source may be shared among threads, pickled, and used after a fork. A pickled one holds its
    endpoints or paths and any token passed as an argument, and connects on first use. All the
    sources of a process share 40 threads, and each stream has up to five of its own, or 14 with a
    larger `max_bytes`.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._length = view.length
        self._advice: set[str] = set()  # that plans have given; workers get it too
        self._coalescer: PerProcess[Coalescer] = PerProcess()
        self._adviser: PerProcess[Adviser] = PerProcess()
        self._streams: PerProcess[weakref.WeakValueDictionary[int, Stream | Pipeline]] = (
            PerProcess()
        )

    def __getstate__(self) -> tuple[list[View], dict[str, Any]]:
        # pickle recurses, but not into what it has written already.
        return innermost_first(self._view), vars(self)

    def __setstate__(self, state: tuple[list[View], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    @property
    def name(self) -> str:
        return self._view.name

    @property
    def fingerprint(self) -> str:
        """Identifies the records and their order, wherever they are stored."""
        return self._view.fingerprint

    @property
    def content_hash(self) -> str | None:
        """Identifies the bytes of its files far more closely. None if some are in a store."""
        return content_of(self._view)

    @property
    def shard_map(self) -> ShardMap:
        """The shards of the dataset that it reads. Its `locate` takes this source's indices."""
        if len(self._view.datasets) > 1:
            raise AttributeError("A source of several datasets has no shard map; each of them has.")
        whole = self._view.datasets[0].description.shard_map
        return _SourceMap(**whole.__getstate__(), view=self._view)

    def _layout(self, blocks: Blocks | None) -> Layout:
        return layout_of(self._view, blocks)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        # Grain compares this when it restores a checkpoint: it holds no address and never changes.
        return f"Source({self.name!r}, length={self._length}, fingerprint={self.fingerprint!r})"

    def _repr_html_(self) -> str:
        """What `shardwire inspect` prints, for a notebook. Runs no `map` and no pickle's code."""
        from shardwire.inspection.display import as_html

        return as_html(self._view)

    @overload
    def __getitem__(self, index: slice) -> "Source": ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """One record, or a source for a slice. Reads from several threads share their messages."""
        if isinstance(index, slice):
            return self._picked(Runs.of(range(self._length)[index]))
        # A plan's indices, which are NumPy's, run on past the length of a mix.
        reach = self._view.reach if isinstance(index, np.integer) else 0
        checked = checked_index(index, self._length, self.name, reach)
        started = time.perf_counter()
        record = self._coalescer.get(lambda: Coalescer(self._view)).read(checked)
        return self._finish(np.array([checked]), [record], started)[0]

    def get_batch(self, indices: Indices) -> list[Any]:
        """Returns the records at `indices`, in that order."""
        return self._batch(checked_for(self._view, indices), threading.Event())

    def _batch(self, indices: Ints, cancelled: threading.Event) -> list[Any]:
        if len(indices) > MOST_SPAN_RECORDS:
            with self._scan([indices]) as batches:  # several messages at a time
                return next(batches)
        started = time.perf_counter()
        records = read_all(self._view, indices, cancelled)
        return self._finish(indices, records, started)

    def _finish(self, indices: Ints, records: list[Any], started: float) -> list[Any]:
        seconds = time.perf_counter() - started
        count_wait(self._view, seconds)
        record_read(records, seconds)
        return finished(self._view, indices, records)

    __getitems__ = get_batch

    async def aget_batch(self, indices: Indices) -> list[Any]:
        """Reads as `get_batch` does, without blocking the event loop."""
        import asyncio  # which is a tenth of the time to the first batch

        checked, cancelled = checked_for(self._view, indices), threading.Event()
        # Grouped by whom they wait for, so that a dead server holds up no other source.
        servers = frozenset(dataset.waits_for for dataset in self._view.datasets)
        try:
            read = submit(Group(servers, _ASYNC_READS), lambda: self._batch(checked, cancelled))
            return await asyncio.wrap_future(read)
        finally:
            cancelled.set()

    def __iter__(self) -> Iterator[Any]:
        """Yields every record in order, fetched ahead."""
        with self._scan(Plan(self, _ITERATION_BATCH, shuffle=False)) as batches:
            for batch in batches:
                yield from batch

    def _records(self, plan: Iterable[Indices], max_bytes: int) -> Iterator[Any]:
        with self.stream(plan, max_bytes) as batches:
            for batch in batches:
                yield from batch

    @overload
    def stream(
        self, plan: Iterable[Indices], max_bytes: int = ..., *, pool: None = None
    ) -> Stream: ...

    @overload
    def stream(
        self, plan: Iterable[Indices], max_bytes: int = ..., *, pool: "Pool"
    ) -> "Pipeline": ...

    def stream(
        self,
        plan: Iterable[Indices],
        max_bytes: int = DEFAULT_MAX_BYTES,
        *,
        pool: "Pool | None" = None,
    ) -> "Stream | Pipeline":
        """Fetches a batch of records for each batch of indices in `plan`, in the background.

            with source.stream(plan) as batches:
                for batch in batches:
                    ...

        `plan` is any iterable of index sequences, and another thread iterates it ahead of the
        consumer. Records in flight or waiting, counted after decompression, stay within
        `max_bytes`. But the batch that is due is always let in, and a run of huge records can
        exceed it by three of them. Only a `Plan`, or a slice of one, lets servers load its blocks
        ahead. With a `pool` from `shardwire.ray.pool`, its actors read and map the records.
        """
        if pool is not None:
            from shardwire.workers.pipeline import stream_on

            return self._kept(stream_on(pool, self._view, plan, checked_max_bytes(max_bytes)))
        return self._stream(plan, max_bytes)

    def _stream(
        self, plan: Iterable[Indices], max_bytes: int, on_read: OnRead | None = None
    ) -> Stream:
        adviser = None if feeds_another() else self._adviser.get(lambda: Adviser(self._view))
        return self._kept(Stream(self._view, max_bytes, adviser, on_read))._start(plan)

    def _scan(self, plan: Iterable[Indices]) -> Stream:
        """Streams for a consumer that is no trainer, and so gets no advice when it waits."""
        return self._kept(Stream(self._view, DEFAULT_MAX_BYTES))._start(plan)

    def _kept(self, stream: _S) -> _S:
        """Remembers a stream, for `close`."""
        self._streams.get(weakref.WeakValueDictionary)[id(stream)] = stream
        return stream

    def astream(self, plan: Iterable[Indices], max_bytes: int = DEFAULT_MAX_BYTES) -> "AsyncStream":
        """Streams as `stream` does, for `async with` and `async for`."""
        from shardwire.prefetch.async_stream import AsyncStream

        return AsyncStream(self.stream(plan, max_bytes))

    def map(
        self,
        function: Callable[[Any], Any],
        on_error: Callable[[Any, Exception], Any] | None = None,
    ) -> Self:
        """Returns a source of `function(record)`, with the same fingerprint.

        The function runs in the thread that takes the records. If it raises, `on_error(record,
        error)` may return a substitute, which is logged and counted.
        """
        if not callable(function) or not (on_error is None or callable(on_error)):
            raise TypeError("map takes functions: function(record) and on_error(record, error).")
        return self._over(Mapped(self._view, function, on_error))

    def select(self, indices: Indices | Iterable[bool]) -> "Source":
        """Makes a source of the records at `indices`, or of those where a mask of bools is true.

        The indices are kept at 8 bytes each, unless they are a range.
        """
        return self._picked(selection.selected(indices, self._length, self.name))

    def filter(self, function: Callable[[Any], object], cache_key: str | None = None) -> "Source":
        """Reads every record once, now, and selects those for which `function(record)` is true.

        The fingerprint comes from the indices kept. With a `cache_key`, they are stored for this
        data, and later calls read nothing: change it whenever `function` or an earlier map changes.
        """
        return self._picked(selection.filtered(self, function, cache_key))

    def split(
        self,
        fractions: Iterable[float],
        seed: int = 0,
        key: Callable[[Any], str | bytes | SupportsIndex] | None = None,
        cache_key: str | None = None,
    ) -> list["Source"]:
        """Divides the records at random into parts, each in this source's order.

            train, validation = source.split([0.98, 0.02])

        Without `key` it reads nothing, sizes are exact, and `fractions` may be counts instead.
        With `key` it reads every record once, as `filter` does, and a hash of `key(record)` decides
        the part: records with one key stay together, and in their part as the data grows.
        """
        parts = selection.parts(self, fractions, seed, key, cache_key)
        return [self._picked(picks) for picks in parts]

    def _picked(self, picks: Picks) -> "Source":
        return Source(Selected(self._view, picks))

    def locate(self, index: SupportsIndex) -> list[Origin]:
        """Returns the stored records that record `index` is made of, without reading them.

        A window, a pack or a bucket has several, in the order in which it holds them.
        """
        checked = checked_index(index, self._length, self.name, self._view.reach)
        return self._view.origins(np.array([checked]))[0]

    def packed(
        self, length: int, cut: bool = False, lengths: Indices | None = None, pad_token_id: int = 0
    ) -> "Source":
        """Returns a source of packs: several documents in one record of `length` tokens.

        A pack has `input_ids`, `position_ids` (from 0 in each document), `segment_ids` (from 1, and
        0 in padding) and `label_mask` (false in padding). A document longer than a pack is split.

        Args:
            cut: Cuts a few documents to leave no padding, and drops the remainder at the very end.
            lengths: The tokens in each record, unless they are documents of token files. Each
                record then has `input_ids`, and is checked against its length when it is read.
        """
        length, cut = checked_integer("A pack's length", length, least=1), checked_flag("cut", cut)
        pad_token_id = checked_integer("pad_token_id", pad_token_id, least=0)
        return Source(Packs(documents_of(self._view, lengths, "packed"), length, cut, pad_token_id))

    def bucketed(
        self,
        max_tokens: int | None = None,
        lengths: Indices | None = None,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> "Source":
        """Returns a source whose records are batches: lists of records of similar lengths.

        A batch's count times its longest record is within `max_tokens`, and its count within
        `batch_size`. Give either or both. `lengths` is as in `packed`, but in any unit, such as
        frames, for records without `input_ids`. `seed` decides which records may meet.
        """
        if max_tokens is None and batch_size is None:
            raise ConfigError("bucketed needs max_tokens or batch_size.")
        tokens, size = (
            None if limit is None else checked_integer(name, limit, least=1)
            for name, limit in (("max_tokens", max_tokens), ("batch_size", batch_size))
        )
        documents = documents_of(self._view, lengths, "bucketed")
        return Source(Buckets(documents, tokens, size, checked_integer("seed", seed)))

    def _joined(self, sources: Sequence["Source"], view: View) -> "Source":
        """Makes the source of `view`, a concatenation of `sources`, of which this is the first."""
        return Source(view)

    def _over(self, view: View) -> Self:
        """Makes a source with this one's methods, and the records of `view`."""
        other = copy.copy(self)
        Source.__init__(other, view)
        return other

    def stats(self) -> dict[str, Any]:
        """Says what this process and its loaders' workers have fetched, and why callers waited.

        | key | counts |
        |---|---|
        | `records`, `bytes`, `fetches` | What arrived, as stored, read-ahead included. |
        | `direct_fetches` | The fetches that took the direct lane. |
        | `retries`, `checksum_failures` | Failed attempts, and those damaged on their way. |
        | `hedges` | Late fetches that were also sent to another replica. |
        | `wait_seconds` | How long callers waited, for maps too, summed over threads. |
        | `waits` | Its parts: `store`, `server`, `network`, `transform` and `hand_over`. |
        | `substitutes` | Records that an `on_error` or `on_damage` replaced. |
        | `endpoints` | All but `waits` and `substitutes` for each server, by its `IP:PORT`. |

        A server's `wait_seconds` are those for which this process was blocked on its fetches.
        """
        return summary([dataset.counters for dataset in self._view.datasets])

    def close(self) -> None:
        """Ends its streams and lets go of connections and files. A later read opens them again."""
        streams = self._streams.get(weakref.WeakValueDictionary)
        for reference in streams.valuerefs():  # a copy made in one step, whoever adds to them
            if stream := reference():
                stream.close()
        for dataset in self._view.datasets:
            dataset.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def check_source(source: object) -> None:
    """Refuses what is no source, such as a list or a framework's dataset given to an adapter."""
    if not isinstance(source, Source):
        raise ConfigError(
            f"Expected a source from shardwire.connect or shardwire.open, not {brief(source)}. "
            "To transform or combine sources, use source.map, source.select or shardwire.concat."
        )
