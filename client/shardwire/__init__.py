"""Serves training records by index, far enough ahead that the trainer never waits.

source = shardwire.connect("127.0.0.1:7470", "train")
with source.stream(shardwire.Plan(source, batch_size=256, seed=0)) as batches:
    for batch in batches:
        ...
"""

from shardwire.local import Server, open, serve
from shardwire.plan import Plan
from shardwire.remote import connect
from shardwire.source import Source
from shardwire.stream import AsyncStream, Stream
from shardwire_protos.errors import (
    AuthError,
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_protos.shard_map import ShardMap

__all__ = [
    "AsyncStream",
    "AuthError",
    "ConfigError",
    "CorruptDataError",
    "DatasetChangedError",
    "Plan",
    "Server",
    "ShardMap",
    "ShardwireError",
    "Source",
    "Stream",
    "UnavailableError",
    "connect",
    "open",
    "serve",
]
