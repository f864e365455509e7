"""Sums up a view and a sample of it. The fields of these classes are the keys of `--json`."""

import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwire.inspection.preview import preview
from shardwire.inspection.sample import Read, TooLarge, sample
from shardwire.views.dataset import DatasetView
from shardwire.views.view import View
from shardwire_core.arrays import rising_set

EXAMPLES = 3
MOST_COLUMNS = 200  # records whose keys are data would each bring new ones
_LISTED_ERRORS, _LONGEST_NAME, _BINS = 5, 200, 10
_WIDE_RATIO = 50  # lengths that span more get bins that grow, or nearly all would share the first


@dataclass(frozen=True)
class Bin:
    min: int
    max: int
    records: int


@dataclass(frozen=True)
class Lengths:
    min: int
    median: int
    mean: float
    max: int
    histogram: list[Bin]


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    present: int  # the sampled records in which it has a value
    median_length: int | None
    max_length: int | None


@dataclass(frozen=True)
class Example:
    index: int
    preview: str


@dataclass(frozen=True)
class Failure:
    index: int
    reason: str
    message: str


@dataclass
class Report:
    name: str
    format: str
    files: int
    records: int
    bytes: int
    tokens: int | None
    fingerprint: str
    sampled: int = 0  # with those that are `too_large` or `failed`
    too_large: int = 0
    failed: int = 0
    columns: list[Column] = field(default_factory=list)
    more_columns: bool = False
    lengths: dict[str, Lengths] = field(default_factory=dict)  # by their unit
    examples: list[Example] = field(default_factory=list)
    errors: list[Failure] = field(default_factory=list)


def report_on(
    view: View,
    examples: int = EXAMPLES,
    allow_pickle: bool = False,
    cancelled: threading.Event | None = None,
) -> Report:
    """Reads a sample. Records that cannot be read are in the report, and raise nothing."""
    report, columns = _totals(view), _Columns(view.datasets)
    lengths = defaultdict[str, list[int]](list)
    for index, outcome in sample(view, allow_pickle, cancelled or threading.Event()):
        report.sampled += 1
        if isinstance(outcome, Read):
            lengths[outcome.unit].append(outcome.length)
            columns.add(outcome.record)
            report.examples.append(Example(index, preview(outcome.record)))
        elif isinstance(outcome, TooLarge):
            report.too_large += 1
        else:
            report.failed += 1
            report.errors.append(Failure(index, outcome.reason, str(outcome)))
    report.columns, report.more_columns = columns.listed(), columns.more
    report.lengths = {unit: lengths_of(each) for unit, each in lengths.items()}
    report.examples = sorted(report.examples, key=lambda each: each.index)[:examples]
    report.errors = sorted(report.errors, key=lambda each: each.index)[:_LISTED_ERRORS]
    return report


def _totals(view: View) -> Report:
    described = [dataset.description for dataset in view.datasets]
    maps = [each.shard_map for each in described]
    tokens = [int(each.details["tokens"].sum()) for each in maps if "tokens" in each.details]
    return Report(
        view.name,
        ", ".join(dict.fromkeys(each.format for each in described)),
        # Where records have keys, each is a file, and shards only group them.
        sum(each.length if "keys" in each.details else len(each) for each in maps),
        view.length,
        sum(each.size for each in maps),
        sum(tokens) if tokens else None,
        view.fingerprint,
    )


def lengths_of(lengths: Sequence[int]) -> Lengths:
    least, most = min(lengths), max(lengths)
    space = np.geomspace if most + 1 > _WIDE_RATIO * (least + 1) else np.linspace
    edges = rising_set(space(least + 1, most + 2, _BINS + 1).round().astype(np.int64)) - 1
    counts = np.histogram(lengths, edges)[0].tolist()
    bins = zip(itertools.pairwise(edges.tolist()), counts, strict=True)
    histogram = [Bin(start, end - 1, count) for (start, end), count in bins]
    return Lengths(
        least, statistics.median_low(lengths), statistics.fmean(lengths), most, histogram
    )


@dataclass
class _Seen:
    declared: bool = False
    types: set[str] = field(default_factory=set)
    present: int = 0
    lengths: list[int] = field(default_factory=list)


class _Columns:
    """The columns that datasets declare, and the keys of the records that are dicts."""

    def __init__(self, datasets: Sequence[DatasetView]) -> None:
        self._seen: dict[str, _Seen] = {}
        self.more = False
        for dataset in datasets:
            for name, type in dataset.traits.columns(dataset.description).items():
                if seen := self._column(name):
                    seen.declared = True
                    seen.types.add(type)

    def add(self, record: object) -> None:
        items = record.items() if isinstance(record, Mapping) else ()
        for key, value in itertools.islice(items, MOST_COLUMNS + 1):
            if (seen := self._column(key)) and value is not None:
                seen.present += 1
                array = isinstance(value, np.ndarray)
                if not seen.declared:
                    seen.types.add(f"{value.dtype.name} array" if array else type(value).__name__)
                if isinstance(value, str | bytes | list | tuple) or (array and value.ndim):
                    seen.lengths.append(len(value))

    def listed(self) -> list[Column]:
        return [
            Column(
                name,
                " | ".join(sorted(seen.types)) or "null",
                seen.present,
                statistics.median_low(seen.lengths) if seen.lengths else None,
                max(seen.lengths, default=None),
            )
            for name, seen in self._seen.items()
        ]

    def _column(self, key: object) -> _Seen | None:
        name = key if isinstance(key, str) and len(key) <= _LONGEST_NAME else preview(key)
        if name not in self._seen and len(self._seen) == MOST_COLUMNS:
            self.more = True
            return None
        return self._seen.setdefault(name, _Seen())
