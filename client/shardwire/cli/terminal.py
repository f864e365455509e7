"""Prints results on standard output, and errors and progress on standard error.

Paths, names and records come from users and servers, so they are printed as plain text, with
control characters escaped. Only the progress bar goes through rich.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager

from shardwire_core.progress import on_terminal
from shardwire_core.text import in_units, one_line


def say(line: str) -> None:
    """Prints a line of results at once, since a script may be waiting for it."""
    print(one_line(line), flush=True)


def warn(sentence: str) -> None:
    print(f"shardwire: {one_line(sentence)}", file=sys.stderr, flush=True)


def rate(records: int, size: int, seconds: float) -> str:
    return f"{records / seconds:,.0f} records/s, {in_units(size / seconds)}/s"


def print_table(rows: Iterable[Mapping[str, str]]) -> None:
    """Prints cells under their titles, to the right if the title starts with ">"."""
    table, columns = list(rows), []
    for title in table[0] if table else ():  # not with rich, which would cut a fingerprint to fit
        cells = [title.lstrip(">"), *(one_line(row[title]) for row in table)]
        pad, width = str.rjust if title[0] == ">" else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        say("  ".join(line).rstrip())


def progress(label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
    """Shows a bar on a terminal while the block runs, and gives the function that advances it."""
    return on_terminal(one_line(label), total)
