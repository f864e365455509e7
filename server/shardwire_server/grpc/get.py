"""Answers Get: global indices in, finished records out, for clients that know only the .proto."""

from collections.abc import Callable

import numpy as np

from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError, DatasetChangedError
from shardwire_core.indices import checked_indices
from shardwire_protos.checksum import sealed, seed_for
from shardwire_protos.compression import MOST_EXPANSION, Decompressor, compressed_shards
from shardwire_protos.fetch import check_count, parse_request, read_selection, request_for
from shardwire_protos.kinds import DIVIDERS
from shardwire_protos.limits import MAX_GET_BYTES
from shardwire_protos.v1 import shardwire_pb2 as pb
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.catalog.datasets import Catalog

# Get copies its records twice as often as Fetch, and makes an object of each.
_GET_COPIES, _OBJECT_BYTES = 2, 32


def prepare_get(catalog: Catalog, message: bytes) -> tuple[int, Callable[[], bytes]]:
    """Finds the records, and returns the memory that the reply takes and a call that makes it."""
    request = parse_request(pb.GetRequest, message)
    dataset = catalog.find(request.dataset)
    size, read = _select(dataset, request)

    def reply() -> bytes:
        records = read()
        dataset.count_sent(len(records), sum(map(len, records)))
        return sealed(pb.GetResponse(records=records).SerializeToString(), seed_for(message))

    return _GET_COPIES * size + _OBJECT_BYTES * len(request.indices), reply


def _select(dataset: Dataset, request: pb.GetRequest) -> tuple[int, Callable[[], list[bytes]]]:
    """Returns the most bytes that the records can take, and a call that reads them."""
    description = dataset.description
    name = description.name
    check_count(len(request.indices))
    if not description.shard_map.whole:
        raise ConfigError(f"Get needs a server that holds every shard of {name!r}; use Fetch.")
    if request.fingerprint not in ("", description.fingerprint):
        raise DatasetChangedError(
            f"The dataset {name!r} has the fingerprint {description.fingerprint}, "
            "which is not the one that the request expects."
        )
    wanted = checked_indices(np.array(request.indices, np.int64), description.length, name)
    if not len(wanted):
        return 0, list
    max_bytes = min(request.max_bytes or MAX_GET_BYTES, MAX_GET_BYTES)
    shards, indices = description.shard_map.locate(wanted)

    def checked(records: list[bytes]) -> list[bytes]:
        if len(records) < len(wanted) and not request.max_bytes:
            raise ConfigError(
                f"The {len(wanted):,} records exceed {MAX_GET_BYTES >> 20} MiB; "
                "ask for fewer, or set max_bytes to get those that fit."
            )
        return records

    if description.kind in DIVIDERS:
        rows = checked(_divided(dataset, shards, indices, max_bytes))
        return sum(map(len, rows)), lambda: rows
    selection = dataset.select(request_for(description, shards, indices, max_bytes))
    shards, indices = shards[: selection.count], indices[: selection.count]

    def read() -> list[bytes]:
        records, _ = Decompressor(description)(
            read_selection(selection), shards, indices, max_bytes
        )
        return checked(records[:])

    size = int(selection.sizes.sum())
    compressed = compressed_shards(description)[shards].any()
    return max(size, min(size * MOST_EXPANSION, max_bytes)) if compressed else size, read


def _divided(dataset: Dataset, shards: Ints, indices: Ints, max_bytes: int) -> list[bytes]:
    """Reads the leading records that fit, of a kind whose replies must be divided."""
    divide, rows, left = DIVIDERS[dataset.description.kind], list[bytes](), max_bytes
    while (done := len(rows)) < len(indices):  # a table may answer with fewer rows than fit
        request = request_for(dataset.description, shards[done:], indices[done:], max(1, left))
        for row in divide(read_selection(dataset.select(request)).buffer):
            if (left := left - len(row)) < 0 and rows:
                return rows
            rows.append(row)
    return rows
