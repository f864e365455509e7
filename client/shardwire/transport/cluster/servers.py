"""Fetches from a dataset's servers, whichever of them fail. It is the transport of `connect`.

Every fetch names the fingerprints that it expects and is safe to repeat, so whatever goes wrong,
the answer is to ask someone else, or to ask again later.
"""

import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from shardwire.transport import Fetch
from shardwire.transport.cluster.attempt import Attempt, TryElsewhere, WentDown
from shardwire.transport.cluster.replicas import Replicas
from shardwire.transport.cluster.retry import RetryTimer, Step, next_step
from shardwire.transport.endpoints import Address
from shardwire.transport.grpc import channels
from shardwire.transport.link import LinkOptions
from shardwire_core.arrays import Ints, Mask, distinct
from shardwire_core.errors import CorruptDataError, UnavailableError
from shardwire_core.per_process import PerProcess
from shardwire_core.threads import Group, submit
from shardwire_protos.description import Description
from shardwire_protos.fetch import Records, Units, request_for

_POLL_SECONDS = 0.05
# While a fetch waits for a replica that is down, those that refused it may have been mended.
_ASK_AGAIN_SECONDS = 1.0
# A server answers a hint at once, and one that does not holds up the hints for the others.
_HINT_SECONDS = 2.0
_HINTS = Group("hints", 4)


class Servers:
    def __init__(
        self,
        endpoints: Sequence[str],
        options: LinkOptions,
        description: Description,
        holdings: Mapping[Address, Mask],
        timeout: float,
    ) -> None:
        self._description, self._timeout = description, timeout
        bits = {address: np.packbits(held) for address, held in holdings.items()}
        self._first_replicas = partial(
            Replicas, tuple(endpoints), options, description, bits, timeout
        )
        self._replicas: PerProcess[Replicas] = PerProcess()

    def fetch(self, fetch: Fetch) -> Records:
        channels.check_usable()  # here, where its error cannot be taken for a server's
        replicas, timer = self._replicas.get(self._first_replicas), RetryTimer(self._timeout)
        attempt, all_tried = Attempt(replicas, timer), False
        while not fetch.cancelled.is_set():
            route = replicas.route(fetch.shards, attempt.refusals)
            if route.owners is None or route.complete:
                try:
                    return attempt.read(route, fetch)
                except WentDown as failure:
                    if timer.expired():
                        raise self._timed_out(str(failure)) from None
                    timer.log_wait(self._description.name, failure.__str__)
                except TryElsewhere:
                    pass
                continue
            refusals = list(attempt.refusals.values())  # hedges may still add to them
            stranded = distinct(fetch.shards[route.owners < 0], len(self._description.shard_map))
            may_return = replicas.may_return(int(fetch.shards[0]), attempt.refusals)
            expired = timer.expired(all_tried)
            match next_step(len(fetch.shards), bool(refusals), expired, may_return):
                case Step.RAISE_REFUSAL:
                    if not fetch.forgives_damage:
                        raise refusals[0]
                    if replicas.has_holder_down(int(fetch.shards[0]), attempt.refusals):
                        raise self._timed_out(
                            f"{replicas.explain(stranded)} intact ({refusals[0]})"
                        )
                    raise min(refusals, key=lambda error: isinstance(error, CorruptDataError))
                case Step.TIME_OUT:
                    raise self._timed_out(replicas.explain(stranded))
                case Step.HALVE:
                    if fetch.forgives_damage and isinstance(refusals[0], CorruptDataError):
                        raise refusals[0]  # its caller halves, and remembers how far
                    fetch = fetch.part(np.arange(len(fetch.shards) // 2), fetch.max_bytes)
                    attempt = Attempt(replicas, timer)
                case Step.WAIT:
                    timer.log_wait(self._description.name, partial(replicas.explain, stranded))
                    all_tried = replicas.wait_for_probes(stranded, _POLL_SECONDS, timer.since)
                    if refusals and time.monotonic() - attempt.started > _ASK_AGAIN_SECONDS:
                        attempt = Attempt(replicas, timer)
        raise UnavailableError("The fetch was cancelled.", reason="cancelled")

    def hint(self, shards: Ints, firsts: Ints, units: Units) -> bool:
        """Tells every holder that is up, since each fetch from a block may go to any of them."""
        calls = []
        for replica in self._replicas.get(self._first_replicas).up():
            if len(at := np.flatnonzero(replica.held[shards])):
                runs = units._replace(counts=units.counts[at])
                request = request_for(self._description, shards[at], firsts[at], 0, runs)
                send = partial(replica.link.grpc.hint, request, _HINT_SECONDS)
                calls.append(submit(_HINTS, send))
        return sum(call.result() for call in calls) == len(calls)

    def close(self) -> None:
        (self._replicas.peek() or self._first_replicas()).close()

    def _timed_out(self, reason: str) -> UnavailableError:
        text = f"No records of {self._description.name!r} for {self._timeout:g} s: {reason}."
        return UnavailableError(text, reason="timeout")
