"""Interleaves sources by weight, and carries each one's count from a mix to the next."""

import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from reprlib import repr as brief
from typing import Any, TypeAlias

from shardwire.order.blocks import Blocks, Shuffle, checked_shuffle
from shardwire.order.mixture import Mixture, Stage
from shardwire.order.order import MAX_LENGTH
from shardwire.order.state import read_as_saved
from shardwire.sources.combine import checked_count, checked_sources
from shardwire.sources.progress import Entry, Progress, is_progress
from shardwire.sources.source import Source
from shardwire.views.mixed import Mixed, copies_among
from shardwire_core.arguments import checked_flag, checked_integer
from shardwire_core.errors import ConfigError, unknown_name

Weights: TypeAlias = Iterable[float] | Mapping[str, float]
Position: TypeAlias = int | Mapping[str, Any]


class Mix(Source):
    """A source that `mix` made. Its methods give a dict if the sources have names, else a list.

    A position is the state of a plan or loader of this mix, or a number of records.
    """

    def __init__(self, view: Mixed, start: Progress) -> None:
        super().__init__(view)
        self._mixed, self._start = view, start

    def counts(self, position: Position) -> Any:
        """Returns the records taken from each source before `position`, with those of `start`."""
        return self._by_source(self._counts(position))

    def passes(self, position: Position | None = None) -> Any:
        """Returns how many times each source is read up to `position`, or else the mix's length.

        As in `counts`, what `start` had read is included.
        """
        counts = self._counts(len(self) if position is None else position)
        lengths = [max(1, parent.length) for parent in self._mixed.parents]
        return self._by_source([n / length for n, length in zip(counts, lengths, strict=True)])

    def progress(self, position: Position) -> dict[str, Any]:
        """Returns where each source stands at `position`, as JSON, for another mix's `start`."""
        return self._start.with_counts(self._counts(position)).written()

    def _counts(self, position: Position) -> list[int]:
        count = self._reached_in(position) if isinstance(position, Mapping) else position
        return self._mixed.counts(checked_count("A position", count, self._mixed.reach))

    def _reached_in(self, state: Mapping[str, Any]) -> int:
        """Returns how many of the mix's leading records a run has read."""
        position = read_as_saved(state, self, check_data=True)
        if not position.order.shuffle:  # every epoch repeats the first
            return len(self) if position.epoch else position.offset
        if not isinstance(position.order, Mixture):
            raise ConfigError(
                f"The state follows {position.order.name!r}, which shuffles the mix, so its run "
                f"has no place in it. Finish an epoch, and give {len(self)} as the position."
            )
        return position.records_seen

    def _by_source(self, values: Sequence[float]) -> Any:
        names = [entry.name for entry in self._start.entries]
        return values if names[0] is None else dict(zip(names, values, strict=False))


