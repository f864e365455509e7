"""Runs threads one at a time in an order that a seed picks, on a clock that skips every wait.

A thread is a greenlet. It gives way when it waits, and now and then when it takes a lock.
"""

import heapq
import itertools
import traceback

import greenlet

_TICK_SECONDS = 1e-6  # what reading the clock or taking a lock costs
# This many ticks, with no moment at which every thread waits, are a busy loop.
_MOST_TICKS = 200_000
_GIVE_WAY_SHARE, _LOSE_CPU_SHARE, _LOSE_CPU_SECONDS = 0.1, 0.002, 0.02


class Task(greenlet.greenlet):
    name = ""
    owner = None  # whom it works for. A new thread inherits this.
    wait = None  # the number of the wait that it is in


class Scheduler:
    def __init__(self, rng):
        self.now, self.failure, self.stopped = 1000.0, None, False
        self._rng, self._hub = rng, greenlet.getcurrent()
        self._tasks, self._ready, self._timers = {}, [], []
        self._numbers, self._ticks = itertools.count(), 0

    current = staticmethod(greenlet.getcurrent)

    def start(self, work, name):
        def run():
            try:
                work()
            except Exception:
                self.fail("crash", f"The thread {name} raised:\n{traceback.format_exc()}")
            finally:
                del self._tasks[task]

        task = Task(run, self._hub)
        task.name, task.owner = name, getattr(self.current(), "owner", None)
        self._tasks[task] = None
        self._ready.append(task)

    def run(self, until):
        """Returns once every thread has ended, or something has failed."""
        while self._tasks and not self.failure:
            if self._ready:
                self._ready.pop(self._rng.randrange(len(self._ready))).switch()
            elif self._timers and self._timers[0][0] < until:
                at, wait, task = heapq.heappop(self._timers)
                if task.wait == wait:
                    self.now, self._ticks = max(self.now, at), 0
                    self.wake(task)
            else:
                self.fail("hang", f"These threads never end:\n{self._stacks()}")
        self.stopped = True
        for task in list(self._tasks):
            task.throw()

    def fail(self, rule, text):
        """Ends the run. It raises nothing, since the code under test would catch that."""
        if not self.stopped:
            self.failure = self.failure or (rule, f"At {self.now:.3f}: {text}")

    def clock(self):
        self.now += _TICK_SECONDS
        self._ticks += 1
        if self._ticks > _MOST_TICKS and not self.failure:
            self.fail("hang", f"A thread spins:\n{''.join(traceback.format_stack(limit=8))}")
            self.sleep(None)
        return self.now

    def sleep(self, seconds):
        """Waits for that long, or with None for ever, unless the thread is woken."""
        if self.stopped:
            raise greenlet.GreenletExit
        task = self.current()
        task.wait = next(self._numbers)
        if seconds is not None:
            heapq.heappush(self._timers, (self.now + max(seconds, 0), task.wait, task))
        self._hub.switch()

    def wake(self, task):
        if task.wait is not None:
            task.wait = None
            self._ready.append(task)

    def give_way(self):
        self.clock()
        if self.stopped or (draw := self._rng.random()) > _GIVE_WAY_SHARE:
            return
        if draw < _LOSE_CPU_SHARE:
            self.sleep(self._rng.uniform(0, _LOSE_CPU_SECONDS))
        elif self._ready:
            self._ready.append(self.current())
            self._hub.switch()

    def _stacks(self):
        return "\n".join(
            f"{task.name}:\n{''.join(traceback.format_stack(task.gr_frame, limit=6)[:-1])}"
            for task in self._tasks
        )
