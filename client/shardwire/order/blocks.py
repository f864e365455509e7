"""The block order, which reads each block of a store or a table about once in an epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, Final, Literal, Self, TypeAlias

import numpy as np

from shardwire.order import strands
from shardwire.order.order import Epochs, Layout, Order
from shardwire.order.strands import MOST_STRANDS, Strands
from shardwire_core.arguments import as_integer, parse_size
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError

_DEFAULT_WINDOW_BYTES: Final = 1 << 30


@dataclass(frozen=True, init=False, repr=False)
class Blocks:
    """A `shuffle` for data that is larger than the cache. `shuffle="blocks"` means `Blocks()`.

        plan = shardwire.Plan(source, shuffle=shardwire.Blocks(window="4GiB"))

    It draws each batch from many open blocks: row groups, or runs of about 256 KiB. Servers are
    told of the coming blocks, and fetch and decode each about once in an epoch.

    Args:
        window: The bytes of blocks that are open at once, as a number or as in `"4GiB"`. A larger
            window mixes better, and data that fits it is shuffled globally. The cache should hold
            twice the window.
    """

    window: int

    def __init__(self, window: int | str = _DEFAULT_WINDOW_BYTES) -> None:
        size = parse_size(window)
        if size < 1:
            raise ConfigError(f"A window must have at least one byte, not {window!r}.")
        vars(self)["window"] = size

    def __repr__(self) -> str:
        for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
            if self.window % (1 << shift) == 0:
                return f"Blocks(window='{self.window >> shift}{unit}')"
        return f"Blocks(window={self.window})"


Shuffle: TypeAlias = bool | Literal["blocks"] | Blocks


def checked_shuffle(shuffle: object) -> bool | Blocks:
    if isinstance(shuffle, bool | np.bool_):
        return bool(shuffle)
    if isinstance(shuffle, str) and shuffle == "blocks":
        return Blocks()
    if not isinstance(shuffle, Blocks):
        raise ConfigError(
            f"shuffle must be True, False, 'blocks' or a shardwire.Blocks, not {brief(shuffle)}."
        )
    return shuffle


@dataclass(frozen=True)
class BlockOrder(Order):
    name = strands.NAME

    blocks: Blocks
    strands: Strands

    @classmethod
    def fits(cls, layout: Layout) -> bool:
        return layout.division is not None

    @classmethod
    def of(cls, layout: Layout, seed: int, blocks: Blocks) -> Self:
        assert layout.division
        return cls(layout, seed, blocks, Strands.within(blocks.window, layout.division, seed))

    @classmethod
    def saved_setting(cls, state: Mapping[str, Any]) -> Blocks:
        return Blocks(_positive(state, "window"))

    @classmethod
    def restored(cls, layout: Layout, state: Mapping[str, Any]) -> Self:
        assert layout.division
        seed, count, text = int(state["seed"]), _positive(state, "strands"), state.get("blocks")
        if count > min(layout.length, MOST_STRANDS) and count != max(layout.length, 1):
            raise ConfigError(f"The state is damaged: 'strands' cannot be {count:,}.")
        division = layout.division.as_saved(text) if isinstance(text, str) else None
        if division is None:
            raise ConfigError(
                f"The state was saved for the blocks {brief(text)}, but this source has "
                f"{brief(layout.division.text)}, such as other row groups; resume on the same "
                "files, or start without a state."
            )
        return cls(layout, seed, cls.saved_setting(state), Strands(division, count, seed))

    @property
    def setting(self) -> Blocks:
        return self.blocks

    @property
    def all_strands(self) -> tuple[tuple[Strands, float], ...]:
        return ((self.strands, 1.0),)

    def saved(self) -> dict[str, Any]:
        own = {"strands": self.strands.count, "blocks": self.strands.division.text}
        return {**super().saved(), "window": self.blocks.window, **own}

    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        return self.strands.take(positions, epochs.numbers())


def _positive(state: Mapping[str, Any], key: str) -> int:
    number = as_integer(state.get(key))
    if number is None or number < 1:
        raise ConfigError(f"The state is damaged: {key!r} cannot be {brief(state.get(key))}.")
    return number
