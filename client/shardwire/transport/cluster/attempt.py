"""Asks the replicas of a route, and others too if they are late, and notes which ones fail."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial

from shardwire.transport import Fetch
from shardwire.transport.call import Call, CredentialsError, NoAnswerError
from shardwire.transport.cluster.replicas import Replica, Replicas, Route
from shardwire.transport.cluster.retry import RetryTimer
from shardwire.transport.scatter import read_parts
from shardwire_core.arrays import Ints, distinct
from shardwire_core.errors import (
    AuthError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_core.threads import Group, try_submit
from shardwire_protos.checksum import GarbledError
from shardwire_protos.fetch import Packed, Records, pack_request

# A link that damages this many messages in a row counts as down.
_GARBLED_TRIES = 4
# While a call stays late, replicas that have refused its hedges are asked again this often.
_REFUSAL_SECONDS = 5.0
_FIRST_CALLS, _HEDGES = Group("calls that may be hedged", 20), Group("hedges", 8)

_log = logging.getLogger("shardwire")


class TryElsewhere(Exception):
    """A replica failed, and has been noted as down or as refusing."""


class WentDown(TryElsewhere):
    """A replica gave no answer. Unlike a refusal, this can happen again and again."""


class Attempt:
    """What the calls for one fetch share."""

    def __init__(self, replicas: Replicas, timer: RetryTimer) -> None:
        self._replicas, self._timer = replicas, timer
        # Replicas that are up but cannot give these records, and what they said.
        self.refusals: dict[Replica, Exception] = {}
        self.started = time.monotonic()

    def read(self, route: Route, fetch: Fetch) -> Records:
        """Returns the leading records of a complete route, or raises TryElsewhere."""

        def ask(replica: Replica, part: Fetch) -> Records:
            started = time.perf_counter()
            try:
                return self._hedged(replica, part)
            finally:
                fetch.counters.note_call(replica.address.numeric, started)

        return _ask_each(ask, route, fetch)

    def _hedged(self, replica: Replica, fetch: Fetch) -> Records:
        replicas = self._replicas
        if not (has_others := partial(replicas.has_others, replica, fetch.shards))():
            return self._ask(replica, fetch, gives_way=has_others)
        size = min(replicas.description.stored_size(len(fetch.shards)), fetch.reply_bytes)
        delay = replicas.late_after(size)
        racing = replace(fetch, cancelled=threading.Event())
        if not (first := try_submit(_FIRST_CALLS, partial(self._ask, replica, racing))):
            return self._ask(replica, fetch)
        calls: dict[Future[Records], set[Replica]] = {first: {replica}}
        overdue, forget_at = False, time.monotonic() + _REFUSAL_SECONDS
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
                if (now := time.monotonic()) > forget_at:
                    self.refusals, forget_at = {}, now + _REFUSAL_SECONDS
                route = replicas.route(fetch.shards, set(self.refusals).union(*calls.values()))
                ask_others = partial(_ask_each, self._ask, route, racing)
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

    def _ask(self, replica: Replica, fetch: Fetch, gives_way: Callable[[], bool] = bool) -> Records:
        """Returns the replica's records, decoded, or raises TryElsewhere.

        It stops waiting for a replica that is still loading them as soon as it `gives_way`.
        """
        endpoint, sent = replica.address.numeric, time.perf_counter()
        try:
            packed = self._call(replica, fetch, gives_way)
        except (UnavailableError, GarbledError) as error:
            with self._replicas.lock:
                replica.mark_down(str(error), time.monotonic())
            fetch.counters.add(endpoint, retries=1)
            raise WentDown(f"no answer from {replica.address} ({error})") from None
        except CredentialsError as error:
            raise AuthError(*error.args, reason=error.reason) from None
        except ShardwireError as error:
            refusal = error
        else:
            try:
                return fetch.decode(packed, endpoint, time.perf_counter() - sent)
            except CorruptDataError as error:
                refusal = error.replace(f"{replica.address}: {error}")
        if refusal.reason == "no_dataset":  # it had the dataset when the source was made
            refusal = DatasetChangedError(*refusal.args)
            with self._replicas.lock:
                replica.mark_changed(slice(None))
        elif isinstance(refusal, DatasetChangedError):
            self._avoid_changed_shard(replica, fetch.shards, refusal)
        self.refusals[replica] = refusal
        fetch.counters.add(endpoint, retries=1)
        raise TryElsewhere

    def _avoid_changed_shard(self, replica: Replica, asked: Ints, error: ShardwireError) -> None:
        """Steers later fetches away from the shard at fault, where it is clear which that is."""
        names = self._replicas.description.shard_map.names
        shards = distinct(asked, len(names)).tolist()
        suspects = shards if len(shards) == 1 else [s for s in shards if names[s] == error.shard]
        with self._replicas.lock:
            if len(suspects) == 1 and replica.held[suspects[0]]:
                _log.warning("%s", error)
                replica.mark_changed(suspects[0])

    def _call(self, replica: Replica, fetch: Fetch, gives_way: Callable[[], bool]) -> Packed:
        replicas, timer, endpoint = self._replicas, self._timer, replica.address.numeric
        message = pack_request(fetch.request(replicas.description))
        started, garbled = time.monotonic(), 0

        def keep_waiting() -> bool:
            nonlocal garbled
            garbled = 0
            timer.progressed()
            replicas.look_around()
            timer.log_wait(replicas.description.name, lambda: f"{endpoint} is still loading them")
            return not (fetch.cancelled.is_set() or gives_way())

        replicas.count(replica, running=1)
        try:
            while not fetch.cancelled.is_set():
                call = Call(message, len(fetch.shards), timer.deadline, fetch.apart, keep_waiting)
                try:
                    packed, direct = replica.link.fetch(call)
                except NoAnswerError as error:
                    if error.reported:
                        timer.load_failed()
                    raise
                except GarbledError:
                    fetch.counters.add(endpoint, checksum_failures=1)
                    if (garbled := garbled + 1) == _GARBLED_TRIES:
                        raise
                    fetch.counters.add(endpoint, retries=1)
                    continue
                # Also if it was cancelled: the replica is at best this slow.
                replicas.note_answer(replica, started, fetch.shards[: packed.count], packed.size)
                if packed.count:
                    fetch.counters.note_transport(endpoint, direct)
                    return packed
                break
            raise TryElsewhere
        finally:
            replicas.count(replica, running=-1)


def _ask_each(ask: Callable[[Replica, Fetch], Records], route: Route, fetch: Fetch) -> Records:
    if route.owners is None:
        return ask(route.replicas[0], fetch)
    return read_parts(
        route.owners,
        lambda owner, at, budget: ask(route.replicas[owner], fetch.part(at, budget)),
        fetch.max_bytes,
    )
