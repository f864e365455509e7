"""Keeps the layouts of the groups that a packed or bucketed view has read lately."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from shardwire_core.arrays import Ints

# The layouts of 2 million documents, and more than the default window of the block order opens.
_CACHE_BYTES = 80 << 20
# One read makes no more layouts than this, so a stream's first batch waits for few but its own.
_MOST_NEW = 32


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_T = TypeVar("_T", bound=_Sized)


class RecentLayouts(Generic[_T]):
    def __init__(self) -> None:
        self._kept: OrderedDict[int, _T] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def leading(self, groups: Ints, make: Callable[[int], _T]) -> list[_T]:
        """The layouts of the leading groups, at least one. Groups may repeat."""
        found: dict[int, _T] = {}
        numbers, new = groups.tolist(), 0
        for group in dict.fromkeys(numbers):
            if (layout := self._get(group)) is None:
                if (new := new + 1) > _MOST_NEW:
                    del numbers[numbers.index(group) :]
                    break
                layout = self._keep(group, make(group))
            found[group] = layout
        return [found[group] for group in numbers]

    def _get(self, group: int) -> _T | None:
        with self._lock:
            if group in self._kept:
                self._kept.move_to_end(group)
            return self._kept.get(group)

    def _keep(self, group: int, layout: _T) -> _T:
        with self._lock:
            if self._kept.setdefault(group, layout) is layout:
                self._bytes += layout.nbytes
            while self._bytes > _CACHE_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return layout
