"""Lays a report out as sentences and tables of plain text, and writes those as HTML."""

import html
import threading
from collections.abc import Iterator
from typing import TypeAlias

from shardwire.inspection.report import MOST_COLUMNS, Column, Lengths, Report, report_on
from shardwire.inspection.sample import LARGEST_RECORD_BYTES
from shardwire.views.mapped import Mapped
from shardwire.views.view import View, innermost_first
from shardwire_core.text import counted, in_units, one_line

# Rows of cells by their titles. A title that starts with ">" asks for its cells on the right.
Table: TypeAlias = list[dict[str, str]]

_BAR, _LONGEST_TYPE = 40, 60  # characters
# A source may retry for minutes, which merely showing it should not.
_NOTEBOOK_SECONDS = 10.0


def sections(report: Report) -> Iterator[str | Table]:
    """Yields the report's sentences and tables, with nothing escaped yet."""
    totals = {"DATASET": report.name, "FORMAT": report.format, ">FILES": f"{report.files:,}"}
    totals[">RECORDS"] = f"{report.records:,}"
    if report.tokens is not None:
        totals[">TOKENS"] = f"{report.tokens:,}"
    yield [totals | {">BYTES": in_units(report.bytes), "FINGERPRINT": report.fingerprint}]
    yield _about_the_sample(report)
    if report.columns:
        read = report.sampled - report.too_large - report.failed
        yield [_column(each, read) for each in report.columns]
    if report.more_columns:
        yield f"There are more columns than these {MOST_COLUMNS}."
    for unit, each in report.lengths.items():
        yield (
            f"Lengths in {unit}: from {each.min:,} to {each.max:,}, median {each.median:,}, "
            f"mean {each.mean:,.1f}."
        )
        if each.min < each.max:
            yield _histogram(each)
    if report.examples:
        yield [{">INDEX": str(each.index), "RECORD": each.preview} for each in report.examples]
    if report.errors:
        yield [
            {">INDEX": str(each.index), "ERROR": each.reason, "MESSAGE": each.message}
            for each in report.errors
        ]


def _about_the_sample(report: Report) -> str:
    if not report.records:
        return "There are no records."
    text = "What follows is from every record."
    if report.sampled < report.records:
        text = f"What follows is from a random sample of {counted(report.sampled, 'record')}."
    if report.too_large:
        text += f" It leaves out {report.too_large:,} of over {LARGEST_RECORD_BYTES >> 20} MiB."
    return text + (f" {report.failed:,} could not be read." if report.failed else "")


def _column(column: Column, read: int) -> dict[str, str]:
    cut = "..." if len(column.type) > _LONGEST_TYPE else ""
    return {
        "COLUMN": column.name,
        "TYPE": column.type[:_LONGEST_TYPE] + cut,
        ">PRESENT": f"{column.present:,}/{read:,}",
        ">MEDIAN LENGTH": "" if column.median_length is None else f"{column.median_length:,}",
        ">MAX LENGTH": "" if column.max_length is None else f"{column.max_length:,}",
    }


def _histogram(lengths: Lengths) -> Table:
    most = max(each.records for each in lengths.histogram)
    return [
        {
            ">FROM": f"{each.min:,}",
            ">TO": f"{each.max:,}",
            ">RECORDS": f"{each.records:,}",
            " ": "#" * -(-_BAR * each.records // most),
        }
        for each in lengths.histogram
    ]


def as_html(view: View) -> str:
    """Samples a view, and describes it for a notebook."""
    cancelled = threading.Event()
    timer = threading.Timer(_NOTEBOOK_SECONDS, cancelled.set)
    timer.start()
    try:
        parts = list(sections(report_on(view, cancelled=cancelled)))
    finally:
        timer.cancel()
    if any(isinstance(each, Mapped) for each in innermost_first(view)):
        parts.insert(1, "Records are shown as they are before `map`, which has not been run.")
    if view.length != sum(dataset.length for dataset in view.datasets):
        parts.insert(1, "Files, tokens and bytes are those of the whole datasets that it reads.")
    body = (f"<p>{_escaped(part)}</p>" if isinstance(part, str) else _table(part) for part in parts)
    # Without these classes, Jupyter would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _table(rows: Table) -> str:
    def cell(tag: str, title: str, text: str) -> str:
        style = f"text-align: {'right' if title[0] == '>' else 'left'}; white-space: pre-wrap"
        return f'<{tag} style="{style}; font-family: monospace">{_escaped(text)}</{tag}>'

    lines = [[cell("th", title, title.lstrip(">")) for title in rows[0]]]
    lines += [[cell("td", title, text) for title, text in row.items()] for row in rows]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def _escaped(text: str) -> str:
    # A file's name need not be UTF-8, but a notebook must be.
    return html.escape(one_line(text).encode(errors="backslashreplace").decode())
