"""Samples what processes hold, and judges whether it stays flat."""

import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

import psutil

# The medians of these two stretches of the run are compared. Before the first, caches fill.
EARLY, LATE = (0.25, 0.5), (0.75, 1.0)
# How far each measure may rise: by a share of its early value, plus an amount.
_ALLOWED = {"MiB": (0.05, 8), "threads": (0, 4), "descriptors": (0, 6), "children": (0, 1)}


class Usage:
    def __init__(self):
        self._samples = defaultdict(list)
        self._cpu = {}

    def sample(self, name, pid, progress):
        """Notes what a process holds, when that share of the run has passed."""
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, KeyError):  # it is dead
            process, lines = psutil.Process(pid), Path(f"/proc/{pid}/status").read_text()
            status = dict(line.split(":", 1) for line in lines.splitlines())
            # Without the pages of mapped files, which are the kernel's to drop.
            memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) / 1024
            values = memory, int(status["Threads"]), process.num_fds(), len(process.children())
            for measure, value in zip(_ALLOWED, values, strict=True):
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
            share, amount = _ALLOWED[measure]
            highest = max(value for _, value in samples)
            yield name, measure, early, late, highest, late <= early * (1 + share) + amount
