"""Gives the client's modules a `threading`, `queue`, `time` and `random` that obey a scheduler.

It changes modules for the whole process, in which no real thread may use them meanwhile.
"""

import concurrent.futures
import contextlib
import itertools
import queue
import random
import sys
import threading
import time
from collections import deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

from shardwire.transport.cluster import retry
from shardwire_core import backoff
from shardwire_core.per_process import PerProcess

_CHANGED = (
    "shardwire.",
    "shardwire_core.threads",
    "shardwire_core.stopwatch",
    "concurrent.futures._base",
)


class Lock:
    reentrant = False

    def __init__(self, scheduler):
        self._scheduler, self._waiting = scheduler, []
        self.owner, self.depth = None, 0

    def acquire(self, blocking=True):
        scheduler = self._scheduler
        scheduler.give_way()
        task = scheduler.current()
        while self.depth and not (scheduler.stopped or (self.reentrant and self.owner is task)):
            if not blocking:
                return False
            self._waiting.append(task)
            scheduler.sleep(None)
        self.owner, self.depth = task, self.depth + 1
        return True

    def release(self, *exception):
        self.depth -= 1
        while self._waiting and not self.depth:
            self._scheduler.wake(self._waiting.pop())

    __enter__, __exit__ = acquire, release


class RLock(Lock):
    reentrant = True


class Condition:
    def __init__(self, scheduler, lock=None):
        self._scheduler, self._lock, self._waiting = scheduler, lock or RLock(scheduler), []
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *exception):
        self.release()

    def wait(self, timeout=None):
        task, lock = self._scheduler.current(), self._lock
        depth, lock.depth = lock.depth, 1
        self._waiting.append(task)
        lock.release()
        self._scheduler.sleep(timeout)
        lock.acquire()
        lock.depth = depth
        if timed_out := task in self._waiting:
            self._waiting.remove(task)
        return not timed_out

    def wait_for(self, predicate, timeout=None):
        started = self._scheduler.now
        while not (result := predicate()):
            left = None if timeout is None else started + timeout - self._scheduler.clock()
            if left is not None and left <= 0:
                break
            self.wait(left)
        return result

    def notify(self, count=1):
        for task in self._waiting[:count]:
            self._scheduler.wake(task)
        del self._waiting[:count]

    def notify_all(self):
        self.notify(len(self._waiting))


class Event:
    def __init__(self, scheduler):
        self._changed, self._set = Condition(scheduler), False

    def is_set(self):
        return self._set

    def set(self):
        with self._changed:
            self._set = True
            self._changed.notify_all()

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        with self._changed:
            return self._changed.wait_for(self.is_set, timeout)


class SimpleQueue:
    def __init__(self, scheduler):
        self._changed, self._items = Condition(scheduler), deque()

    def put(self, item):
        with self._changed:
            self._items.append(item)
            self._changed.notify()

    def get(self, timeout=None):
        with self._changed:
            if not self._changed.wait_for(lambda: self._items, timeout):
                raise queue.Empty
            return self._items.popleft()


def _modules(scheduler, rng):

    def thread(target, name, args=(), daemon=True):
        return SimpleNamespace(start=partial(scheduler.start, partial(target, *args), name))

    kinds = {kind.__name__: partial(kind, scheduler) for kind in (Lock, RLock, Condition, Event)}
    clock = scheduler.clock
    changes = {
        threading: {**kinds, "Thread": thread, "get_ident": lambda: id(scheduler.current())},
        queue: {"SimpleQueue": partial(SimpleQueue, scheduler)},
        time: {"monotonic": clock, "perf_counter": clock, "sleep": scheduler.sleep},
        random: {"Random": lambda: random.Random(rng.random())},
    }
    return {module: SimpleNamespace(**vars(module) | own) for module, own in changes.items()}


@contextlib.contextmanager
def installed(scheduler, rng):
    futures, numbers = concurrent.futures._base, itertools.count()
    stand_ins = _modules(scheduler, rng)
    with contextlib.ExitStack() as stack:

        def put(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        for module in [each for name, each in sys.modules.items() if name.startswith(_CHANGED)]:
            for name, value in list(vars(module).items()):
                if type(value) is type(sys) and value in stand_ins:
                    put(module, name, stand_ins[value])
                elif type(value) is PerProcess:
                    put(module, name, PerProcess())
        put(retry.RetryTimer.__init__, "__defaults__", (scheduler.clock,))
        put(retry, "_next_logs", {})
        put(backoff, "_jitter", rng)
        # Futures are iterated and locked in the order of their addresses, which no seed decides.
        put(futures.Future, "__hash__", lambda each: vars(each).setdefault("hash", next(numbers)))
        put(futures, "id", hash)
        yield
