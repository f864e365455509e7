"""The table of orders, and the choice of one for a source."""

from collections.abc import Sized
from reprlib import repr as brief
from typing import Protocol, runtime_checkable

from shardwire.order.blocks import BlockOrder, Blocks
from shardwire.order.feistel import Feistel
from shardwire.order.mixture import Mixture
from shardwire.order.order import MAX_LENGTH, History, Layout, Order
from shardwire.order.sections import Sections
from shardwire.order.sequential import Sequential
from shardwire_core.arguments import as_integer
from shardwire_core.errors import ConfigError

# A new run takes the first that suits it. A resumed one takes the one that its state names.
_ORDERS: tuple[type[Order], ...] = (Sequential, Mixture, Sections, Feistel, BlockOrder)
ORDERS = {order.name: order for order in _ORDERS}


def new_order(source: object, seed: int, shuffle: bool | Blocks) -> Order:
    """Chooses the order of a run that starts without a state."""
    blocks = shuffle if isinstance(shuffle, Blocks) else None
    layout = _layout_of(source, blocks)
    if blocks and BlockOrder.fits(layout):  # or else it is a mix, whose sources are in block order
        return BlockOrder.of(layout, seed, blocks)
    order = next(each for each in _ORDERS if each.shuffle == bool(shuffle) and each.fits(layout))
    return order(layout, seed)


def said_of(source: object) -> set[str]:
    """Returns the advice that has been given about a source."""
    return source._advice if isinstance(source, _Source) else set()


@runtime_checkable
class _Source(Protocol):
    _advice: set[str]

    def _layout(self, blocks: Blocks | None) -> Layout: ...


@runtime_checkable
class _Fingerprinted(Protocol):
    fingerprint: object


def _layout_of(source: object, blocks: Blocks | None) -> Layout:
    """Describes a source, anything else that has a length, or a length."""
    if isinstance(source, _Source):
        return source._layout(blocks)
    if blocks:
        raise ConfigError(
            "The block order takes its blocks from a dataset's description, so the plan needs the "
            f"source itself, not {brief(source)}."
        )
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
    history = History() if fingerprint else History(lambda earlier: [Layout(earlier)])
    return Layout(length, fingerprint, history=history)
