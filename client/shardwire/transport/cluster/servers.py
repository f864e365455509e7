"""Fetches from a dataset's servers, whichever of them fail.

Every fetch names the fingerprints that it expects and is safe to repeat, so whatever goes wrong,
the answer is to ask someone else, or to ask again later.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shardwire.transport import Fetch
from shardwire.transport.cluster.replicas import Replica, Replicas, Route
from shardwire.transport.cluster.retry import RetryTimer
from shardwire.transport.failures import CredentialsError, NoAnswerError
from shardwire.transport.grpc import channels
from shardwire.transport.link import LinkOptions
from shardwire.transport.lookup import Address
from shardwire.transport.scatter import read_parts
from shardwire_core.arrays import Mask, distinct
from shardwire_core.errors import (
    AuthError,
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_core.per_process import PerProcess
from shardwire_core.threads import Group, if_free
from shardwire_protos.description import Description
from shardwire_protos.fetch import Packed, Records

# A link that damages this many messages in a row counts as down.
_GARBLED_TRIES = 4
# However short the timeout, it may be overrun by this much so that every replica gets a try.
_OVERTIME_SECONDS = 2.0
_POLL_SECONDS = 0.05
# While a fetch waits for a replica that is down, those that refused it may have been mended.
_ASK_AGAIN_SECONDS = 1.0
_RACING = Group("calls that may be hedged", 20)
_HEDGES = Group("hedges", 8)


class _TryElsewhere(Exception):
    """A replica failed, and has been noted as down or as refusing."""


class _WentDown(_TryElsewhere):
    """Unlike a refusal, this can happen again and again."""


@dataclass(frozen=True)
class _Attempt:
    """What the parts of one fetch share."""

    replicas: Replicas
    timer: RetryTimer
    # Replicas that are up but cannot give these records, and what they said.
    refusals: dict[Replica, Exception] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)


class Servers:
    def __init__(
        self,
        endpoints: Sequence[str],
        link_options: LinkOptions,
        description: Description,
        holdings: Mapping[Address, Mask],
        timeout: float,
    ) -> None:
        self.endpoints = tuple(endpoints)
        self._link_options = link_options
        self._description = description
        # As they were at `connect`, so that each worker need not ask every server again.
        self._holdings = {address: np.packbits(held) for address, held in holdings.items()}
        self._timeout = timeout
        self._replicas: PerProcess[Replicas] = PerProcess()

    def fetch(self, fetch: Fetch) -> Records:
        channels.check_usable()  # here, where its error cannot be taken for a server's
        replicas, timer = self._replicas.get(self._first_replicas), RetryTimer(self._timeout)
        attempt, all_tried = _Attempt(replicas, timer), False
        while not fetch.cancelled.is_set():
            route = replicas.route(fetch.shards, attempt.refusals)
            if route.owners is None or route.complete:
                try:
                    return self._from_each(route, fetch, attempt)
                except _TryElsewhere as failure:
                    if isinstance(failure, _WentDown) and timer.left < -_OVERTIME_SECONDS:
                        raise self._unavailable(str(failure)) from None
                    if isinstance(failure, _WentDown):
                        timer.log_wait(self._description.name, failure.__str__)
                    continue
            refusal = next(iter(attempt.refusals.copy().values()), None)  # hedges may still add
            if refusal and len(fetch.shards) > 1:
                # One record may be bad here and another there. The leading half is an answer too.
                fetch = fetch.part(np.arange(len(fetch.shards) // 2), fetch.max_bytes)
                attempt = _Attempt(replicas, timer)
                continue
            spent = timer.left <= (0 if all_tried else -_OVERTIME_SECONDS)
            shard = int(fetch.shards[0])
            if refusal and (
                spent or not replicas.may_return(shard, attempt.refusals, self._timeout)
            ):
                raise refusal
            stranded = distinct(fetch.shards[route.owners < 0], len(self._description.shard_map))
            if spent:
                raise self._unavailable(replicas.explain(stranded))
            timer.log_wait(self._description.name, partial(replicas.explain, stranded))
            all_tried = replicas.wait_for_news(stranded, _POLL_SECONDS, timer.since)
            if refusal and time.monotonic() - attempt.started > _ASK_AGAIN_SECONDS:
                attempt = _Attempt(replicas, timer)
        raise UnavailableError("The fetch was cancelled.", reason="cancelled")

    def close(self) -> None:
        (self._replicas.peek() or self._first_replicas()).close()

    def _first_replicas(self) -> Replicas:
        count = len(self._description.shard_map)
        holdings = {
            address: np.unpackbits(bits, count=count).astype(np.bool_)
            for address, bits in self._holdings.items()
        }
        return Replicas(self.endpoints, self._link_options, self._description, holdings)

    def _unavailable(self, reason: str) -> UnavailableError:
        name = self._description.name
        text = f"No records of {name!r} for {self._timeout:g} s: {reason}."
        return UnavailableError(text, reason="timeout")

    def _from_each(
        self, route: Route, fetch: Fetch, attempt: _Attempt, hedge: bool = True
    ) -> Records:
        def read(replica: Replica, part: Fetch) -> Records:
            if not hedge:
                return self._ask(replica, part, attempt)
            started = time.perf_counter()
            try:
                return self._hedged(replica, part, attempt)
            finally:
                fetch.counters.note_call(replica.address.numeric, started)

        if route.owners is None:
            return read(route.replicas[0], fetch)
        return read_parts(
            route.owners,
            lambda owner, at, budget: read(route.replicas[owner], fetch.part(at, budget)),
            fetch.max_bytes,
        )

    def _hedged(self, replica: Replica, fetch: Fetch, attempt: _Attempt) -> Records:
        """Asks one replica, and others as well whenever the answer is late."""
        replicas, size = attempt.replicas, self._description.stored_size(len(fetch.shards))
        delay = replicas.late_after(replica, fetch.shards, min(size, fetch.reply_bytes))
        if delay is None:
            return self._ask(replica, fetch, attempt)
        racing = replace(fetch, cancelled=threading.Event())
        if not (first := if_free(_RACING, lambda: self._ask(replica, racing, attempt))):
            return self._ask(replica, fetch, attempt)
        calls, overdue = {first: {replica}}, False
        try:
            while not fetch.cancelled.is_set():
                done, _ = wait(calls, timeout=delay, return_when=FIRST_COMPLETED)
                for call in sorted(done, key=lambda call: call.exception() is not None):
                    del calls[call]
                    if not calls or not isinstance(call.exception(), _TryElsewhere):
                        return call.result()
                if done:
                    continue
                if not overdue:  # other fetches avoid it from now on, with or without a hedge
                    overdue = True
                    replicas.count(replica, overdue=1)
                    first.add_done_callback(lambda _: replicas.count(replica, overdue=-1))
                if hedge := self._hedge(set().union(*calls.values()), racing, attempt):
                    calls |= hedge
                    fetch.counters.add(replica.address.numeric, hedges=1)
            raise _TryElsewhere
        finally:
            racing.cancelled.set()

    def _hedge(
        self, busy: set[Replica], fetch: Fetch, attempt: _Attempt
    ) -> dict[Future[Records], set[Replica]]:
        """One more call and whom it asks, if there are replicas to ask and budget for it."""
        route = attempt.replicas.route(fetch.shards, busy.union(attempt.refusals))
        if not route.complete or not attempt.replicas.may_hedge():
            return {}
        call = if_free(_HEDGES, lambda: self._from_each(route, fetch, attempt, hedge=False))
        return {call: route.asked} if call else {}

    def _ask(self, replica: Replica, fetch: Fetch, attempt: _Attempt) -> Records:
        replicas, endpoint = attempt.replicas, replica.address.numeric
        try:
            packed = self._call(replica, fetch, attempt)
        except UnavailableError as error:
            replicas.failed(replica, str(error))
            fetch.counters.add(endpoint, retries=1)
            raise _WentDown(f"no answer from {replica.address} ({error})") from None
        except CredentialsError as error:
            raise AuthError(*error.args, reason=error.reason) from None
        except ShardwireError as error:
            refusal = error
        else:
            try:
                return fetch.decode(packed, endpoint)
            except CorruptDataError as error:
                refusal = error.replace(f"{replica.address}: {error}")
        if isinstance(refusal, ConfigError):  # it had the dataset when the source was made
            refusal = DatasetChangedError(*refusal.args)
            replicas.doubt_all(replica)
        elif isinstance(refusal, DatasetChangedError):
            self._find_changed(replica, fetch, refusal, replicas)
        attempt.refusals[replica] = refusal
        fetch.counters.add(endpoint, retries=1)
        raise _TryElsewhere

    def _find_changed(
        self, replica: Replica, fetch: Fetch, error: ShardwireError, replicas: Replicas
    ) -> None:
        """Steers later fetches away from the shard at fault, where it is clear which that is."""
        names = self._description.shard_map.names
        shards = distinct(fetch.shards, len(names)).tolist()
        suspects = shards if len(shards) == 1 else [s for s in shards if names[s] == error.shard]
        if len(suspects) == 1:
            replicas.doubt(replica, suspects[0], error)

    def _call(self, replica: Replica, fetch: Fetch, attempt: _Attempt) -> Packed:
        request, endpoint = fetch.request(self._description), replica.address.numeric
        replicas, timer = attempt.replicas, attempt.timer
        started, garbled = time.monotonic(), 0

        def go_on() -> bool:
            nonlocal garbled
            garbled = 0
            timer.progressed()
            timer.log_wait(self._description.name, lambda: f"{endpoint} is still loading them")
            return not fetch.cancelled.is_set()

        replicas.count(replica, running=1)
        try:
            while not fetch.cancelled.is_set():
                try:
                    packed, direct = replica.link.fetch(request, timer.deadline, fetch.apart, go_on)
                except NoAnswerError as error:
                    garbled += 1
                    if error.reported:
                        timer.let_down()
                    fetch.counters.add(endpoint, checksum_failures=error.garbled)
                    if not error.garbled or garbled == _GARBLED_TRIES:
                        raise
                    fetch.counters.add(endpoint, retries=1)
                    continue
                # Also if it was cancelled while loading: the replica is at best this slow.
                replicas.answered(replica, time.monotonic() - started, packed.size)
                if packed.count:
                    fetch.counters.note_transport(endpoint, direct)
                    return packed
            raise _TryElsewhere
        finally:
            replicas.count(replica, running=-1)
