"""What an order knows about a source. A plan keeps this, and not the source itself."""

from collections.abc import Sized
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Final, Protocol, runtime_checkable

from shardwire_core.arguments import as_integer
from shardwire_core.errors import ConfigError

MAX_LENGTH: Final = 2**63 - 1


@dataclass(frozen=True)
class Layout:
    """A source's identity, and how its records are arranged. It never says where files lie."""

    length: int
    fingerprint: str | None = None
    content: str | None = None
    mixed: tuple[range, ...] = ()  # rising: the indices that hold neighbouring records of a mix
    endless: bool = False  # whether its indices go on past its length, as a whole mix's do


@runtime_checkable
class _Source(Protocol):
    def _layout(self) -> Layout: ...


@runtime_checkable
class _Fingerprinted(Protocol):
    fingerprint: object


def layout_of(source: object) -> Layout:
    """Describes a source, anything else that has a length, or a length."""
    if isinstance(source, _Source):
        return source._layout()
    if isinstance(source, str | bytes):
        raise ConfigError(
            f"A plan needs a source or a length, not the text {brief(source)}; "
            "get a source from shardwire.open or shardwire.connect."
        )
    # An array without axes claims a len, and a tensor of one item claims to be an integer.
    try:
        length = len(source) if isinstance(source, Sized) else as_integer(source)
    except TypeError:
        length = as_integer(source)
    if length is None:
        raise ConfigError(f"A plan needs a source or a whole number, not {brief(source)}.")
    if not 0 <= length <= MAX_LENGTH:
        raise ConfigError(f"A plan's length must be from 0 to 2**63 - 1, not {length:,}.")
    fingerprint = source.fingerprint if isinstance(source, _Fingerprinted) else None
    if not isinstance(fingerprint, str | None):
        raise ConfigError(f"A source's fingerprint must be a str, not {brief(fingerprint)}.")
    return Layout(length, fingerprint)
