"""The faults of the soak. Each is a context, and lasts as long as that does."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from random import Random

import psutil

from support.cluster import Node, frozen
from support.store_proxy import RESET, SHORT_BODY, Proxy, Refusal

_ERRORS = [Refusal(500, "InternalError"), Refusal(503, "SlowDown")]


class Missed(Exception):
    """There was nothing to strike just now."""


@dataclass
class Chaos:
    rng: Random
    proxy: Proxy
    replicas: list[Node]
    caches: list[Path]
    loader: psutil.Process  # the trainer that has worker processes
    # A restart would hide a leak, so the first replica is no longer killed once this is set.
    spares_first: bool = False

    @contextlib.contextmanager
    def store_delayed(self):
        self.proxy.delay = self.rng.uniform(0.1, 2)
        yield
        self.proxy.delay = 0

    @contextlib.contextmanager
    def store_cuts_replies(self):
        self.proxy.faults.extend(self.rng.choices([RESET, SHORT_BODY, None], k=200))
        yield
        self.proxy.faults.clear()

    @contextlib.contextmanager
    def store_fails(self):
        self.proxy.always = self.rng.choice(_ERRORS)
        yield
        self.proxy.always = None

    @contextlib.contextmanager
    def replica_killed(self):
        replica = self.rng.choice(self.replicas[self.spares_first :])
        replica.kill()
        yield
        replica.start()

    def replica_frozen(self):
        return frozen(self.rng.choice(self.replicas))

    @contextlib.contextmanager
    def both_replicas_away(self):
        self.replicas[1].kill()
        with frozen(self.replicas[0]):
            yield
        self.replicas[1].start()

    @contextlib.contextmanager
    def cache_damaged(self):
        entries = sorted(self.rng.choice(self.caches).rglob("*.entry"))
        for entry in self._some(entries, len(entries) // 8):
            with contextlib.suppress(FileNotFoundError):  # it was evicted
                self._damage(entry)
        yield

    def worker_killed(self):
        own = self.loader.cmdline()  # which a fork keeps
        return self._kill_one(self.loader.children(), lambda words: words == own)

    def actor_killed(self):
        started_here = psutil.Process().children(recursive=True)
        return self._kill_one(started_here, lambda words: "ray::ShardwireWorker" in " ".join(words))

    def _damage(self, entry):
        entry.chmod(0o600)
        with entry.open("r+b", buffering=0) as file:
            at = self.rng.randrange(os.fstat(file.fileno()).st_size or 1)
            match self.rng.choice(["overwrite", "cut", "delete"]):
                case "overwrite":
                    os.pwrite(file.fileno(), self.rng.randbytes(4096), at)
                case "cut":
                    file.truncate(at)
                case "delete":
                    entry.unlink()

    def _kill_one(self, processes, is_wanted):
        wanted = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                wanted += [process] * is_wanted(process.cmdline())
        try:
            self._some(wanted, 1)[0].kill()
        except psutil.NoSuchProcess:
            raise Missed from None
        return contextlib.nullcontext()

    def _some(self, items, count):
        if not 0 < count <= len(items):
            raise Missed
        return self.rng.sample(items, count)


OF_THE_STORE = [Chaos.store_delayed, Chaos.store_cuts_replies, Chaos.store_fails]
OF_THE_REST = [
    Chaos.replica_killed,
    Chaos.replica_frozen,
    Chaos.both_replicas_away,
    Chaos.cache_damaged,
    Chaos.worker_killed,
    Chaos.actor_killed,
]
