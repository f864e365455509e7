"""Says, from the faults alone, how long a fetch may take and which errors it may end in.

It knows nothing of what the client believes.
"""

from typing import NamedTuple

from shardwire import AuthError, CorruptDataError, DatasetChangedError, UnavailableError
from simulation.data import DAMAGED, OTHER_SHARD, SHARD_RECORDS

# A server that has recovered is known to be up after a probe's deadline (5 s), the pause before
# the next (0.4 s) and gRPC's before it connects again (1 s).
NOTICE_SECONDS = 6.5
# Enough to hedge twice, at 1.5 s each, and for the round trips that single out a bad record.
LATE_SECONDS = 4.5
# A fetch may overrun its timeout by 2 s, and then by a last call on the lane and on gRPC.
OVERRUN_SECONDS = 6.5


class Fetched(NamedTuple):
    start: float
    end: float
    indices: list[int]
    error: BaseException | None


def objection(scenario, fetched):
    """Returns the rule that a fetch broke and how, or None."""
    start, end, indices, error = fetched
    troubles = [p for server in scenario.servers for p in server.troubles(start, end)]
    shards = {index // SHARD_RECORDS for index in indices}
    for due in [start, *(phase.end + NOTICE_SECONDS for phase in _phases(scenario))]:
        if start <= due < end - LATE_SECONDS and all(
            any(not s.troubles(due - NOTICE_SECONDS, due + LATE_SECONDS) for s in holders)
            for holders in (_holders(scenario, shard) for shard in shards)
        ):
            return "stall", f"it still waited {LATE_SECONDS} s after {due:.3f}, with sound holders"
    working = [start, *(p.end for p in troubles if p.state in ("loading", "failing", "slow"))]
    if end - max(working) > scenario.timeout + OVERRUN_SECONDS:
        return "stall", "it outlasted its timeout"
    if error and (reason := _against_error(scenario, fetched, troubles)):
        return "error", reason
    return None


def _against_error(scenario, fetched, troubles):
    start, end, indices, error = fetched
    if isinstance(error, UnavailableError) and error.reason == "timeout":
        return _against_timeout(scenario, fetched, troubles)
    if isinstance(error, AuthError):
        refused = any(phase.state == "refusing" for phase in troubles)
        return None if refused else "no server refused the token"
    if not isinstance(error, CorruptDataError | DatasetChangedError):
        return "no fault leads to such an error"
    damage = isinstance(error, CorruptDataError)
    # A caller that forgives damage finds the record itself. Any other is told of the first.
    suspects = indices if damage and scenario.forgives_damage else indices[:1]
    spoiling = [phase for phase in troubles if (phase.copy in DAMAGED) == damage]
    if not any(_spoils(phase, index) for phase in spoiling for index in suspects):
        return "no server had that fault in the record"
    if len(suspects) > 1:
        return None
    if _could_read(scenario, indices[0], end - NOTICE_SECONDS, end):
        return "another server had the record"
    since = end - scenario.timeout
    for server in _holders(scenario, indices[0] // SHARD_RECORDS):
        lately = server.troubles(since - NOTICE_SECONDS, end)
        if start > since and all(p.start > since and p.state in ("down", "silent") for p in lately):
            return "a server with the record had been away for less than the timeout"
    return None


def _against_timeout(scenario, fetched, troubles):
    start, end, indices, _ = fetched
    # A record is not given up for damaged while a holder is away, so that is a timeout at once.
    spoiled = scenario.forgives_damage and any(_spoils(p, indices[0]) for p in troubles)
    if end - start < scenario.timeout and not spoiled:
        return "the timeout had not passed"
    since = max(start, end - scenario.timeout) - NOTICE_SECONDS
    if all(_could_read(scenario, index, since, end) for index in indices):
        return "every record had a working holder all along"
    return None


def _phases(scenario):
    return (phase for server in scenario.servers for phase in server.phases if phase.fault)


def _holders(scenario, shard):
    return [server for server in scenario.servers if shard in server.shards]


def _spoils(phase, index):
    """Says whether a server in this phase has anything but the right bytes for a record."""
    if phase.copy in DAMAGED:
        return index in DAMAGED[phase.copy]
    if phase.copy == "other shard":
        return index // SHARD_RECORDS == OTHER_SHARD
    return phase.copy != "good"


def _could_read(scenario, index, start, end):
    """Says whether some one server would have given a record at any time in between."""

    def harmless(phase):
        return phase.state == "slow" or (phase.copy != "good" and not _spoils(phase, index))

    holders = _holders(scenario, index // SHARD_RECORDS)
    return any(all(map(harmless, server.troubles(start, end))) for server in holders)
