"""Reports the progress of long work, as a bar on a terminal."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import rich.progress

Advance: TypeAlias = Callable[[int], None]
# Called with a label and a total.
Progress: TypeAlias = Callable[[str, int], contextlib.AbstractContextManager[Advance]]

# A bar is redrawn this often, however often it is advanced.
_REDRAW_SECONDS = 0.1
# A library call that ends sooner shows nothing.
_LONG_SECONDS = 0.5


@contextlib.contextmanager
def silent(label: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None


def if_long(label: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    return on_terminal(label, total, after_seconds=_LONG_SECONDS)


@contextlib.contextmanager
def on_terminal(label: str, total: int | None, after_seconds: float = 0) -> Iterator[Advance]:
    """Shows a bar on standard error while the block runs, and yields the function that advances it.

    Any thread may advance it, for every record. Off a terminal nothing is shown.
    """
    if not _is_terminal(sys.stderr):
        yield lambda amount: None
        return
    lock = threading.Lock()
    bar: rich.progress.Progress | None = None
    done, due = 0, time.monotonic() + after_seconds

    def advance(amount: int) -> None:
        nonlocal bar, done, due
        with lock:
            done += amount
            if (now := time.monotonic()) >= due:
                due = now + _REDRAW_SECONDS
                bar = bar or _started_bar(label, total)
                bar.update(bar.task_ids[0], completed=done)

    try:
        advance(0)
        yield advance
    finally:
        if bar:
            bar.stop()


def _is_terminal(stream: object) -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # a program may replace or close it
        return bool(stream.isatty())  # type: ignore[attr-defined]
    return False


def _started_bar(label: str, total: int | None) -> "rich.progress.Progress":
    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=_is_terminal(sys.stdout),  # or results for a pipe would reach the screen
    )
    bar.add_task(label, total=total)
    bar.start()
    bar.console.show_cursor()  # a server that is killed could not bring it back
    return bar
