"""Calls a function in a child process: one that holds the GIL, or that does not survive a fork.

The child is a bare interpreter that imports only the function's module. Arguments and results are
what `marshal` can write.
"""

import contextlib
import importlib
import marshal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any


class Child:
    """Starts on first use, and again after a failure. It ends with its parent.

    `roots` are the folders from which it may import, besides the standard library and this package.
    """

    def __init__(self, function: Callable[..., Any], roots: Sequence[str] = ()) -> None:
        self._arguments = [function.__module__, function.__name__, *roots]
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, *arguments: Any) -> Any:
        """Raises OSError, EOFError or ValueError if the child fails. One call runs at a time."""
        try:
            process = self._process = self._process or _start(self._arguments)
            assert process.stdin is not None and process.stdout is not None
            _send(process.stdin, arguments)
            return _receive(process.stdout)
        except BaseException:  # or the next call might get this one's answer
            self.close()
            raise

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _start(arguments: list[str]) -> "subprocess.Popen[bytes]":
    # Not multiprocessing, which would fork or import the user's script again. Its own session
    # leaves Ctrl-C to the parent. -I and -S keep out the user's folder and start-up hooks, which
    # might print.
    program = f"import sys; sys.path += sys.argv[3:]; import {__name__} as it; it.main()"
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", program, *arguments, str(Path(__file__).parents[1])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _send(pipe: IO[bytes], values: Any) -> None:
    message = marshal.dumps(values)
    pipe.write(len(message).to_bytes(8, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other side is gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8), "little")))


def main() -> None:
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    with contextlib.suppress(EOFError):
        while True:
            _send(sys.stdout.buffer, function(*_receive(sys.stdin.buffer)))
