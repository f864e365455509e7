"""Makes records, and writes and reads them with the real BagZ library."""

import random

import bagz

from shardwire_server.config.paths import shard_names


def make_records(count, smallest=8, largest=400, seed=0):
    """Records that all differ, since each starts with its index."""
    rng = random.Random(seed)
    return [
        index.to_bytes(8, "little") + rng.randbytes(rng.randint(smallest, largest) - 8)
        for index in range(count)
    ]


def index_of(record):
    return int.from_bytes(record[:8], "little")


def write_bag(path, records):
    with bagz.Writer(path) as writer:
        for record in records:
            writer.write(record)
    return path


def read_bag(path):
    return bagz.Reader(path).read()


def write_shards(name, records):
    """Spreads `records` over the files of `name`, such as `train@4.bagz`, and returns it."""
    files = shard_names(str(name))
    for shard, file in enumerate(files):
        start, end = (len(records) * at // len(files) for at in (shard, shard + 1))
        write_bag(file, records[start:end])
    return str(name)
