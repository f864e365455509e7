"""Runs blocking calls on daemon threads.

A ThreadPoolExecutor would hold up the process's exit until its calls return, and would be left
without threads after a fork.
"""

import math
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardwire_protos.per_process import PerProcess

_IDLE_SECONDS = 5.0  # then a thread ends, so that an idle source has none
_FEW_THREADS = 16  # the most calls of `in_turn` that run at once

_T = TypeVar("_T")


def in_thread(call: Callable[[], _T]) -> Future[_T]:
    """Starts `call` at once, on an idle thread or else a new one."""
    return _pool.get(_Pool).submit(call)


def in_turn(call: Callable[[], _T]) -> Future[_T]:
    """Queues `call` for one of a few threads, so that a crowd of calls starts no crowd of them."""
    return _few.get(lambda: _Pool(_FEW_THREADS)).submit(call)


class _Pool:
    def __init__(self, most_threads: float = math.inf) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._most_threads = most_threads
        self._threads = self._unfinished = 0

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            self._calls.put((call, future))
            self._unfinished += 1
            short = self._threads < min(self._unfinished, self._most_threads)
            self._threads += short
        if short:
            threading.Thread(target=self._work, name="shardwire-call", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            try:
                _run(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def _run(call: Callable[[], _T], future: Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_pool: PerProcess[_Pool] = PerProcess()
_few: PerProcess[_Pool] = PerProcess()
