"""Holds what must not cross into another process: locks, threads, connections, counters.

Workers are often forked without pickling, so a new process is noticed by its id.
"""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    """A value that each process makes for itself on first use. It pickles as empty."""

    def __init__(self) -> None:
        # A child keeps its parent's value, unused, so that no destructor runs on inherited state.
        self._values: dict[int, _T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()

    def get(self, make: Callable[[], _T]) -> _T:
        """Returns the value. Threads that race may each call `make`, but all get the same one."""
        process = os.getpid()
        if process not in self._values:
            self._values.setdefault(process, make())
        return self._values[process]

    def peek(self) -> _T | None:
        return self._values.get(os.getpid())
