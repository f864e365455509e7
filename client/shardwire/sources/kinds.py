"""Gives each format's sources the class that has its extra methods: one line a format."""

from collections.abc import Callable

from shardwire.sources.objects import ObjectSource
from shardwire.sources.source import Source
from shardwire.sources.tokens import TokenSource
from shardwire.views.dataset import DatasetView


def _table_source(view: DatasetView) -> Source:
    from shardwire.sources.tables import TableSource

    return TableSource(view)


_SOURCES: dict[str, Callable[[DatasetView], Source]] = {
    "carbon": _table_source,
    "objects": ObjectSource,
    "parquet": _table_source,
    "tokens": TokenSource,
}


def source_for(view: DatasetView) -> Source:
    return _SOURCES.get(view.description.format, Source)(view)
