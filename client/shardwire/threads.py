"""Runs blocking calls on daemon threads.

A ThreadPoolExecutor would hold up the process's exit until its calls return, and would be left
without threads after a fork.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardwire.per_process import PerProcess

_IDLE_SECONDS = 5.0

_T = TypeVar("_T")


def in_thread(call: Callable[[], _T]) -> Future[_T]:
    """Starts `call` at once, on an idle thread or else a new one."""
    return _pool.get(_Pool).submit(call)


class _Pool:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._calls.put((call, future))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="shardwire-call", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            try:
                _run(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


def _run(call: Callable[[], _T], future: Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_pool: PerProcess[_Pool] = PerProcess()
