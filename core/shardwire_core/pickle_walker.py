"""Walks chunks of pickles in a process of its own, since a walk holds the GIL.

The parent reads the file and keeps the position, so the child knows no storage and no state, and
the parent can go on without it. This lies outside `formats` so that the child loads no NumPy.
"""

from typing import Any

from shardwire_core.child_calls import Child
from shardwire_core.pickle_opcodes import Walked, walk


class Walker:
    def __init__(self) -> None:
        self._child, self._failed = Child(_walk), False

    def walk(self, chunk: bytes, lines: int, remembered: int) -> Walked:
        if not self._failed:
            try:
                return Walked(*self._child.call(chunk, lines, remembered))
            except (OSError, EOFError, ValueError):
                self._failed = True
        return walk(chunk, lines, remembered)

    def close(self) -> None:
        self._child.close()


def _walk(chunk: bytes, lines: int, remembered: int) -> tuple[Any, ...]:
    return tuple(walk(chunk, lines, remembered))
