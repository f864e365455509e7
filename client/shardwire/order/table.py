"""The table of orders, and the choice of one for a source."""

from collections.abc import Sized
from reprlib import repr as brief
from typing import Protocol, runtime_checkable

from shardwire.order.feistel import Feistel
from shardwire.order.mixture import Mixture
from shardwire.order.order import MAX_LENGTH, Layout, Order
from shardwire.order.sections import Sections
from shardwire.order.sequential import Sequential
from shardwire_core.arguments import as_integer
from shardwire_core.errors import ConfigError

# A new run takes the first that suits it. A resumed one takes the one that its state names.
_ORDERS: tuple[type[Order], ...] = (Sequential, Mixture, Sections, Feistel)
ORDERS = {order.name: order for order in _ORDERS}


def new_order(source: object, seed: int, shuffle: bool) -> Order:
    """Chooses the order of a run that starts without a state."""
    layout = _layout_of(source)
    order = next(each for each in _ORDERS if each.shuffle == shuffle and each.fits(layout))
    return order(layout, seed)


@runtime_checkable
class _Source(Protocol):
    def _layout(self) -> Layout: ...


@runtime_checkable
class _Fingerprinted(Protocol):
    fingerprint: object


def _layout_of(source: object) -> Layout:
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