def mix(
    sources: Iterable[Source] | Mapping[str, Source],
    weights: Weights | None = None,
    length: int | None = None,
    seed: int | None = None,
    start: Iterable[int] | Mapping[str, Any] | None = None,
    shuffle: Shuffle | None = None,
    *,
    stages: Iterable[tuple[int, Weights]] | None = None,
    shuffle_mixes: bool = False,
) -> Mix:
    """Interleaves shuffled sources, so that every prefix keeps to `weights`.

        parts = {"web": web, "code": code}
        mixed = shardwire.mix(parts, weights={"web": 3, "code": 1}, length=1_000_000)
        later = shardwire.mix(parts, {"web": 1, "code": 1}, 500_000, start=mixed.progress(n))

    A shuffling plan reads a mix in this order, whatever the plan's seed. Each epoch goes on where
    the last ended, so the plan's indices run past `length`; streams and batched reads accept them,
    and `mixed[i]` does for NumPy integers. A slice or a `concat` of a mix keeps the order too, but
    repeats it in every epoch. A slice with gaps, such as `mixed[::2]`, is shuffled like any source.

    A source that runs out starts again in a new order, decided by `seed` and its fingerprint.

    Args:
        sources: A list, or a dict by name, whose order does not matter.
        weights: A list or a dict, as `sources` is. They are equal unless given.
        length: The records of one epoch. By default, the sum of the sources' lengths.
        seed: By default that of a `progress` in `start`, or else 0.
        start: The `progress` of an earlier mix, or its `counts`.
        shuffle: `"blocks"` or a `Blocks` reads each source in block order, with a whole window of
            its own. By default it is that of a `progress` in `start`, or else True.
        stages: Pairs of `length` and `weights`, instead of those, to read in turn. A stage may
            leave out a name. Later epochs keep the last stage's weights.
        shuffle_mixes: Accepts a mix among `sources`, and shuffles its first epoch like any source.
            A batch then does not keep the inner weights, and no later record of it is ever read.
    """
    names, parts = _named(sources)
    views = [part._view for part in parts]
    if stages is None:
        length = sum(map(len, parts)) if length is None else length
    elif weights is not None or length is not None:
        raise ConfigError("stages gives the weights and the length, so leave those two out.")
    checked = _stages([(length, weights)] if stages is None else stages, names, len(parts))
    total = checked_count("length", sum(stage.length for stage in checked))
    allow_mixes = checked_flag("shuffle_mixes", shuffle_mixes)
    for number, view in enumerate(views):
        which = f"Source {names[number]!r}" if names else f"Source {number}, {view.name!r},"
        if not view.length and any(stage.weights[number] for stage in checked):
            raise ConfigError(f"{which} is empty, so its weight must be 0.")
        if view.mixed and not allow_mixes:
            raise ConfigError(
                f"{which} holds a mix. Shuffled again, it would lose its weights within a batch, "
                "and records past its length would never be read. List its sources in this mix, "
                "with the products of the weights. To resume a run that began with a mix inside a "
                "mix, pass shuffle_mixes=True."
            )

    earlier = Progress.read(start) if is_progress(start) else None
    if seed is None:
        seed = earlier.seed if earlier else 0
    if shuffle is None:
        shuffle = (earlier and earlier.blocks) or True
    if not (setting := checked_shuffle(shuffle)):
        raise ConfigError("A mix always shuffles its sources, so shuffle cannot be False.")
    seed, blocks = checked_integer("seed", seed), setting if isinstance(setting, Blocks) else None
    entries = [
        Entry.of(part, names[number] if names else None, copy, blocks)
        for number, (part, copy) in enumerate(zip(parts, copies_among(views), strict=True))
    ]
    progress = Progress(seed, blocks, entries)
    if earlier:
        progress = progress.after(earlier)
        counts: Sequence[object] = [entry.records for entry in progress.entries[: len(parts)]]
    else:
        counts = _one_each("start", start, 0, names, len(parts))
    taken = [checked_count("An entry of start", count, MAX_LENGTH - total) for count in counts]
    return Mix(Mixed(views, checked, seed, taken, blocks), progress)


def _named(sources: Iterable[Source] | Mapping[str, Source]) -> tuple[list[str], list[Source]]:
    """Sorts a dict by name, since a source's place decides ties in the order."""
    if not isinstance(sources, Mapping):
        return [], checked_sources(sources)
    for name in sources:
        if not isinstance(name, str):
            raise ConfigError(f"A source's name must be a str, not {brief(name)}.")
    names = sorted(sources)
    return names, checked_sources(sources[name] for name in names)


def _stages(stages: object, names: list[str], count: int) -> list[Stage]:
    pairs = list(stages) if isinstance(stages, Iterable) else []
    if not pairs or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
        raise ConfigError(f"stages must be a list of (length, weights), not {brief(stages)}.")
    checked, mentions = [], Counter[str]()
    for length, weights in pairs:
        shares = [_weight(each) for each in _one_each("weights", weights, 1, names, count)]
        if not any(shares):
            raise ConfigError("At least one weight must be above 0.")
        checked.append(Stage(checked_count("length", length), shares))
        mentions.update(iter(weights) if isinstance(weights, Mapping) else names)
    if unused := [name for name in names if not mentions[name]]:
        raise ConfigError(f"The source {unused[0]!r} has no weight; give it 0 to leave it out.")
    return checked


def _one_each(
    what: str, values: object, default: int, names: list[str], count: int
) -> list[object]:
    if values is None:
        return [default] * count
    if isinstance(values, Mapping) != bool(names):
        form = "a dict by name, as the sources are" if names else "a list, as the sources are"
        raise ConfigError(f"{what} must be {form}, not {brief(values)}.")
    if isinstance(values, Mapping):
        for name in values:
            if name not in names:
                raise unknown_name("source", name, names)
        return [values.get(name, 0) for name in names]
    listed = list(values) if isinstance(values, Iterable) else None
    if listed is None or len(listed) != count:
        raise ConfigError(f"{what} must have an entry for each of {count} sources, not {values!r}.")
    return listed


def _weight(weight: object) -> Fraction:
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < float("inf"):
        raise ConfigError(f"A weight must be a finite number, 0 or more, not {weight!r}.")
    # From its text, so that 0.1 and 0.2 mix exactly as 1 and 2 do.
    return Fraction(str(int(weight) if isinstance(weight, bool) else weight))
