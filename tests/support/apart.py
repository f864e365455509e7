"""Runs a module's tests in one process of their own, away from the tests that fork.

    apart = Apart()
    process = apart.fixture()

    @apart
    def test_something(tmp_path): ...

Such a test imports its framework in its body, and takes only fixtures that can be pickled.
"""

import contextlib
import fcntl
import functools
import importlib
import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import psutil
import pytest

from support.programs import python_path

# An address that is not loopback, and that a process with `only_loopback` has in its own network.
BEYOND = "192.0.2.1"

_SET_INTERFACE_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 1


class Apart:
    """`inspect` runs in the process after a failure. It returns what to add to the report, and
    whether the framework has crashed, in which case a new process tries the test once more."""

    def __init__(self, env=None, only_loopback=False, inspect=None):
        self._env, self._only_loopback, self._inspect = env or {}, only_loopback, inspect

    def __call__(self, test):
        @functools.wraps(test)
        def forward(**fixtures):
            failure, crashed = self._run(test, fixtures)
            if crashed:
                warnings.warn(f"The framework crashed under a test:\n{failure}", stacklevel=1)
                self._end()
                self._start()
                if "tmp_path" in fixtures:
                    fixtures["tmp_path"] = self._folders.mktemp("again")
                failure, _ = self._run(test, fixtures)
            if failure:
                pytest.fail(failure, pytrace=False)

        return forward

    def fixture(self):
        @pytest.fixture(scope="module", autouse=True)
        def process(cache_dir, tmp_path_factory):
            self._folders = tmp_path_factory
            self._start()
            yield
            assert self._end() == 0

        return process

    def _start(self):
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, __file__, str(theirs.fileno())]
        if self._only_loopback:
            if not (prefix := unshare()):
                pytest.skip("these tests need a network namespace; allow `unshare --net`")
            command = [*prefix, *command, "loopback"]
        with theirs:
            self._child = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONPATH": python_path(), **self._env},
                cwd=self._folders.mktemp("apart"),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _run(self, test, fixtures):
        self._pipe.send((test.__module__, test.__name__, fixtures, self._inspect))
        try:
            return self._pipe.recv()
        except BaseException:  # after a timeout, its answer would be taken for the next test's
            self._pipe.close()
            raise

    def _end(self):
        """Returns the process's exit status, or None if it had to be killed."""
        self._pipe.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._child.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


def unshare():
    """What to put before a command to give it a network of its own, if that is allowed."""
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def set_up_loopback():
    assert not any(each.isup for each in psutil.net_if_stats().values()), "not a new network"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(BEYOND))
        fcntl.ioctl(handle, _SET_ADDRESS, alias)


def _serve(pipe):
    while True:
        try:
            module, name, fixtures, inspect = pipe.recv()
        except EOFError:
            return
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**fixtures)
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
            report, crashed = inspect() if inspect else ("", False)
            pipe.send((failure + report, crashed))
        else:
            pipe.send((None, False))


if __name__ == "__main__":
    if "loopback" in sys.argv:
        set_up_loopback()
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
