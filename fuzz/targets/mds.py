"""An index of MDS, and one sample of each shard that it lists."""

import contextlib

from fuzz.inputs import samples
from shardwire import ShardwireError
from shardwire.records.mds import Columns
from shardwire_server.formats.mds.index import parse_index

_BEFORE_SAMPLE = b"|||"


def seeds() -> list[bytes]:
    found = [b'{"version": 2, "shards": []}']
    for index in samples("more/mds/plain/index.json"):
        for shard in samples("more/mds/plain/*.mds"):
            start, end = (int.from_bytes(shard[at : at + 4], "little") for at in (4, 8))
            found.append(index + _BEFORE_SAMPLE + shard[start:end])
    return found


def run(data: bytes) -> None:
    index, _, sample = data.partition(_BEFORE_SAMPLE)
    for shard in parse_index(index, "index.json"):
        columns = Columns(list(shard.columns), bytes)
        with contextlib.suppress(ShardwireError):
            assert columns.row(sample, 0, len(sample)).keys() == set(shard.column_names)
