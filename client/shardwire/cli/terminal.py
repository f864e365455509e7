"""What commands show: results on standard output, errors and progress on standard error.

Paths, names and records come from users and servers, so they are printed as plain text, with
control characters escaped. Only the progress bar goes through rich.
"""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A bar is redrawn this often, however often it is advanced.
REDRAW_SECONDS = 0.1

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


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar while the block runs, and yields the function that advances it.

    Any thread may advance it, for every record. Off a terminal nothing is shown.
    """
    if not sys.stderr.isatty():
        yield lambda amount: None
        return

    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or results meant for a pipe would reach the screen
    )
    task = bar.add_task(one_line(label), total=total)
    lock = threading.Lock()
    done, due = 0, 0.0

    def advance(amount: int) -> None:
        nonlocal done, due
        with lock:
            done += amount
            if (now := time.monotonic()) >= due:
                due = now + REDRAW_SECONDS
                bar.update(task, completed=done)

    with bar:
        yield advance
