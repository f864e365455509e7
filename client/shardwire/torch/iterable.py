"""A source as a torch IterableDataset: one pass in stored order, dealt round robin."""

from collections.abc import Iterator
from typing import Any

import torch.utils.data

from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from shardwire.sources.source import Source
from shardwire.torch.accelerate import is_dealt_by_accelerate
from shardwire.torch.ranks import Ranks
from shardwire.torch.reader import check_streamable


class IterableDataset(torch.utils.data.IterableDataset[Any]):
    """Yields the records of `source` in order, fetched ahead, for torch's own DataLoader.

        torch.utils.data.DataLoader(IterableDataset(source), batch_size=64, num_workers=4)

    Records are dealt round robin to ranks, and then to each rank's workers. Ranks may end up with
    different numbers of batches; `shardwire.torch.DataLoader` keeps them even. With
    `enable_sharding=False` every worker of every rank yields every record. A loader that Accelerate
    has prepared deals to the ranks itself, so under one the records go to workers only.
    """

    def __init__(
        self,
        source: Source,
        enable_sharding: bool = True,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        check_streamable(source, max_bytes)
        self.source = source
        self.enable_sharding = enable_sharding
        self._ranks = Ranks(rank, world_size, group)
        self._max_bytes = max_bytes

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ranks": self._dealing_ranks()}

    def _dealing_ranks(self) -> Ranks:
        return Ranks(0, 1, None) if is_dealt_by_accelerate() else self._ranks

    def __iter__(self) -> Iterator[Any]:
        yield from self.source._records(self._share(), self._max_bytes)

    def _share(self) -> range:
        share = range(len(self.source))
        if self.enable_sharding:
            rank, world_size = self._dealing_ranks().for_reading()
            share = share[rank::world_size]
            if worker := torch.utils.data.get_worker_info():
                share = share[worker.id :: worker.num_workers]
        return share
