"""Hands out a loader's batches, one pass at a time, and counts each into the position."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from shardwire.prefetch.waits import Account
from shardwire.torch.accelerate import check_schedulers, checking
from shardwire.torch.position import Position
from shardwire.torch.workers import Batches
from shardwire_core.errors import ShardwireError


class Passes:
    """Starts and ends the passes of one loader. Only the latest pass may move the position."""

    def __init__(
        self, batches: Batches, account: Account, with_info: bool, check_scheduler: bool
    ) -> None:
        self._batches, self.account, self._with_info = batches, account, with_info
        self._check_scheduler = check_scheduler
        self._running: object | None = None  # a token that the latest pass also holds
        self._left = 0  # batches of that pass
        self._skipping: object | None = None  # its token, once `skip` has moved it ahead

    def skip(self, position: Position, batches: int) -> None:
        latest = self._running or self._skipping
        position.skip(batches)
        self._skipping = latest

    def end(self) -> None:
        self._skipping = None
        if self._running is not None:
            self.account.settle()
            self._running = None
            checking.discard(self)
            self._batches.end_pass(complete=not self._left)

    def close(self, failed: bool = False) -> None:
        self._running = self._skipping = None
        checking.discard(self)
        self._batches.close(failed)

    def read(self, position: Position, retry: bool) -> Iterator[Any]:
        started = time.perf_counter()
        if not (count := position.begin_pass(retry)):
            return
        plan = position.plan
        self._running = this = object()
        self._left = count
        if self._check_scheduler:
            check_schedulers(self)
        # Bound now, since late in the exit this module's names are gone.
        exiting, getpid, process = sys.is_finalizing, os.getpid, os.getpid()
        try:
            batches = self._batches.of_pass(plan.rest_of_epoch())
            for k in range(count):
                if self._running is not this:
                    raise _SkippedError if self._skipping is this else _OvertakenError
                batch, spent = next(batches)
                if self._with_info:
                    batch = batch, torch.from_numpy(plan[k]), torch.from_numpy(plan.valid(k))
                position.taken, self._left = k + 1, count - k - 1
                self.account.waited(started, spent)
                yield batch
                del batch  # or it would live on while the next is made
                started = time.perf_counter()
        except (Exception, KeyboardInterrupt):
            if self._running is this:
                self.close(failed=True)  # a worker may be stuck, so persistent ones go too
            raise
        finally:
            if self._running is this and not exiting() and getpid() == process:
                self.end()


class _OvertakenError(Exception):
    """Something else has moved the position that a pass was reading from."""


class _SkippedError(Exception):
    """The position has moved ahead, and the pass is to go on from there."""


class Pass:
    """Tries the same batch again after an error, where a generator would end the epoch."""

    def __init__(self, read: Callable[[bool], Iterator[Any]]) -> None:
        self._read = read
        self._batches: Iterator[Any] | None = read(False)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while self._batches is not None:
            try:
                return next(self._batches)
            except StopIteration:
                raise
            except _OvertakenError:
                self._batches = None
            except _SkippedError:
                self._batches = self._read(True)
            except BaseException:
                self._batches = self._read(True)
                raise
        raise ShardwireError(
            "This pass is over: the loader was since iterated again, closed, or moved "
            "by load_state_dict or set_epoch. Start a new pass with iter(loader)."
        )
