"""Asks the replicas of a route side by side, and asks others too whenever an answer is late."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial

from shardwire.transport import Fetch
from shardwire.transport.cluster.attempt import Attempt, TryElsewhere
from shardwire.transport.cluster.probes import Replica
from shardwire.transport.cluster.replicas import Route
from shardwire.transport.scatter import read_parts
from shardwire_core.threads import Group, try_submit
from shardwire_protos.fetch import Records

_FIRST_CALLS = Group("calls that may be hedged", 20)
_HEDGES = Group("hedges", 8)


def read_route(attempt: Attempt, route: Route, fetch: Fetch) -> Records:
    """Returns the leading records of a complete route, or raises TryElsewhere."""

    def ask(replica: Replica, part: Fetch) -> Records:
        started = time.perf_counter()
        try:
            return _hedged(attempt, replica, part)
        finally:
            fetch.counters.note_call(replica.address.numeric, started)

    return _ask_each(ask, route, fetch)


def _ask_each(ask: Callable[[Replica, Fetch], Records], route: Route, fetch: Fetch) -> Records:
    if route.owners is None:
        return ask(route.replicas[0], fetch)
    return read_parts(
        route.owners,
        lambda owner, at, budget: ask(route.replicas[owner], fetch.part(at, budget)),
        fetch.max_bytes,
    )


def _hedged(attempt: Attempt, replica: Replica, fetch: Fetch) -> Records:
    replicas = attempt.replicas
    size = min(replicas.description.stored_size(len(fetch.shards)), fetch.reply_bytes)
    if (delay := replicas.late_after(replica, fetch.shards, size)) is None:
        return attempt.ask(replica, fetch)
    racing = replace(fetch, cancelled=threading.Event())
    if not (first := try_submit(_FIRST_CALLS, partial(attempt.ask, replica, racing))):
        return attempt.ask(replica, fetch)
    calls: dict[Future[Records], set[Replica]] = {first: {replica}}
    overdue = False
    try:
        while not fetch.cancelled.is_set():
            done, _ = wait(calls, timeout=delay, return_when=FIRST_COMPLETED)
            for call in sorted(done, key=lambda call: call.exception() is not None):
                del calls[call]
                if not calls or not isinstance(call.exception(), TryElsewhere):
                    return call.result()
            if done:
                continue
            if not overdue:  # other fetches avoid it from now on, with or without a hedge
                overdue = True
                replicas.count(replica, overdue=1)
                first.add_done_callback(lambda _: replicas.count(replica, overdue=-1))
            route = replicas.route(fetch.shards, set(attempt.refusals).union(*calls.values()))
            ask_others = partial(_ask_each, attempt.ask, route, racing)
            if (
                route.complete
                and replicas.may_hedge()
                and (hedge := try_submit(_HEDGES, ask_others))
            ):
                calls[hedge] = route.asked
                fetch.counters.add(replica.address.numeric, hedges=1)
        raise TryElsewhere
    finally:
        racing.cancelled.set()
