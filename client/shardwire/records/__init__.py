"""Turns the bytes that a server sends into records: one line a format in this table."""

from collections.abc import Callable
from typing import Protocol

from shardwire.records.objects import decode_objects
from shardwire.records.pickles import PickleDecoder
from shardwire.records.tokens import TokenDecoder
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_protos.compression import Decompressor, compressed_shards
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records


class Decoder(Protocol):
    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        """The leading records that fit in `max_bytes`, at least one."""


def as_stored(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
    """The decoder that leaves each record as the bytes that were sent."""
    return Records(packed, packed.size)


def _table_decoder(description: Description, allow_pickle: bool) -> Decoder:
    require("pyarrow", "tables")
    from shardwire.records.tables import TableDecoder

    return TableDecoder(description)


# Each is given the dataset's description and `allow_pickle`.
_DECODERS: dict[str, Callable[[Description, bool], Decoder]] = {
    "bagz": lambda description, _: Decompressor(description),
    "carbon": _table_decoder,
    "objects": lambda description, _: decode_objects,
    "parquet": _table_decoder,
    "pickle": PickleDecoder,
    "tokens": lambda description, _: TokenDecoder(description),
}


def decoder_for(description: Description, allow_pickle: bool) -> Decoder:
    if description.format not in _DECODERS:
        raise ConfigError(
            f"The dataset {description.name!r} has the format {description.format!r}, "
            "which needs a newer shardwire than this one."
        )
    return _DECODERS[description.format](description, allow_pickle)


def expands(description: Description) -> bool:
    """Whether its records may take many times their stored size, and be cut short for it."""
    coded = description.format == "pickle" or {"codecs", "unischema"} & description.details.keys()
    return bool(coded or compressed_shards(description).any())


def only_cuts(description: Description) -> bool:
    """Whether its decoder takes each record's bytes by themselves, and never their one buffer."""
    stored_plain = description.format == "bagz" and not compressed_shards(description).any()
    return stored_plain or description.format in ("objects", "pickle")
