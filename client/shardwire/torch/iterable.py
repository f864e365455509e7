"""A source as a torch IterableDataset: one pass, dealt round robin."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch.utils.data

from shardwire.order.blocks import Shuffle
from shardwire.order.plan import Plan
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from shardwire.sources.source import Source
from shardwire.torch.accelerate import is_dealt_by_accelerate
from shardwire.torch.ranks import Ranks
from shardwire.torch.reader import check_streamable
from shardwire_core.arguments import checked_integer
from shardwire_core.arrays import Ints

# Records that are planned together, and dealt together if they are shuffled.
_RUN_RECORDS = 64


class IterableDataset(torch.utils.data.IterableDataset[Any]):
    """Yields the records of `source` in order, fetched ahead, for torch's own DataLoader.

        torch.utils.data.DataLoader(IterableDataset(source), batch_size=64, num_workers=4)

    Records are dealt round robin to ranks, and then to each rank's workers. Ranks may end up with
    different numbers of batches; `shardwire.torch.DataLoader` keeps them even. With
    `enable_sharding=False` every worker of every rank yields every record. A loader that Accelerate
    has prepared deals to the ranks itself, so under one the records go to workers only.

    `shuffle` and `seed` are as in `Plan`. Shuffled records are dealt 64 at a time, and `set_epoch`
    chooses their order, also in persistent workers.
    """

    def __init__(
        self,
        source: Source,
        enable_sharding: bool = True,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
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
        self._shuffle, self._seed = Plan(source, _RUN_RECORDS, seed, shuffle).shuffle, seed
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu")
        if self._shuffle:
            self._epoch.share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(checked_integer("epoch", epoch, least=0))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ranks": self._dealing_ranks()}

    def _dealing_ranks(self) -> Ranks:
        return Ranks(0, 1, None) if is_dealt_by_accelerate() else self._ranks

    def __iter__(self) -> Iterator[Any]:
        yield from self.source._records(self._share(), self._max_bytes)

    def _share(self) -> Iterable[Ints]:
        rank, world_size, own = 0, 1, slice(None)
        if self.enable_sharding:
            rank, world_size = self._dealing_ranks().for_reading()
            if worker := torch.utils.data.get_worker_info():
                own = slice(worker.id, None, worker.num_workers)
        if self._shuffle:
            epoch, settings = int(self._epoch), (_RUN_RECORDS, self._seed, self._shuffle)
            plan = Plan(self.source, *settings, epoch + 1, rank, world_size, tail="exact")
            return plan.at_epoch(epoch)[own]
        share = range(len(self.source))[rank::world_size][own]
        runs = (share[at : at + _RUN_RECORDS] for at in range(0, len(share), _RUN_RECORDS))
        return (run.start + run.step * np.arange(len(run)) for run in runs)
