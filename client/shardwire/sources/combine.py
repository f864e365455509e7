"""Makes one source of several, end to end."""

import numbers
from collections.abc import Iterable

from shardwire.order.order import MAX_LENGTH
from shardwire.sources.source import Source
from shardwire.views.joined import Concatenated
from shardwire_core.errors import ConfigError


def concat(sources: Iterable[Source]) -> Source:
    """Returns the records of each source in turn. The sources may be on different servers.

    A plan shuffles them all together, unless one is a mix. Then it reads them in turn: each mix in
    its own order, and the sources between two mixes shuffled together.
    """
    parts = checked_sources(sources)
    views = [part._view for part in parts]
    checked_count("The total length", sum(view.length for view in views))
    return parts[0]._joined(parts, Concatenated(views))


def is_mix(source: Source) -> bool:
    """Says whether a source has records in a mix's order: mapped, sliced or concatenated too."""
    return bool(source._view.mixed)


def checked_sources(sources: Iterable[Source]) -> list[Source]:
    if isinstance(sources, Source):
        raise ConfigError("Expected a list of sources, but got one source; write [source].")
    listed = list(sources)
    for source in listed:
        if not isinstance(source, Source):
            raise ConfigError(f"Expected shardwire sources, but got a {type(source).__name__}.")
    if not listed:
        raise ConfigError("The list of sources is empty; give at least one.")
    return listed


def checked_count(name: str, value: object, most: int = MAX_LENGTH) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        raise ConfigError(f"{name} must be an integer from 0 to {most:,}, not {value!r}.")
    return int(value)
