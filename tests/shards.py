"""Writes test data with the real BagZ writer."""

import random

import bagz

from shardwire_server.paths import shard_names


def make_records(count, smallest=8, largest=400, seed=0):
    """Records that all differ, since each starts with its index."""
    rng = random.Random(seed)
    return [
        index.to_bytes(8, "little") + rng.randbytes(rng.randint(smallest, largest) - 8)
        for index in range(count)
    ]


def index_of(record):
    return int.from_bytes(record[:8], "little")


def write_shards(name, records):
    """Spreads `records` over the files of `name`, such as `train@4.bagz`, and returns it."""
    files = shard_names(str(name))
    for shard, file in enumerate(files):
        start, end = (len(records) * at // len(files) for at in (shard, shard + 1))
        with bagz.Writer(file) as writer:
            for record in records[start:end]:
                writer.write(record)
    return str(name)
