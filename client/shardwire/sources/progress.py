"""Says how far a mix has read each source, in a form that another mix can go on from.

A count means something only in one source's own order. So it is kept with all that decides that
order, and finds its source by fingerprint, wherever that stands in the next mix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from reprlib import repr as brief
from typing import Any, Final, Self

from shardwire.order.blocks import Blocks
from shardwire.order.strands import Strands
from shardwire.sources.source import Source
from shardwire_core.errors import ConfigError
from shardwire_protos.content import same_content

VERSION: Final = 1
_ANEW = "To read it from its beginning, delete its entry from the progress."


@dataclass(frozen=True)
class Entry:
    name: str | None
    fingerprint: str
    copy: int  # how many sources before it have the same fingerprint
    content: str | None
    blocks: str | None
    records: int = 0

    @classmethod
    def of(cls, source: Source, name: str | None, copy: int, blocks: Blocks | None) -> Self:
        cut = Strands.within(blocks.window, source._view.division, 0).text if blocks else None
        return cls(name, source.fingerprint, copy, source.content_hash, cut)

    @property
    def identity(self) -> tuple[str, int]:
        return self.fingerprint, self.copy

    def __str__(self) -> str:
        return f"source {self.name!r}" if self.name else f"source {self.fingerprint}"


@dataclass(frozen=True)
class Progress:
    """The entries of a mix's sources in turn, and then those of sources that it has dropped."""

    seed: int
    blocks: Blocks | None
    entries: Sequence[Entry]

    @classmethod
    def read(cls, saved: Any) -> Self:
        if (version := saved.get("version")) != VERSION:
            raise ConfigError(
                f"The progress has version {brief(version)}, but this shardwire reads only version "
                f"{VERSION}."
            )
        try:
            entries = [Entry(*(each[f.name] for f in fields(Entry))) for each in saved["sources"]]
            values = [(getattr(each, f.name), f.type) for each in entries for f in fields(Entry)]
            seed, window = saved["seed"], saved["window"]
            whole = all(isinstance(*pair) for pair in [*values, (seed, int), (window, int | None)])  # type: ignore[arg-type]
        except (KeyError, TypeError):
            whole = False
        if not whole:
            raise ConfigError(f"start must be all that mix.progress gave, not {brief(saved)}.")
        return cls(seed, None if window is None else Blocks(window), entries)

    def written(self) -> dict[str, Any]:
        window, sources = self.blocks and self.blocks.window, list(map(asdict, self.entries))
        return {"version": VERSION, "seed": self.seed, "window": window, "sources": sources}

    def with_counts(self, counts: Sequence[int]) -> Self:
        own = [replace(each, records=n) for each, n in zip(self.entries, counts, strict=False)]
        return replace(self, entries=[*own, *self.entries[len(own) :]])

    def after(self, earlier: "Progress") -> Self:
        """Gives each source its count in `earlier`, or refuses where that could be another's."""
        if (self.seed, self.blocks) != (earlier.seed, earlier.blocks):
            raise ConfigError(
                f"The progress is of a mix with seed={earlier.seed} and shuffle="
                f"{earlier.blocks or True}. In another order, records would be repeated and lost; "
                "leave both out."
            )
        left = {entry.identity: entry for entry in earlier.entries}
        found = [left.pop(entry.identity, None) for entry in self.entries]
        new = [entry for entry, old in zip(self.entries, found, strict=True) if old is None]
        unread = [replace(entry, name=None) for entry in new]
        for entry, old in zip(self.entries, found, strict=True):
            _check_same(entry, old, [*earlier.entries, *(unread if old else ())])
        for gone in left.values():
            if gone.records and new and None in (gone.name, new[0].name):
                raise ConfigError(
                    f"The progress has the {gone} but not the {new[0]}, which may be the same "
                    f"with changed data. {_ANEW} Sources with names can come and go freely."
                )
        names = {entry.name for entry in self.entries} - {None}
        dropped = [entry for entry in left.values() if entry.name not in names]
        counts = [old.records if old else 0 for old in found]
        return replace(self, entries=[*self.entries, *dropped]).with_counts(counts)


def is_progress(start: object) -> bool:
    """Tells a progress from counts by name, which are all numbers."""
    return isinstance(start, Mapping) and isinstance(start.get("sources"), list | tuple)


def _check_same(entry: Entry, old: Entry | None, earlier: Sequence[Entry]) -> None:
    """Checks that `old`, which has the entry's identity, is the only one that it can have been."""
    alike = [each for each in earlier if each.fingerprint == entry.fingerprint]
    named = entry.name is not None and old is not None and old.name == entry.name
    namesake = next((each for each in earlier if entry.name and each.name == entry.name), None)
    if namesake and namesake.records and namesake.fingerprint != entry.fingerprint:
        raise ConfigError(
            f"The progress is for the {entry} with fingerprint {namesake.fingerprint}, but it now "
            f"has {entry.fingerprint}. {_ANEW}"
        )
    if not named and (len({each.records for each in alike}) > 1 or (namesake in alike)):
        raise ConfigError(
            f"Several sources have the fingerprint {entry.fingerprint}, as maps of one dataset do, "
            "so their counts could be swapped. Keep them all under the same names, with a weight "
            "of 0 if need be, or pass mixed.counts(position) as start."
        )
    if old and old.records and not same_content(old.content, entry.content):
        raise ConfigError(f"The files of the {entry} hold other bytes than before. {_ANEW}")
    if old and old.records and old.blocks != entry.blocks:
        raise ConfigError(
            f"The {entry} has other blocks than before, and so another order. {_ANEW}"
        )
