"""A table's cell that holds an array. The first byte says whether NumPy compressed it."""

import io
import json

import numpy as np
import pyarrow as pa

from fuzz.inputs import decoded, described, packed
from fuzz.targets.rows import stream_of
from shardwire.records.tables import TableDecoder

_SCHEMA = pa.schema({"cell": pa.binary()})
_DECODERS = [
    TableDecoder(
        described(
            "rows",
            {
                "schema": _SCHEMA.serialize().to_pybytes(),
                "codecs": json.dumps({"cell": codec}).encode(),
            },
        )
    )
    for codec in ("ndarray", "compressed_ndarray")
]


def seeds() -> list[bytes]:
    found = []
    for array in (np.arange(6).reshape(2, 3).T, np.zeros(2, [("a", "U2"), ("b", "f4", (2,))])):
        plain, compressed = io.BytesIO(), io.BytesIO()
        np.save(plain, array)
        np.savez_compressed(compressed, arr=array)
        found += [b"\0" + plain.getvalue(), b"\1" + compressed.getvalue()]
    return found


def run(data: bytes) -> None:
    if data:
        stream = stream_of(pa.record_batch([[data[1:]]], _SCHEMA))
        decoded(_DECODERS[data[0] % len(_DECODERS)], packed([stream]))
