"""The seam of orders: which indices stand at some positions of an epoch, and what a state keeps.

An order depends on the layout, the seed and the epoch, never on the batch size or the ranks. States
rely on it, so a changed order needs a new name. docs/specification.md defines each.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final, NamedTuple, Self

import numpy as np

from shardwire.order.division import Division
from shardwire.order.strands import Strands
from shardwire_core.arrays import Hashes, Ints
from shardwire_core.errors import ConfigError

MAX_LENGTH: Final = 2**63 - 1


class History:
    """Finds the layouts of a given length that a source may have had before it grew.

    It forgets the source when it is pickled, so that a plan stays small and holds no credentials.
    """

    def __init__(self, find: Callable[[int], Iterable["Layout"]] | None = None) -> None:
        self._find = find

    def __call__(self, length: int) -> Iterable["Layout"]:
        if self._find is None:
            raise ConfigError(
                "Only the source can tell what it has grown from, and this plan was made from "
                "something else, or has been pickled. Pass the state to Plan(source, state=...)."
            )
        return self._find(length)

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


@dataclass(frozen=True)
class Layout:
    """A source's identity, and how its records are arranged. It never says where files lie."""

    length: int
    fingerprint: str | None = None
    content: str | None = None
    mixed: tuple[range, ...] = ()  # rising: the indices that hold neighbouring records of a mix
    endless: bool = False  # whether its indices go on past its length, as a whole mix's do
    division: Division | None = None  # into blocks, if the block order was asked for
    # If all its records come from mixes in block order: each source's strands, and its share.
    strands: tuple[tuple[Strands, float], ...] = field(default=(), compare=False)
    # The name of each dataset that exceeds its caches, and their bytes. Only for advice.
    over_cache: tuple[tuple[str, int], ...] = field(default=(), compare=False)
    history: History = field(default=History(), compare=False)


class Epochs(NamedTuple):
    """The epoch of each row of positions: row i lies in epoch `first + passed[i]`."""

    first: int
    passed: Ints  # rising from 0, as Python's integers if 63 bits are too few
    records_before: int  # that the run has read before epoch `first`
    records_each: int  # that it reads in each of these epochs

    def numbers(self) -> Hashes:
        """Returns each row's epoch modulo 2**64, in a shape that broadcasts to the positions."""
        passed = self.passed if self.passed[-1] else self.passed[:1]
        passed = passed % 2**64 if passed.dtype == object else passed
        return passed.astype(np.uint64)[:, None] + np.uint64(self.first % 2**64)


@dataclass(frozen=True)
class Order(ABC):
    """One run's order. An order with settings adds them as fields, and to `saved`, `restored`."""

    name: ClassVar[str]
    shuffle: ClassVar[bool] = True

    layout: Layout
    seed: int

    @classmethod
    def fits(cls, layout: Layout) -> bool:
        """Says whether it can order this source."""
        return True

    @classmethod
    def restored(cls, layout: Layout, state: Mapping[str, Any]) -> Self:
        """Rebuilds the order from a state, whose common fields have been checked."""
        return cls(layout, int(state["seed"]))

    @classmethod
    def saved_setting(cls, state: Mapping[str, Any]) -> Any:
        """Returns the `setting` of the run that saved a state."""
        return cls.shuffle

    @property
    def setting(self) -> Any:
        """The plan's `shuffle` that asks for it."""
        return self.shuffle

    @property
    def all_strands(self) -> tuple[tuple[Strands, float], ...]:
        """The strands that it reads, each with its share of the records. Empty without blocks."""
        return self.layout.strands

    @property
    def for_other_epochs(self) -> "Order":
        """The order of every epoch but the one in which a run was resumed."""
        return self

    def saved(self) -> dict[str, Any]:
        """Returns what a state keeps of it."""
        return {"order": self.name, "seed": self.seed}

    @abstractmethod
    def indices(self, positions: Ints, epochs: Epochs) -> Ints:
        """Finds the index at each of `positions`, which has a row a step and may be reused."""
