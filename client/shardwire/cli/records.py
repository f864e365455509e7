"""Reads records as the commands need them, which is not always as a training job does."""

import shardwire
from shardwire.records import as_stored
from shardwire.records.pickles import PickleDecoder
from shardwire.sources.source import Source
from shardwire.transport.credentials import Credentials
from shardwire_protos.fetch import Records


def connect(
    endpoints: str, dataset: str | None, timeout: float, credentials: Credentials
) -> Source:
    """Connects with a command's flags, whose one timeout serves for connecting and reading."""
    return shardwire.connect(
        endpoints,
        dataset,
        timeout=timeout,
        connect_timeout=timeout,
        token=credentials.token,
        tls=credentials.given_tls,
    )


def for_inspection(source: Source, allow_pickle: bool) -> Source:
    """Returns the dataset with an `Unloaded` for each pickle that may not be loaded."""
    [dataset] = source._view.datasets
    if dataset.description.kind != "pickle":
        return source
    decoder = PickleDecoder(dataset.description, allow_pickle, placeholders=True)
    return Source(dataset.decoded_by(decoder))


def as_bytes(source: Source) -> Source:
    """Returns the dataset with each record as bytes, which are decompressed but not decoded."""
    [dataset] = source._view.datasets
    if dataset.description.kind == "bytes":
        return source
    if dataset.description.kind == "rows":
        from shardwire_server.formats.tables.rows import row_streams

        return Source(dataset.decoded_by(lambda p, *_: Records([*row_streams(p)], p.size)))
    return Source(dataset.decoded_by(as_stored))
