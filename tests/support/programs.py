"""Runs small programs as users would, each in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def python_path():
    """A PYTHONPATH with which a program finds the tests' modules, and the code under test."""
    tests = Path(__file__).parents[1]
    return ":".join(filter(None, (f"{tests}:{tests.parent}", os.environ.get("PYTHONPATH"))))


def start_python(code, *arguments, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": python_path(), **(env or {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes, **options)


def run_python(code, *arguments, timeout=120, env=None):
    """Returns what the program prints. It must succeed, with nothing on standard error."""
    with start_python(code, *arguments, env=env) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), f"status {process.returncode}: {errors}"
    return output
