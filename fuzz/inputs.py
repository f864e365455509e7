"""What several targets make their seeds and their arguments from."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fuzz.targets import MOST_INPUT_BYTES
from shardwire.records import Decoder
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed
from shardwire_protos.shard_map import ShardMap

BUDGET_BYTES = 1 << 20
_SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"


def samples(pattern: str) -> list[bytes]:
    """The small files that the real tools wrote, if they are beside the checkout."""
    paths = sorted(_SAMPLES.glob(pattern))
    return [path.read_bytes() for path in paths if path.stat().st_size <= MOST_INPUT_BYTES]


def described(
    kind: str, details: Mapping[str, bytes] | None = None, **shard_details: int
) -> Description:
    """A dataset of two shards, which are alike."""
    hundreds = np.full(2, 100, np.int64)
    columns = {key: np.full(2, value, np.int64) for key, value in shard_details.items()}
    shard_map = ShardMap(("a", "b"), hundreds, hundreds, hundreds.astype(np.uint64), columns)
    return Description("data", "any", shard_map, details or {}, kind)


def packed(records: Sequence[bytes], annex: bytes = b"") -> Packed:
    sizes = np.array([len(record) for record in records], np.int64)
    return Packed(len(records), sizes, b"".join(records), annex=annex)


def decoded(decoder: Decoder, reply: Packed) -> list[object]:
    """Makes every record, as some are made only when asked for."""
    indices = np.arange(reply.count)
    values = decoder(reply, indices % 2, indices, BUDGET_BYTES).values
    records = values[:]
    assert 1 <= len(records) == len(values) <= reply.count
    return records
