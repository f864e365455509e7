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
    """As the flags say. One timeout serves for connecting and for reading."""
    return shardwire.connect(
        endpoints,
        dataset,
        timeout=timeout,
        connect_timeout=timeout,
        token=credentials.token,
        tls=credentials.given_tls,
    )


def for_inspection(source: Source, allow_pickle: bool) -> Source:
    """The same dataset, with an `Unloaded` for each pickle that may not be loaded."""
    [dataset] = source._view.datasets
    if dataset.description.format != "pickle":
        return source
    decoder = PickleDecoder(dataset.description, allow_pickle, placeholders=True)
    return Source(dataset.decoded_by(decoder))


def as_bytes(source: Source) -> Source:
    """The same dataset, with the bytes of each record. Only BagZ's compression is undone."""
    [dataset] = source._view.datasets
    if dataset.description.format == "bagz":
        return source
    if dataset.description.format in ("carbon", "parquet"):
        from shardwire_server.formats.tables.rows import row_streams

        return Source(dataset.decoded_by(lambda p, *_: Records([*row_streams(p)], p.size)))
    return Source(dataset.decoded_by(as_stored))
