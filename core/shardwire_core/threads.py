"""Runs blocking calls on daemon threads, of which all the sources of a process share a few.

Calls come in groups, such as those to one server. A group has a limit of its own, and the last
threads are kept for groups that have none, so calls that hang hold up only their own group.

A ThreadPoolExecutor would delay the process's exit until its calls return, would be left without
threads after a fork, and refuses all work once the main thread has returned.
"""

import contextlib
import functools
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shardwire_core.per_process import PerProcess
from shardwire_core.progress import Advance

_IDLE_SECONDS = 5.0  # then a thread ends, so that an idle source has none
# With the four threads of a stream and the caller's, a process stays under 48.
_MOST_THREADS = 40
# From here on, only a group's first call gets a thread. The last of all are for groups that
# others may be waiting for.
_COMMON_THREADS, _UNHURRIED_THREADS = 30, 36

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_Call: TypeAlias = tuple[Callable[[], Any], Future[Any]]


class Group(NamedTuple):
    """Calls of which `width` at most run at once. `urgent` ones never wait for other calls."""

    name: Hashable
    width: int
    urgent: bool = False


def in_thread(call: Callable[[], _T]) -> Future[_T]:
    """Starts `call` on a thread of its own. For callers that have one such call at a time."""
    future: Future[_T] = Future()
    threading.Thread(target=_run, args=(call, future), name="shardwire-wait", daemon=True).start()
    return future


def map_in_threads(
    work: Callable[[_Item], _T],
    items: Iterable[_Item],
    width: int,
    *,
    advance: Advance = lambda amount: None,
    interrupt: Callable[[], None] = lambda: None,
    wait: bool = True,
) -> list[_T]:
    """Returns the results of `work` for the items, in order, from up to `width` threads of its own.

    With a width of 1, the caller's thread does the work. An error drops the calls that have not
    begun, tells those that have through `interrupt` and, with `wait`, waits for them. The process's
    exit always waits for them, since a library's C++ may abort if it is cut off.
    """
    if width == 1:
        return _counted(map(work, items), advance)
    calls: deque[_Call] = deque((functools.partial(work, item), Future()) for item in items)
    futures = [future for _, future in calls]

    def take_calls() -> None:
        with contextlib.suppress(IndexError):
            while True:
                _run(*calls.popleft())

    started = []
    try:
        for _ in range(min(width, len(calls))):
            thread = threading.Thread(target=take_calls, name="shardwire-side", daemon=False)
            thread.start()
            started.append(thread)
        return _counted((future.result() for future in futures), advance)
    except BaseException:
        calls.clear()
        interrupt()
        raise
    finally:
        for thread in started if wait else ():
            thread.join()


def _counted(results: Iterable[_T], advance: Advance) -> list[_T]:
    done = []
    for result in results:
        done.append(result)
        advance(1)
    return done


def submit(group: Group, call: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()
    _pool.get(_Pool).submit(group, (call, future), may_wait=True)
    return future


def try_submit(group: Group, call: Callable[[], _T]) -> Future[_T] | None:
    """Starts `call` on a shared thread, unless it would have to wait for one."""
    future: Future[_T] = Future()
    return future if _pool.get(_Pool).submit(group, (call, future), may_wait=False) else None


def to_server(address: str) -> Group:
    """Returns the group of the small calls that find out about one server, or one name."""
    return Group(address, 2, urgent=True)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Group, deque[_Call]] = {}
        self._started: queue.SimpleQueue[tuple[Group, _Call]] = queue.SimpleQueue()
        self._running: Counter[Group] = Counter()
        self._busy = self._threads = 0

    def submit(self, group: Group, call: _Call, may_wait: bool) -> bool:
        with self._lock:
            if self._has_room(group):
                self._start(group, call)
            elif may_wait:
                self._waiting.setdefault(group, deque()).append(call)
            else:
                return False
        self._add_threads()
        return True

    def _has_room(self, group: Group) -> bool:
        if running := self._running[group]:
            return running < group.width and self._busy < _COMMON_THREADS
        return self._busy < (_MOST_THREADS if group.urgent else _UNHURRIED_THREADS)

    def _start(self, group: Group, call: _Call) -> None:
        self._running[group] += 1
        self._busy += 1
        self._started.put((group, call))

    def _add_threads(self) -> None:
        with self._lock:
            missing = max(0, self._busy - self._threads)
            self._threads += missing
        try:
            while missing:
                threading.Thread(target=self._work, name="shardwire-call", daemon=True).start()
                missing -= 1
        finally:  # after Ctrl-C, a thread that is counted but absent would leave calls waiting
            with self._lock:
                self._threads = max(0, self._threads - missing)

    def _work(self) -> None:
        needed = True
        while needed:
            try:
                self._serve(*self._started.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    needed = self._threads <= self._busy
                    self._threads -= not needed

    def _serve(self, group: Group, call: _Call) -> None:
        _run(*call)
        with self._lock:
            self._running[group] -= 1
            self._busy -= 1
            if not self._running[group]:
                del self._running[group]
            for other in sorted(self._waiting, key=self._running.__getitem__):
                calls = self._waiting[other]
                while calls and self._has_room(other):
                    self._start(other, calls.popleft())
                if not calls:
                    del self._waiting[other]
        self._add_threads()


def _run(call: Callable[[], _T], future: Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_pool: PerProcess[_Pool] = PerProcess()
