"""What a kind of record tells those who look at the data: the commands, and a notebook."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwire.records import Decoder, as_stored
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults suit any kind whose records are sent as they are stored."""

    # Gives each record as bytes, decompressed but not decoded.
    raw: Callable[[Description], Decoder] = lambda _: as_stored
    # For a kind that unpickles: gives a placeholder for what needs `allow_pickle` and lacks it.
    lenient: Callable[[Description, bool], Decoder] | None = None
    # A record's length in `unit`s, if the record itself shows it at no cost.
    length: Callable[[Any], int] | None = None
    unit: str = "bytes"
    # Otherwise its length is this: the bytes of data in a reply that has been decoded.
    data_bytes: Callable[[Packed], int] = lambda packed: packed.size
    # The type of each column, if the dataset declares them.
    columns: Callable[[Description], Mapping[str, str]] = lambda _: {}
