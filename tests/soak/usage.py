"""Samples what processes hold, and judges whether it stays flat."""

import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

import psutil

from shardwire_server.storage.remote.store import CONNECTIONS

# The medians of these two stretches of the run are compared. Before the first, caches fill.
EARLY, LATE = (0.25, 0.5), (0.75, 1.0)
# How far each measure may rise: by a share of its early value, plus an amount.
_ALLOWED = {"MiB": (0.05, 8), "threads": (0, 4), "descriptors": (0, 6), "children": (0, 1)}
# These descriptors come and go with the need for them, so they are held to their limit instead.
_TO_STORE = "store connections"


class Usage:
    def __init__(self, store_port):
        self._store_port = store_port
        self._samples = defaultdict(list)
        self._cpu = {}

    def sample(self, name, pid, progress):
        """Notes what a process holds, when that share of the run has passed."""
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, KeyError):  # it is dead
            process, lines = psutil.Process(pid), Path(f"/proc/{pid}/status").read_text()
            status = dict(line.split(":", 1) for line in lines.splitlines())
            # Without the pages of mapped files, which are the kernel's to drop.
            memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) / 1024
            peers = [each.raddr for each in process.net_connections("tcp") if each.raddr]
            to_store = sum(peer.port == self._store_port for peer in peers)
            threads, others = int(status["Threads"]), process.num_fds() - to_store
            values = memory, threads, others, len(process.children()), to_store
            for measure, value in zip([*_ALLOWED, _TO_STORE], values, strict=True):
                self._samples[name, measure].append((progress, value))

    def cpu_seconds(self):
        """Returns the time used by this process and all that it has started, alive or not."""
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._cpu[process] = sum(process.cpu_times()[:2])
        return sum(self._cpu.values())

    def verdicts(self):
        """Yields each process and measure, its early, late and highest value, and if it is flat."""
        for (name, measure), samples in self._samples.items():
            early, late = (
                statistics.median(value for at, value in samples if start <= at <= end)
                for start, end in (EARLY, LATE)
            )
            highest = max(value for _, value in samples)
            if measure == _TO_STORE:
                flat = highest <= CONNECTIONS
            else:
                share, amount = _ALLOWED[measure]
                flat = late <= early * (1 + share) + amount
            yield name, measure, early, late, highest, flat
