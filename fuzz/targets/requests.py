"""A FetchRequest, as a server reads it."""

import numpy as np

from fuzz.inputs import described
from shardwire_protos.fetch import Units, pack_request, request_for, unpack_request
from shardwire_protos.limits import MAX_FETCH_BYTES


def seeds() -> list[bytes]:
    shards, indices = np.array([0, 1, 0]), np.array([5, 99, 0])
    return [
        pack_request(request_for(described("tokens"), shards, indices, 4096, units))
        for units in (None, Units("tokens", np.array([1, 2, 3])))
    ]


def run(data: bytes) -> None:
    request = unpack_request(data)
    assert len(request.shards) == len(request.indices)
    assert request.units is None or len(request.units.counts) == len(request.indices)
    assert 0 < request.max_bytes <= MAX_FETCH_BYTES
    again = pack_request(request)
    assert pack_request(unpack_request(again)) == again
