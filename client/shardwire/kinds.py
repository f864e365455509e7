"""Gives each format's sources the class that has its extra methods: one line a format."""

from collections.abc import Callable

from shardwire.objects import ObjectSource
from shardwire.source import Source
from shardwire.tokens import TokenSource
from shardwire.view import DatasetView

_SOURCES: dict[str, Callable[[DatasetView], Source]] = {
    "objects": ObjectSource,
    "tokens": TokenSource,
}


def source_for(view: DatasetView) -> Source:
    return _SOURCES.get(view.description.format, Source)(view)
