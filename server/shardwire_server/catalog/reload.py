"""Keeps the open datasets in step with those that are wanted, while the server runs.

Each addition opens on a thread of its own, so one that is slow or bad affects no other.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardwire_core import counters
from shardwire_core.errors import ConfigError, ShardwireError, UnavailableError
from shardwire_core.progress import Progress, silent
from shardwire_server.config.spec import DatasetSpec, Entries

_POLL_SECONDS = 0.25
# A dataset that does not open is tried again, since its files may still be on their way.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0

_LOADER = "shardwire-load"

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass(eq=False)
class _Slot(Generic[_T]):
    spec: DatasetSpec
    state: _T | ShardwireError
    fault: str | None = None

    @property
    def live(self) -> bool:
        return not isinstance(self.state, ShardwireError)


class Reloader(Generic[_T]):
    """Opens the wanted datasets, and gives `publish` each name with its dataset or its error.

    With `in_worker` it takes every change as it comes, since the supervisor has already checked it.
    """

    def __init__(
        self,
        open: Callable[[str, DatasetSpec, Progress], _T],
        publish: Callable[[dict[str, _T | ShardwireError]], None],
        in_worker: bool = False,
    ) -> None:
        self._open, self._publish, self._in_worker = open, publish, in_worker
        self._lock = threading.Lock()
        self._wanted: Entries = {}
        self._slots: dict[str, _Slot[_T]] = {}
        self._unreadable: str | None = None  # why what is wanted cannot be found out
        self._reported: set[str] = set()

    @property
    def live(self) -> int:
        return sum(slot.live for slot in self._slots.values())

    def start(self, wanted: Entries, may_fail: Callable[[str], bool], progress: Progress) -> None:
        """Opens the first datasets on this thread. Raises the error of any, unless `may_fail`."""
        failed = []
        for name, spec in wanted.items():
            if isinstance(spec, ShardwireError):
                if not may_fail(name):
                    raise spec
                continue
            try:
                self._slots[name] = _Slot(spec, self._open(name, spec, progress))
            except Exception as error:
                if not may_fail(name):
                    raise
                self._slots[name] = _Slot(spec, _loading(name))
                _note_failure(name, self._slots[name], error)
                failed.append(name)
        with self._lock:
            self._wanted = wanted
            self._publish_states()
            for name in failed:
                self._load(name, self._slots[name], _FIRST_RETRY_SECONDS)

    def watch(self, read: Callable[[], Entries]) -> None:
        """Polls from now on. While `read` raises, everything stays as it is."""

        def poll() -> None:
            while True:
                time.sleep(_POLL_SECONDS)
                try:
                    self.update(read)
                except Exception as error:  # also a thread that cannot be started
                    with self._lock:
                        self._unreadable = f"{error} The datasets stay as they are."
                        self._report()

        threading.Thread(target=poll, name="shardwire-reload", daemon=True).start()

    def update(self, read: Callable[[], Entries]) -> None:
        """Retires and adds datasets to match `read()`. A live one is never redefined."""
        with self._lock:
            wanted = read()
            if wanted is self._wanted and not self._unreadable:
                return
            self._wanted, self._unreadable = wanted, None
            for name, slot in list(self._slots.items()):
                stays = slot.live and name in wanted and not self._in_worker
                if wanted.get(name) != slot.spec and not stays:
                    del self._slots[name]
                    if slot.live:
                        _log.info("Retired the dataset %r.", name)
            for name, spec in wanted.items():
                if isinstance(spec, DatasetSpec) and name not in self._slots:
                    slot = _Slot[_T](spec, _loading(name))
                    self._load(name, slot, 0)
                    self._slots[name] = slot
            self._publish_states()

    def _load(self, name: str, slot: _Slot[_T], pause: float) -> None:
        def load(pause: float) -> None:
            while not slot.live:
                time.sleep(pause)
                with self._lock:
                    if self._slots.get(name) is not slot:
                        return
                try:
                    slot.state, slot.fault = self._open(name, slot.spec, silent), None
                    _log.info("Added the dataset %r.", name)
                except Exception as error:
                    _note_failure(name, slot, error)
                with self._lock:
                    self._publish_states()
                pause = min(2 * pause or _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)

        threading.Thread(target=load, args=(pause,), name=_LOADER, daemon=True).start()

    def _publish_states(self) -> None:
        states: dict[str, _T | ShardwireError] = {}
        for name, spec in self._wanted.items():
            if name in self._slots:
                states[name] = self._slots[name].state
            elif isinstance(spec, ShardwireError):
                states[name] = spec
        self._publish(states)
        self._report()

    def _report(self) -> None:
        """Logs each fault once, for as long as it lasts."""
        faults = {self._unreadable, *(slot.fault for slot in self._slots.values())}
        if not self._in_worker:
            faults |= _faults(self._wanted, self._slots)
        current = {fault for fault in faults if fault}
        for fault in sorted(current - self._reported):
            _log.error("%s", fault)
        self._reported = current
        counters.set_level(("config_errors",), len(current))


def abandon_additions() -> None:
    """Ends the process if a dataset is being opened, since Python would wait for its scans."""
    if any(thread.name == _LOADER for thread in threading.enumerate()):
        os._exit(0)


def _faults(wanted: Entries, slots: Mapping[str, _Slot[_T]]) -> set[str]:
    return {
        str(spec)
        if isinstance(spec, ShardwireError)
        else f"The dataset {name!r} is live and cannot be redefined, so it stays as it was; give "
        "the new one another name, or retire this one first."
        for name, spec in wanted.items()
        if isinstance(spec, ShardwireError) or (name in slots and spec != slots[name].spec)
    }


def _loading(name: str) -> UnavailableError:
    return UnavailableError(f"The dataset {name!r} is still being opened.")


def _note_failure(name: str, slot: _Slot[_T], error: Exception) -> None:
    if not isinstance(error, ShardwireError):
        error = ConfigError(f"Dataset {name!r} failed with {error!r}.")
    slot.fault, slot.state = str(error), error.replace()
