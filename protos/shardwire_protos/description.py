"""All that a client must know about a dataset, and its form on the wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import numpy as np
import xxhash

from shardwire_core.lazy import lazy
from shardwire_protos.content import dataset_content
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_protos.shard_map import NOT_HELD, ShardMap
from shardwire_protos.v1 import shardwire_pb2 as pb

# Saved plan states hold fingerprints, so what is hashed under a version never changes.
FINGERPRINT_VERSION = "v1"


@dataclass(frozen=True)
class Description:
    name: str
    format: str
    shard_map: ShardMap
    details: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    kind: str = "bytes"
    blocks: NaturalBlocks = field(default_factory=NaturalBlocks, repr=False)
    # These depend on where the files lie and on the caches, so no order may depend on them.
    takes_hints: bool = False
    over_cache: bool = False
    cache_bytes: int = 0

    def __getstate__(self) -> dict[str, object]:
        """Leaves out what is computed on first use."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def length(self) -> int:
        return self.shard_map.length

    @property
    def size(self) -> int:
        return self.shard_map.size

    def stored_size(self, records: int) -> int:
        """Returns the bytes that this many records take, on average."""
        return records * self.size // max(1, self.length)

    @lazy
    def fingerprint(self) -> str:
        """Identifies the records and their order. Empty unless every shard is held."""
        shards = self.shard_map
        if not shards.whole:
            return ""
        return fingerprint_of(
            self.format.encode(),
            b"interleaved" if shards.interleaved else b"concatenated",
            shards.lengths.astype("<i8").tobytes(),
            shards.fingerprints.astype("<u8").tobytes(),
        )

    @lazy
    def content_hash(self) -> str | None:
        return dataset_content(self.shard_map.contents, self.size)

    def to_message(self) -> pb.Dataset:
        shards = self.shard_map
        return pb.Dataset(
            name=self.name,
            format=self.format,
            kind=self.kind,
            length=self.length if shards.whole else NOT_HELD,
            fingerprint=self.fingerprint,
            interleaved=shards.interleaved,
            shard_names=shards.names,
            shard_lengths=shards.lengths.tolist(),
            shard_sizes=shards.sizes.tolist(),
            shard_fingerprints=shards.fingerprints.tolist(),
            shard_contents=shards.contents.tolist() if shards.contents.any() else [],
            shard_details={
                key: pb.Numbers(values=values.tolist()) for key, values in shards.details.items()
            },
            details=self.details,
            blocks=self.blocks.to_message(),
            takes_hints=self.takes_hints,
            over_cache=self.over_cache,
            cache_bytes=self.cache_bytes,
        )

    @classmethod
    def from_message(cls, message: pb.Dataset) -> "Description":
        """Raises ValueError unless the message lists the same shards throughout, of real sizes."""
        count = len(message.shard_names)
        if not count:
            raise ValueError(f"{message.name!r} has no shards.")
        columns = [message.shard_lengths, message.shard_sizes, message.shard_fingerprints]
        columns += [numbers.values for numbers in message.shard_details.values()]
        columns += [message.shard_contents] if message.shard_contents else []
        if any(len(column) != count for column in columns):
            raise ValueError(f"Not every list of {message.name!r} has {count:,} shards.")
        shards = ShardMap(
            tuple(message.shard_names),
            np.fromiter(message.shard_lengths, np.int64, count),
            np.fromiter(message.shard_sizes, np.int64, count),
            np.fromiter(message.shard_fingerprints, np.uint64, count),
            {
                key: np.fromiter(numbers.values, np.int64, count)
                for key, numbers in message.shard_details.items()
            },
            message.interleaved,
            np.fromiter(message.shard_contents, np.uint64),
        )
        shards.check_counts()
        return cls(
            message.name,
            message.format,
            shards,
            dict(message.details),
            message.kind,
            NaturalBlocks.from_message(message.blocks, shards),
            message.takes_hints,
            message.over_cache,
            message.cache_bytes,
        )


def fingerprint_of(*parts: bytes) -> str:
    """Hashes `parts` into a dataset's fingerprint."""
    return f"{FINGERPRINT_VERSION}-{xxhash.xxh3_128_hexdigest(_framed(parts))}"


def shard_fingerprint_of(*parts: bytes) -> int:
    """Hashes `parts` into a shard's fingerprint."""
    return xxhash.xxh3_64_intdigest(_framed(parts))


def _framed(parts: tuple[bytes, ...]) -> bytes:
    framed = (len(part).to_bytes(8, "little") + part for part in parts)
    return FINGERPRINT_VERSION.encode() + b"".join(framed)
