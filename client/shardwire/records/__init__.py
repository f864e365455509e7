"""Turns the bytes that a server sends into records, with one module for each kind of record.

The table of kinds is in `sources/kinds.py`.
"""

from typing import Any, Protocol, runtime_checkable

from shardwire_core.arrays import Ints
from shardwire_protos.fetch import Packed, Records


class Decoder(Protocol):
    def __call__(self, packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
        """Decodes the leading records of a reply that fit in `max_bytes`, at least one."""


class DatasetDecoder(Decoder, Protocol):
    """What a kind of record makes from a dataset's description. Threads share it."""

    expands: bool  # whether records may take many times their stored size, and so be cut short
    apart: bool  # whether it takes each record's bytes alone, so that they need no common buffer


@runtime_checkable
class Uniform(Protocol):
    """A decoder whose records all have the same fields and types."""

    def blank(self) -> Any:
        """Makes an empty record with those fields and types."""


def as_stored(packed: Packed, shards: Ints, indices: Ints, max_bytes: int) -> Records:
    """Leaves each record as the bytes that were sent."""
    return Records(packed, packed.size)


def excerpt(text: object) -> str:
    """Shortens text that came with the data, so that an error which quotes it stays a sentence."""
    return str(text)[:200]
