"""Strikes fault after fault while two trainers read, and reports whether all stayed sound."""

import argparse
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from urllib.parse import urlsplit

import psutil

from soak import chaos, site
from soak.usage import EARLY, Usage
from support import apart, ray_cluster

_SAMPLE_SECONDS = 2.0
_FAULT_SECONDS = (1, 8)  # a silent server counts as down after 5
_RECOVERY_BATCHES, _PATIENCE_SECONDS = 10, 240
_PAUSE_SECONDS = (0.02, 0.3)  # after each batch: within the share of the CPU, and beyond it
_LONGEST_REST_SECONDS = 10  # between faults, to get back within that share


class Soak:
    def __init__(self, place, arguments):
        self._site, self._share, self._seconds = place, arguments.cpu, 60 * arguments.minutes
        self._rng, self._faults = random.Random(arguments.seed), Counter()
        self._usage = Usage(urlsplit(place.proxy.endpoint).port)
        self._controls = [controls for _, controls in place.trainers.values()]
        self._started = self._cpu_before = self._cpu = self._sampled = self._requests = 0

    def run(self):
        place, rng = self._site, self._rng
        for controls in self._controls:
            controls.pause.value = _PAUSE_SECONDS[1]
        self._await_batches()
        self._started, self._cpu_before = time.monotonic(), self._usage.cpu_seconds()
        loader = psutil.Process(place.trainers["loader"][0].pid)
        faults = chaos.Chaos(rng, place.proxy, place.replicas, place.caches, loader)
        firsts, seconds = _shuffled(chaos.OF_THE_REST, rng), _shuffled(chaos.OF_THE_STORE, rng)
        while self._elapsed < self._seconds:
            faults.spares_first = self._elapsed > self._seconds * EARLY[0] / 2
            self._strike(faults, next(firsts), next(seconds))
            self._await_batches()
            rested = self._elapsed + _LONGEST_REST_SECONDS
            while self._over_share and self._elapsed < min(rested, self._seconds):
                self._watch(0.5)
        for controls in self._controls:
            controls.over.value = True
        elapsed = self._elapsed
        for name, (process, _) in place.trainers.items():
            process.join(_PATIENCE_SECONDS)
            if process.exitcode != 0:
                sys.exit(f"The {name} trainer did not end well: its status is {process.exitcode}.")
        return self._report(elapsed)

    @property
    def _elapsed(self):
        return time.monotonic() - self._started

    @property
    def _over_share(self):
        return self._cpu > self._share * self._elapsed

    def _strike(self, faults, first, second):
        """The store recovers first, since a server cannot start without it."""
        try:
            with first(faults), second(faults):
                batches = sum(controls.batches.value for controls in self._controls)
                done = f"{batches:,} batches, {self._requests:,} requests, {self._cpu:.0f} s of CPU"
                names = [first.__name__, second.__name__]
                print(f"{self._elapsed:5.0f} s, {done}:", *names, flush=True)
                self._watch(self._rng.uniform(*_FAULT_SECONDS))
            self._faults.update(names)
        except chaos.Missed:
            pass

    def _await_batches(self):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        goals = {name: c.batches.value for name, (_, c) in self._site.trainers.items()}
        for name, (_, controls) in self._site.trainers.items():
            while controls.batches.value < goals[name] + _RECOVERY_BATCHES:
                if time.monotonic() > deadline:
                    sys.exit(f"The {name} trainer has been stuck for {_PATIENCE_SECONDS} s.")
                self._watch(0.2)

    def _watch(self, seconds):
        """Lets time pass, while it samples the processes and paces the trainers."""
        place, until = self._site, time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(0.1)
            for name, (process, _) in place.trainers.items():
                if not process.is_alive():
                    sys.exit(f"The {name} trainer has failed, with the status {process.exitcode}.")
            if self._started and self._elapsed > self._sampled + _SAMPLE_SECONDS:
                self._sample()

    def _sample(self):
        place, self._sampled = self._site, self._elapsed
        processes = {f"{name} trainer": process for name, (process, _) in place.trainers.items()}
        processes |= {f"replica {at}": node.process for at, node in enumerate(place.replicas)}
        for name, process in processes.items():
            self._usage.sample(name, process.pid, self._elapsed / self._seconds)
        self._cpu = self._usage.cpu_seconds() - self._cpu_before
        for controls in self._controls:
            controls.pause.value = _PAUSE_SECONDS[self._over_share]
        self._requests += len(place.proxy.requests)
        place.proxy.forget()

    def _report(self, elapsed):
        print(f"\n{elapsed:.0f} s on {self._cpu / elapsed:.2f} cores, {self._requests:,} requests.")
        print(", ".join(f"{name} {count}" for name, count in sorted(self._faults.items())))
        for name, (_, each) in self._site.trainers.items():
            print(
                f"{name}: {each.batches.value:,} batches as planned, {each.resumes.value} resumes, "
                f"longest wait {each.longest_wait.value:.1f} s"
            )
        print("\n| process | measure | early | late | highest | |\n|---|---|---|---|---|---|")
        verdicts = list(self._usage.verdicts())
        for name, measure, *values, flat in verdicts:
            cells = [name, measure, *map("{:.0f}".format, values), "flat" if flat else "GROWS"]
            print("|", " | ".join(cells), "|")
        return None if all(flat for *_, flat in verdicts) else "Not everything stayed flat."


def _shuffled(faults, rng):
    return itertools.chain.from_iterable(rng.sample(faults, len(faults)) for _ in itertools.count())


def main():
    parser = argparse.ArgumentParser("soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0, help="picks the data, orders and faults")
    parser.add_argument("--cpu", type=float, default=1 / 3, help="the cores to use, on average")
    arguments = parser.parse_args()
    if not arguments.minutes >= 0.5:
        parser.error("--minutes must be 0.5 or more, or there are too few samples to compare.")
    if any(interface.isup for interface in psutil.net_if_stats().values()):  # no new network yet
        if not (unshare := apart.unshare()):
            parser.error("Ray needs a network namespace; allow `unshare --net`.")
        command = [*unshare, sys.executable, "-m", "soak", *sys.argv[1:]]
        variables = ray_cluster.apart()._env | {"OMP_NUM_THREADS": "1"}
        os.execvpe(command[0], command, os.environ | variables)
    apart.set_up_loopback()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with site.started(arguments.seed) as place:
        return Soak(place, arguments).run()


if __name__ == "__main__":
    sys.exit(main())
