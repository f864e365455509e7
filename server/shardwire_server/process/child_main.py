"""The program that a `Child` runs."""

import os
import pickle
import signal
import sys
import threading
import time

from shardwire_core.errors import ShardwireError
from shardwire_core.progress import if_long
from shardwire_server.process.imports import without_collections

_PARENT_POLL_SECONDS = 0.2


def main() -> None:
    with without_collections():
        from shardwire_server.config.settings import Listening
        from shardwire_server.process.main import run, run_worker
    parent, specs, settings, worker = pickle.load(sys.stdin.buffer)
    outcomes = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that is printed can spoil the outcome

    def report(outcome: Listening | ShardwireError) -> None:
        with outcomes:
            pickle.dump(outcome, outcomes)

    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        if worker:
            run_worker(settings, worker, report)
        else:
            run(specs, settings, report, if_long)
    except ShardwireError as error:
        report(error)


def _end_with(parent: int) -> None:
    # Polled, since a pipe stays open in the parent's forks, and PR_SET_PDEATHSIG follows a thread.
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)  # which, unlike SIGTERM, gives up the port at once


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the server has its own handler
    # A parent such as a Ray worker blocks these, and the server would then outlive it.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))
    main()
