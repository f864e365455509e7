"""What commands show: results on standard output, errors and progress on standard error.

Paths, names and records come from users and servers, so they are printed as plain text, with
control characters escaped. Only the progress bar goes through rich.
"""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def one_line(text: str) -> str:
    """Escapes whatever would break the line or steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(line: str) -> None:
    """Prints a line of results at once, since a script may be waiting for it."""
    print(one_line(line), flush=True)


def warn(sentence: str) -> None:
    print(f"shardwire: {one_line(sentence)}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: float) -> str:
    """A number of bytes, in the largest decimal unit that leaves a whole one."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def rate(records: int, size: int, seconds: float) -> str:
    return f"{records / seconds:,.0f} records/s, {in_units(size / seconds)}/s"


def progress(label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
    """Shows a bar on a terminal while the block runs, and gives the function that advances it."""
    from shardwire_server.progress import on_terminal

    return on_terminal(one_line(label), total)
