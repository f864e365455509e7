"""Tells a pack or a bucket which of its records are substitutes, whose lengths nobody promised.

A substitute may be any object, and later maps make others of it. So it is known by its index.
"""

from contextvars import ContextVar
from typing import Any

from shardwire.views.damage import Damaged
from shardwire.views.view import View, routes
from shardwire_core.arrays import Ints, among

_noted: ContextVar[dict[View, list[int]] | None] = ContextVar("substitutes", default=None)


def note_substitute(view: View, index: int) -> None:
    if (noted := _noted.get()) is not None:
        noted.setdefault(view, []).append(index)


def finish_marking(view: View, indices: Ints, records: list[Any]) -> tuple[list[Any], set[int]]:
    """Returns the finished records, and the indices of the substitutes among them."""
    noted: dict[View, list[int]] = {}
    token = _noted.set(noted)
    try:
        finished = view.finish(indices, records)
    finally:
        _noted.reset(token)
    places = [at for at, record in enumerate(records) if type(record) is Damaged]
    if noted:
        for each, positions, own in routes(view, indices):
            places += positions[among(own, noted.get(each, []))].tolist()
    return finished, {int(indices[at]) for at in places}
