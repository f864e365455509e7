"""Starts a server in a child process, which ends with its parent.

The parent pickles its id, the datasets and the settings to standard input. It gets back, pickled on
standard output, where it listens or the error that stopped the start.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from shardwire_core.errors import ShardwireError
from shardwire_protos.methods import QUIET_GRPC
from shardwire_server.config.settings import Listening, Settings
from shardwire_server.config.spec import DatasetSpec

if TYPE_CHECKING:
    from shardwire_server.process.shared_state import Worker

# Longer than a server's own grace for running calls.
_STOP_SECONDS = 15.0
# A server multiplies no matrices, and these threads would spin while it starts.
_NO_BLAS_THREADS = {"OPENBLAS_NUM_THREADS": "1"}


class Child:
    """A whole server, or a `worker` that shares its parent's ports and datasets."""

    def __init__(
        self,
        specs: Mapping[str, DatasetSpec],
        settings: Settings,
        worker: "Worker | None" = None,
    ) -> None:
        self._parent = os.getpid()
        self._arguments = pickle.dumps((self._parent, specs, settings, worker))
        # Not multiprocessing, which would fork or import the user's script again. Its own process
        # group leaves Ctrl-C to the parent. -P keeps the user's folder off the module path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardwire_server.process.child_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**QUIET_GRPC, **_NO_BLAS_THREADS, **os.environ},
            start_new_session=True,
            pass_fds=[worker.descriptor] if worker else (),
        )

    def listening(self, meanwhile: Callable[[], object] = lambda: None) -> Listening:
        """Waits until it can answer. Call it once."""
        process = self.process
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(self._arguments)
        with process.stdout:
            meanwhile()
            try:
                outcome: Listening | ShardwireError = pickle.load(process.stdout)
            except EOFError:
                status = process.wait()
                outcome = ShardwireError(f"The server ended at its start with status {status}.")
        if isinstance(outcome, ShardwireError):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Lets running calls finish, and waits for the process to end."""
        if os.getpid() == self._parent:  # a forked worker must not end its parent's server
            self.process.terminate()
            self.wait()

    def wait(self) -> None:
        """Waits for a process that has been told to stop, and kills it if it does not."""
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
