"""Lets a command that leaves things on disk tidy up however it is asked to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def unwinding() -> AbstractContextManager[None]:
    """Turns a stop signal in this block into `SystemExit`, so that `finally` clauses run."""
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:  # a second Ctrl-C must not cut the tidying short
            stopping = True
            raise SystemExit(128 + number)

    return _handled_by(stop)


@contextmanager
def deferred() -> Iterator[None]:
    """Delays a stop signal that arrives in this block until after it."""
    arrived: list[int] = []
    try:
        with _handled_by(lambda number, frame: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def hidden_from_children() -> Iterator[None]:
    """Makes processes started in this block ignore the Ctrl-C that a terminal sends to all."""
    # They inherit the block. Ignoring the signal instead would lose one meant for this process.
    with deferred():
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = {
        number: signal.signal(number, handler)
        for number in _STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
