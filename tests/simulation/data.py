"""Writes small real datasets, with their other and damaged copies, and opens them as servers do."""

import contextlib
import functools
import random
import tempfile
from pathlib import Path

import numpy as np

from shardwire_server.catalog.datasets import Catalog, open_dataset
from shardwire_server.config.paths import shard_names
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.format import Host
from support.reading import rotten
from support.shards import write_shards

NAME, SHARDS, SHARD_RECORDS = "train", 6, 200
LENGTH = SHARDS * SHARD_RECORDS
OTHER_SHARD = 2
# The damaged records of each damaged copy. Some are damaged in both.
DAMAGED = {
    "damaged a": frozenset([*range(3, LENGTH, 97), *range(500, 506)]),
    "damaged b": frozenset([*range(3, LENGTH, 194), *range(50, LENGTH, 131)]),
}


def _records(seed):
    """Each starts with its index. A stretch of them is ten times as large as the rest."""
    rng = random.Random(seed)
    sizes = (rng.randint(10, 200) * (10 if 700 <= at < 800 else 1) for at in range(LENGTH))
    return [at.to_bytes(8, "little") + 2 * rng.randbytes(size) for at, size in enumerate(sizes)]


RECORDS = _records(0)
SIZES = np.array([len(record) for record in RECORDS])


def _with_one_other_record():
    """Only a content hash tells this from the original, where it is not compressed."""
    records, at = list(RECORDS), OTHER_SHARD * SHARD_RECORDS + SHARD_RECORDS // 2
    records[at] = records[at][::-1]
    return records


_COPIES = {
    "good": RECORDS,
    "other": _records(1),
    "other shard": _with_one_other_record(),
    **dict.fromkeys(DAMAGED, RECORDS),
}


class Data:
    """The files of many runs, which only read them."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="shardwire-simulation-")
        self.catalog, self._paths = functools.cache(self._catalog), functools.cache(self._write)
        self._damage = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._damage.close()
        self._folder.cleanup()

    def _write(self, suffix, copy):
        folder = Path(self._folder.name, suffix, copy)
        folder.mkdir(parents=True)
        paths = write_shards(folder / f"{NAME}@{SHARDS}.{suffix}", _COPIES[copy])
        for shard, file in enumerate(shard_names(paths)):
            places = (divmod(index, SHARD_RECORDS) for index in DAMAGED.get(copy, ()))
            if own := [at for owner, at in places if owner == shard]:
                self._damage.enter_context(rotten(file, *own))
        return paths

    def _catalog(self, suffix, copy, placement):
        catalog = Catalog()
        if copy != "none":
            host = Host(placement=placement, cache_dir=f"{self._folder.name}/cache")
            dataset = open_dataset(NAME, spec_from_value(self._paths(suffix, copy)), host)
            if copy in DAMAGED:  # as if its files had rotted after it hashed them
                dataset.description = self.catalog(suffix, "good", placement).find(NAME).description
            catalog.swap({NAME: dataset})
        return catalog
