"""Runs the command line in real processes."""

import os
import pty
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from support import preloaded

COMMAND = preloaded.COMMAND


def environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    inherited = {
        key: value
        for key, value in os.environ.items()
        if "SHARDWIRE_" not in key or key == "SHARDWIRE_CACHE_DIR"
    }
    return inherited | (extra or {})


def run(*arguments, input=b"", timeout=None, **options) -> subprocess.CompletedProcess[bytes]:
    with started(*arguments, **options) as process:
        outputs = process.communicate(input, timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, *outputs)


def succeeds(*arguments, **options) -> str:
    """The output of a command that must succeed, and be silent on stderr."""
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, b""), result.stderr.decode()
    return result.stdout.decode()


def fails(status: int, *arguments, **options) -> str:
    """The sentence of a command that must fail with that status and one line on stderr."""
    result = run(*arguments, **options)
    sentence = result.stderr.decode()
    assert result.returncode == status, sentence
    assert sentence.startswith("shardwire: ") and sentence.count("\n") == 1, sentence
    assert "Unexpected" not in sentence
    return sentence


@contextmanager
def started(*arguments, env=None, **popen) -> Iterator[subprocess.Popen[bytes]]:
    popen = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | popen
    with preloaded.start(arguments, environment(env), **popen) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*arguments, **options) -> Iterator[str]:
    with started("serve", *arguments, "--port", 0, **options) as process:
        yield endpoint_of(process)


def endpoint_of(server: subprocess.Popen[bytes]) -> str:
    line = server.stdout.readline().decode()
    assert line.startswith("listening on 127.0.0.1:"), line or server.stderr.read()
    return line.split()[-1]


def on_a_terminal(*arguments, **options) -> tuple[str, str]:
    """Runs with only stderr on a terminal. Returns the output, and what the terminal got."""
    ours, theirs = pty.openpty()
    with started(*arguments, stderr=theirs, env={"TERM": "xterm"}, **options) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # EIO is its end
            while chunk := terminal.read(4096):
                shown += chunk
        return process.stdout.read().decode(), shown.decode()


def wait_until(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
