"""Makes one source of several: `concat` and `mix`."""

import numbers
from collections.abc import Iterable
from fractions import Fraction

from shardwire.order.blocks import Blocks, Shuffle, checked_shuffle
from shardwire.order.order import MAX_LENGTH
from shardwire.sources.source import Source
from shardwire.views.joined import Concatenated
from shardwire.views.mixed import Mixed
from shardwire_core.arguments import checked_integer
from shardwire_core.errors import ConfigError


def concat(sources: Iterable[Source]) -> Source:
    """Returns the records of each source in turn. The sources may be on different servers.

    A plan shuffles them all together, unless one is a mix. Then it reads them in turn: each mix in
    its own order, and the sources between two mixes shuffled together.
    """
    parts = _checked(sources)
    views = [part._view for part in parts]
    _integer("The total length", sum(view.length for view in views))
    return parts[0]._joined(parts, Concatenated(views))


class Mix(Source):
    """A source that `mix` made."""

    def __init__(self, view: Mixed) -> None:
        super().__init__(view)
        self._mixed = view

    def counts(self, position: int) -> list[int]:
        """Returns the records taken from each source before `position`, the mix's `start` included.

        For a plan of this mix, the position is a state's "records_seen".
        """
        return self._mixed.counts(_integer("A position", position, self._mixed.reach))


def is_mix(source: Source) -> bool:
    """Says whether a source has records in a mix's order: mapped, sliced or concatenated too."""
    return bool(source._view.mixed)


def mix(
    sources: Iterable[Source],
    weights: Iterable[float] | None = None,
    length: int | None = None,
    seed: int = 0,
    start: Iterable[int] | None = None,
    shuffle: Shuffle = True,
) -> Mix:
    """Interleaves shuffled sources, so that every prefix keeps to `weights`.

        mixed = shardwire.mix([web, code], weights=[3, 1], length=1_000_000)
        later = shardwire.mix([web, code], weights=[1, 1], length=500_000, start=mixed.counts(n))

    A shuffling plan reads a mix in this order, whatever the plan's seed. Each epoch goes on where
    the last ended, so the plan's indices run past `length`; streams and batched reads accept them,
    and `mixed[i]` does for NumPy integers. A slice or a `concat` of a mix keeps the order too, but
    repeats it in every epoch. A slice with gaps, such as `mixed[::2]`, is shuffled like any source.

    A source that runs out starts again in a new order, decided by `seed` and its fingerprint.
    A mix among `sources` is shuffled too, so list its sources here to keep their weights in every
    batch. Weights are equal and `length`, one epoch, is the sum of the lengths, unless given.

    With `shuffle="blocks"` or a `Blocks`, each source is read in block order, with a whole window
    of its own. A mix that goes on from `start` needs the same `seed` and `shuffle`.
    """
    views, setting = [part._view for part in _checked(sources)], checked_shuffle(shuffle)
    if not setting:
        raise ConfigError("A mix always shuffles its sources, so shuffle cannot be False.")
    blocks = setting if isinstance(setting, Blocks) else None
    shares = [_weight(weight) for weight in _one_each("weights", weights, 1, len(views))]
    if not any(shares):
        raise ConfigError("At least one weight must be above 0.")
    for number, (view, share) in enumerate(zip(views, shares, strict=True)):
        if share and not view.length:
            raise ConfigError(f"Source {number}, {view.name!r}, is empty, so its weight must be 0.")
    length = _integer("length", sum(view.length for view in views) if length is None else length)
    taken = [
        _integer("An entry of start", count, MAX_LENGTH - length)
        for count in _one_each("start", start, 0, len(views))
    ]
    return Mix(Mixed(views, shares, length, checked_integer("seed", seed), taken, blocks))


def _checked(sources: Iterable[Source]) -> list[Source]:
    if isinstance(sources, Source):
        raise ConfigError("Expected a list of sources, but got one source; write [source].")
    listed = list(sources)
    for source in listed:
        if not isinstance(source, Source):
            raise ConfigError(f"Expected shardwire sources, but got a {type(source).__name__}.")
    if not listed:
        raise ConfigError("The list of sources is empty; give at least one.")
    return listed


def _one_each(name: str, values: object, default: int, count: int) -> list[object]:
    if values is None:
        return [default] * count
    listed = list(values) if isinstance(values, Iterable) else None
    if listed is None or len(listed) != count:
        raise ConfigError(f"{name} must have an entry for each of {count} sources, not {values!r}.")
    return listed


def _weight(weight: object) -> Fraction:
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < float("inf"):
        raise ConfigError(f"A weight must be a finite number, 0 or more, not {weight!r}.")
    # From its text, so that 0.1 and 0.2 mix exactly as 1 and 2 do.
    return Fraction(str(int(weight) if isinstance(weight, bool) else weight))


def _integer(name: str, value: object, most: int = MAX_LENGTH) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        raise ConfigError(f"{name} must be an integer from 0 to {most:,}, not {value!r}.")
    return int(value)
