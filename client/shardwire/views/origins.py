"""Says where a record came from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Origin:
    """A stored record, or a part of one, that went into a record of a source.

    Attributes:
        dataset: The dataset's name.
        file: The file that holds it.
        record: Its number within that file, from 0.
        span: The first token taken from it and the one after the last, or `None` if it was not cut.
    """

    dataset: str
    file: str
    record: int
    span: tuple[int, int] | None = None


def cut_origins(origins: Iterable[Origin], start: int, stop: int) -> list[Origin]:
    """Returns the origins of the tokens from `start` up to `stop` of a record that has these."""
    cut, at = [], 0
    for origin in origins:
        first, last = origin.span or (0, stop - at)
        low, high = max(first, first + start - at), min(last, first + stop - at)
        if low < high:
            cut.append(replace(origin, span=(low, high)))
        at += last - first
    return cut
