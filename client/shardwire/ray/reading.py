"""A source as a Ray dataset: each read task gets the pickled source and one range of indices."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import Block, BlockAccessor, BlockMetadata

from shardwire.sources import scan
from shardwire.sources.source import Source, check_source
from shardwire.sources.tables import TableSource


def read(source: Source, **read_options: Any) -> ray.data.Dataset:
    """Returns a Ray dataset with a row for each record, in order, read in parallel tasks.

    A dict gives its keys as columns, bytes give `data`, an `Object` gives `bucket`, `key` and
    `data`, and anything else `item`. A table keeps its Arrow types. Ray infers other types block by
    block, so give every record the same. Each task opens a local source again, under the same path.

    The options are those of `ray.data.read_datasource`. Ray picks the number of tasks from the
    stored size, so set `override_num_blocks` for records that grow much when decoded.
    """
    check_source(source)
    dataset: ray.data.Dataset = ray.data.read_datasource(
        ShardwireDatasource(source), **read_options
    )
    dataset.context.execution_options.preserve_order = True  # a copy, for this dataset alone
    return dataset


class ShardwireDatasource(ray.data.Datasource):  # Ray shows this name in plans and progress
    def __init__(self, source: Source) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._source = source
        self._record_bytes = scan.stored_bytes(source)

    def estimate_inmemory_data_size(self) -> int:
        return int(self._record_bytes * len(self._source))

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        length = len(self._source)
        count, tasks = max(1, min(parallelism, length)), []
        for start, stop in itertools.pairwise(length * at // count for at in range(count + 1)):
            rows, size = stop - start, int(self._record_bytes * (stop - start))
            about = BlockMetadata(num_rows=rows, size_bytes=size, input_files=None, exec_stats=None)
            work = functools.partial(_read_range, self._source, range(start, stop))
            tasks.append(ray.data.ReadTask(work, about))
        return tasks


def _read_range(source: Source, indices: range) -> Iterator[Block]:
    with source:  # the task's own copy, in a process that Ray keeps for other work
        if not isinstance(source, TableSource) or source._view.transforms:
            yield from map(BlockAccessor.batch_to_block, scan.columns(source, indices))
        elif not indices:
            yield source.schema.empty_table()
        elif not (decoded := {*source.codecs, *source._decoder.tensors}):
            yield from map(source.get_table, scan.chunks(source, indices))
        else:
            # Without their types, columns would differ from block to block, as where all is null.
            plain = [field for field in source.schema if field.name not in decoded]
            for columns in scan.columns(source, indices):
                typed = {field.name: pa.array(columns[field.name], field.type) for field in plain}
                yield BlockAccessor.batch_to_block(columns | typed)
