"""Tells the servers which blocks a stream will read soon, so that they load them ahead of need.

A thread walks the stream's own plan a little ahead of the fetches. So each rank and worker names
just the blocks that it will read, in any order that keeps to blocks and through any view. A fetch
that overtook its hint would cost a request for each record, so it waits for that thread, but only
briefly. The thread's failures cost only speed.

Where the data is only a few windows and the cache has room, one hint names a whole epoch. Its
blocks then have neighbours, and the servers fetch them in few large requests.
"""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardwire.order.feistel import CHUNK
from shardwire.order.plan import Plan
from shardwire.views.view import Leaf, View
from shardwire_core.arrays import Ints
from shardwire_core.errors import ConfigError
from shardwire_core.indices import Indices
from shardwire_protos.description import Description
from shardwire_protos.limits import MAX_FETCH_BYTES

# Hints run ahead by this share of the window, which the cache must hold besides the window.
_LEAD_SHARE = 1 / 4
# In stored order they run ahead by this much, or by a block if that is larger.
_SEQUENTIAL_LEAD_BYTES = 32 << 20
# Seconds of reading at any rate, and little enough to compute at a stream's start.
_MOST_LEAD_RECORDS = 1 << 18
# Hints go out at most this often for each lead, and so stay between 3/4 and all of it ahead.
_HINTS_PER_LEAD = 4
# A block that has not come up for this many leads, which is a window, may have been evicted.
_REMEMBERED_LEADS = 4
# A fetch waits this long for its hint. If that is in vain, none waits until hints are ahead again.
_PATIENCE_SECONDS = 1.0
# A whole epoch is hinted if it is at most this many windows, and this share of the cache.
_WHOLE_WINDOWS, _WHOLE_SHARE = 8, 1 / 2
# Of a cache that the data exceeds, a fetch takes at most this share. Those in flight load their
# blocks side by side, beside a window of half the cache and the lead.
_SPAN_SHARE = 1 / 16

_log = logging.getLogger("shardwire")


class Hinted:
    """The blocks of one dataset that a stream has named lately, by their first records."""

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}
        self._older: dict[int, None] = {}
        self.retries = 0.0  # of the dataset's fetches, when it was last looked at

    def new_among(self, firsts: Ints) -> Ints:
        """Notes that these blocks have come up, and returns those that are news, in order."""
        blocks = dict.fromkeys(firsts.tolist())
        new = [first for first in blocks if first not in self._recent and first not in self._older]
        self._recent |= blocks
        return np.array(new, np.int64)

    def age(self) -> None:
        self._recent, self._older = {}, self._recent

    def forget(self) -> None:
        self._recent, self._older = {}, {}


class Hinter:
    """Hints the blocks of a plan, up to `lead` records beyond those that are being fetched.

    With `whole`, the lead is an epoch, and goes out in one hint.
    """

    def __init__(self, view: View, lead: int, whole: bool = False) -> None:
        self._view, self._lead, self._whole = view, lead, whole
        exceeded = [each.cache_bytes for each in _hinted(view) if each.over_cache]
        self.most_span_bytes = int(min(exceeded) * _SPAN_SHARE) if exceeded else MAX_FETCH_BYTES
        self._moved = threading.Condition(threading.RLock())  # see the prefetcher's lock
        self._fetched = self._told = 0
        self._ended = self._behind = False
        self._hinted: dict[Leaf, Hinted] = {}

    def reach(self, position: int) -> None:
        """Notes that the stream's first `position` records are due, and waits for their hints."""
        with self._moved:
            first, self._fetched = not self._fetched, max(self._fetched, position)
            self._moved.notify_all()
            if first and self._whole:  # data that fits is fetched in blocks even without a hint
                return
            if not self._moved.wait_for(
                lambda: self._told >= position or self._behind or self._ended, _PATIENCE_SECONDS
            ):
                self._behind = True
                self._moved.notify_all()

    def end(self) -> None:
        with self._moved:
            self._ended = True
            self._moved.notify_all()

    def run(self, plan: Iterable[Indices]) -> None:
        position = aged = 0
        least = self._lead if self._whole else min(self._lead // _HINTS_PER_LEAD, CHUNK)
        batches = iter(plan)
        try:
            while True:
                with self._moved:
                    while position >= self._fetched + self._lead and not self._ended:
                        self._moved.wait()
                    if self._ended:
                        return
                    due = min(self._fetched + self._lead - position, CHUNK)
                if (indices := _next(batches, max(least, due))) is None:
                    return
                position += len(indices)
                if not (self._behind and position <= self._fetched - self._lead):  # too late
                    self._hint(indices)
                with self._moved:
                    self._told, self._behind = position, self._behind and position < self._fetched
                    self._moved.notify_all()
                if position - aged > _REMEMBERED_LEADS * self._lead:
                    aged = position
                    for hinted in self._hinted.values():
                        hinted.age()
        except Exception as error:  # such as a plan of another source, which the reads report
            _log.debug("No more hints for %r: %r", self._view.name, error)
        finally:
            self.end()

    def _hint(self, indices: Ints) -> None:
        for leaf, own in self._view.leaves(indices):
            dataset = leaf.datasets[0]
            if not dataset.description.takes_hints or self._ended:
                continue
            hinted, division = self._hinted.setdefault(leaf, Hinted()), leaf.division
            if (retries := dataset.counters.total("retries")) != hinted.retries:
                hinted.retries = retries
                hinted.forget()  # a server has failed, and whoever is asked now may know of none
            if len(starts := hinted.new_among(division.around(own)[0])):
                stops = starts + division.records[division.around(starts)[1]]
                if not leaf.hint(starts, stops):
                    hinted.forget()


def hinter_for(view: View, plan: object) -> Hinter | None:
    """Makes the hinter of a stream, unless its order or its datasets have no use for one."""
    if not (isinstance(plan, Plan) and (described := _hinted(view))):
        return None
    if open_records := plan._open_records():
        lead, epoch = open_records * _LEAD_SHARE, math.ceil(view.length / plan._readers)
        if epoch <= min(_WHOLE_WINDOWS * open_records, _MOST_LEAD_RECORDS) and _roomy(described):
            return Hinter(view, epoch, whole=True)
    elif plan.shuffle:
        return None
    else:
        lead = _sequential_lead(view) / plan._readers
    return Hinter(view, min(math.ceil(lead), _MOST_LEAD_RECORDS)) if lead else None


def _hinted(view: View) -> list[Description]:
    return [each.description for each in view.datasets if each.description.takes_hints]


def _roomy(datasets: Sequence[Description]) -> bool:
    """Whether the caches hold all of these with ease, even if they are on one server."""
    size = sum(max(each.size, int(each.blocks.sizes.sum())) for each in datasets)
    return size <= _WHOLE_SHARE * min(each.cache_bytes for each in datasets)


def _sequential_lead(view: View) -> float:
    """The records to run ahead in a view's own order, or 0 if that is not the stored one."""
    try:
        division = view.division
    except ConfigError:  # a mix
        return 0
    size = max(_SEQUENTIAL_LEAD_BYTES, division.block_size)
    return 0 if division.moved else size * division.length / max(1, division.size)


def _next(batches: Iterator[Indices], least: int) -> Ints | None:
    """Joins the next batches until they have `least` indices, or have ended."""
    taken: list[Ints] = []
    for batch in batches:
        taken.append(np.asarray(batch))
        if (least := least - len(taken[-1])) <= 0:
            break
    return np.concatenate(taken) if taken else None
