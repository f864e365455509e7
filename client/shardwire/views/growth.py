"""Finds what a view was before its data gained shards at the end.

A state names its data by a fingerprint alone. So the views that this one may have grown from are
built again, from the leading shards, and the state is of whichever has that fingerprint.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from shardwire.views.view import View


@runtime_checkable
class Growing(Protocol):
    """A view whose records all keep their indices when its data grows."""

    def earlier(self, least: int, most: int) -> Iterator["View"]:
        """Yields what it has been, itself included: at least all with a length in these bounds."""


def earlier(view: "View", least: int, most: int) -> Iterator["View"]:
    """Yields the views of `least` to `most` records that `view` is, or may have grown from."""
    found = view.earlier(least, most) if isinstance(view, Growing) else [view]
    return (each for each in found if least <= each.length <= most)
