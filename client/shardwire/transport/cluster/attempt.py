"""Asks one replica for records, and notes what its answer shows about it."""

import logging
import time

from shardwire.transport import Fetch
from shardwire.transport.cluster.probes import Replica
from shardwire.transport.cluster.replicas import Replicas
from shardwire.transport.cluster.retry import RetryTimer
from shardwire.transport.failures import CredentialsError, NoAnswerError
from shardwire_core.arrays import Ints, distinct
from shardwire_core.errors import (
    AuthError,
    ConfigError,
    CorruptDataError,
    DatasetChangedError,
    ShardwireError,
    UnavailableError,
)
from shardwire_protos.checksum import GarbledError
from shardwire_protos.fetch import Packed, Records

# A link that damages this many messages in a row counts as down.
_GARBLED_TRIES = 4

_log = logging.getLogger("shardwire")


class TryElsewhere(Exception):
    """A replica failed, and has been noted as down or as refusing."""


class WentDown(TryElsewhere):
    """A replica gave no answer. Unlike a refusal, this can happen again and again."""


class Attempt:
    """What the calls for one fetch share."""

    def __init__(self, replicas: Replicas, timer: RetryTimer) -> None:
        self.replicas, self._timer = replicas, timer
        # Replicas that are up but cannot give these records, and what they said.
        self.refusals: dict[Replica, Exception] = {}
        self.started = time.monotonic()

    def ask(self, replica: Replica, fetch: Fetch) -> Records:
        """Returns the replica's records, decoded, or raises TryElsewhere."""
        endpoint = replica.address.numeric
        try:
            packed = self._call(replica, fetch)
        except (UnavailableError, GarbledError) as error:
            with self.replicas.lock:
                replica.mark_down(str(error), time.monotonic())
            fetch.counters.add(endpoint, retries=1)
            raise WentDown(f"no answer from {replica.address} ({error})") from None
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
            with self.replicas.lock:
                replica.mark_changed(slice(None))
        elif isinstance(refusal, DatasetChangedError):
            self._avoid_changed_shard(replica, fetch.shards, refusal)
        self.refusals[replica] = refusal
        fetch.counters.add(endpoint, retries=1)
        raise TryElsewhere

    def _avoid_changed_shard(self, replica: Replica, asked: Ints, error: ShardwireError) -> None:
        """Steers later fetches away from the shard at fault, where it is clear which that is."""
        names = self.replicas.description.shard_map.names
        shards = distinct(asked, len(names)).tolist()
        suspects = shards if len(shards) == 1 else [s for s in shards if names[s] == error.shard]
        with self.replicas.lock:
            if len(suspects) == 1 and replica.held[suspects[0]]:
                _log.warning("%s", error)
                replica.mark_changed(suspects[0])

    def _call(self, replica: Replica, fetch: Fetch) -> Packed:
        replicas, timer, endpoint = self.replicas, self._timer, replica.address.numeric
        request, started, garbled = fetch.request(replicas.description), time.monotonic(), 0

        def keep_waiting() -> bool:
            nonlocal garbled
            garbled = 0
            timer.progressed()
            timer.log_wait(request.dataset, lambda: f"{endpoint} is still loading them")
            return not fetch.cancelled.is_set()

        replicas.count(replica, running=1)
        try:
            while not fetch.cancelled.is_set():
                try:
                    packed, direct = replica.link.fetch(
                        request, timer.deadline, fetch.apart, keep_waiting
                    )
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
                now = time.monotonic()
                with replicas.lock:  # also if it was cancelled: the replica is at best this slow
                    replica.pace.record(now - started, packed.size, now)
                    replica.backoff.reset()
                if packed.count:
                    fetch.counters.note_transport(endpoint, direct)
                    return packed
            raise TryElsewhere
        finally:
            replicas.count(replica, running=-1)
