"""Walks chunks of pickles in a process of its own, since a walk holds the GIL.

The parent reads the file and keeps the position, so the child knows no storage and no state, and
the parent can go on without it. This lies outside `formats` so that the child loads no NumPy.
"""

import contextlib
import marshal
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

from shardwire_core import pickle_opcodes
from shardwire_core.pickle_opcodes import Walked, walk


class Walker:
    """Starts its child on first use."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._failed = False

    def walk(self, chunk: bytes, lines: int, remembered: int) -> Walked:
        if not self._failed:
            try:
                child = self._child = self._child or _start()
                assert child.stdin is not None and child.stdout is not None
                _send(child.stdin, (chunk, lines, remembered))
                return Walked(*_receive(child.stdout))
            except (OSError, EOFError, ValueError):
                self._failed = True
        return walk(chunk, lines, remembered)

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(BrokenPipeError), self._child as child:
                child.kill()


def _start() -> "subprocess.Popen[bytes]":
    # Not multiprocessing, which would fork or import the user's script again. Its own session
    # leaves Ctrl-C to the parent. -I and -S keep out the user's folder and start-up hooks, which
    # might print, so the two packages are found by their own paths.
    roots = [str(Path(file).parents[1]) for file in (__file__, pickle_opcodes.__file__)]
    program = f"import sys; sys.path += sys.argv[1:]; import {__name__} as it; it.main()"
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", program, *roots],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _send(pipe: IO[bytes], values: tuple[Any, ...]) -> None:
    message = marshal.dumps(values)
    pipe.write(len(message).to_bytes(4, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other side is gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(4), "little")))


def main() -> None:
    with contextlib.suppress(EOFError):
        while True:
            _send(sys.stdout.buffer, tuple(walk(*_receive(sys.stdin.buffer))))
