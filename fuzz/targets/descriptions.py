"""A dataset's description, and all that a client works out from it before its first fetch."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.message import DecodeError

from fuzz.inputs import described, samples
from fuzz.targets.rows import TABLES
from shardwire.order.division import Division
from shardwire.sources.kinds import decoder_for
from shardwire_protos.description import Description
from shardwire_protos.natural_blocks import NaturalBlocks
from shardwire_protos.v1 import shardwire_pb2 as pb


def seeds() -> list[bytes]:
    plain = described("pickle")
    first = plain.shard_map.lengths[0]
    images = {"schema": pa.schema({"image": pa.binary()}).serialize().to_pybytes()}
    descriptions = [
        plain,
        replace(plain, shard_map=replace(plain.shard_map, interleaved=True)),
        replace(
            plain,
            blocks=NaturalBlocks(np.array([0, 0]), np.array([1, first - 1]), np.array([9, 5])),
        ),
        described("object"),
        described("bytes", {"dictionary": b"some words"}, compressed=1),
        described(
            "tokens", {"labels": b'["x", "y"]'}, tokens=9, offsets=3, token_bytes=2, signed=0
        ),
        described("rows", images | {"codecs": b'{"image": "image"}'}),
    ]
    for table in TABLES:
        descriptions.append(described("rows", {"schema": table.schema.serialize().to_pybytes()}))
    for file in samples("carbon/*/_common_metadata"):
        pickled = pq.read_metadata(pa.BufferReader(file)).metadata[b"dataset-toolkit.unischema.v1"]
        descriptions.append(described("rows", images | {"unischema": pickled}))
    return [description.to_message().SerializeToString() for description in descriptions]


def run(data: bytes) -> None:
    try:
        description = Description.from_message(pb.Dataset.FromString(data))
    except (DecodeError, ValueError):  # which a link reports as no answer
        return
    shard_map = description.shard_map
    shard_map.check_layout()
    if not description.fingerprint:
        return
    assert description.length == sum(shard_map.lengths.tolist())
    assert description.size == sum(shard_map.sizes.tolist()) >= 0
    if length := description.length:
        shards, indices = shard_map.locate(np.array([0, length // 2, length - 1]))
        assert ((indices >= 0) & (indices < shard_map.lengths[shards])).all()
    assert Division.of_dataset(description).length == length
    decoder_for(description, allow_pickle=False)
