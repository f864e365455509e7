"""`shardwire top`: shows what each server is doing, until Ctrl-C."""

import itertools
import json
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.flags import flag, positive_seconds
from shardwire.cli.terminal import print_table, say
from shardwire_core.errors import UnavailableError, list_some
from shardwire_core.text import in_units

if TYPE_CHECKING:
    from shardwire.transport.credentials import Credentials
    from shardwire_protos.v1.shardwire_pb2 import StatsResponse

# A frozen server holds up the others' figures this long.
_ANSWER_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"


@dataclass(frozen=True)
class Rates:
    """One server's row. The fields are keys of `top --json`."""

    records_per_second: float
    bytes_per_second: float
    calls_per_second: float
    errors_per_second: float
    store_requests_per_second: float
    median_seconds: float | None
    p99_seconds: float | None
    cache_hit_share: float | None
    server_seconds_per_call: float | None
    store_seconds_per_call: float | None


def top(
    endpoints: flags.Endpoints,
    interval: Annotated[
        float, flag("--interval S", "Seconds between tables.", of="top", callback=positive_seconds)
    ] = 1.0,
    count: Annotated[int | None, flag("--count N", "Stop after N tables.", of="top", min=1)] = None,
    as_json: flags.Json = False,
    timeout: flags.Timeout = _ANSWER_SECONDS,
    *,
    access: Access,
) -> None:
    """Show live rates, latency and cache hits for each server.

    Each row covers the last interval, for all of a server's workers, and needs no metrics port.
    IN SERVER is the mean time that a fetch spent on the server's own work and queues, and IN STORE
    the time that it waited for a store or a disk.
    Without --count it runs until Ctrl-C on a terminal, and else prints one table. It fails if no
    server answers at the start.

    --json prints a line for each table, whose `servers` have `endpoint` and `down` (a reason or
    null). One that is up also has `records_per_second`, the same for `bytes`, `calls`, `errors` and
    `store_requests`, and `median_seconds`, `p99_seconds`, `server_seconds_per_call`,
    `store_seconds_per_call` and `cache_hit_share`, which are null if nothing happened to measure
    them by.
    """
    from shardwire.transport.endpoints import parse_endpoints

    ask = partial(_ask, parse_endpoints(endpoints), access.credentials(), timeout)
    known, down = ask()
    if not known:
        reasons = list_some(f"{server} ({reason})" for server, reason in down.items())
        raise UnavailableError(f"No answer from {reasons}; is a server running there?")
    live = sys.stdout.isatty()
    for _ in itertools.count() if live and not count else range(count or 1):
        time.sleep(interval)
        answers, down = ask()
        rows = {server: rates(known.get(server), answer) for server, answer in answers.items()}
        known |= answers
        if as_json:
            servers = [
                {"endpoint": at, "down": down.get(at), **(vars(rows[at]) if at in rows else {})}
                for at in sorted(rows | down)
            ]
            print(json.dumps({"servers": servers}), flush=True)
        else:
            print(_CLEAR if live else "", end="")
            print_table(itertools.starmap(_cells, rows.items()))
            for server, reason in down.items():
                say(f"{server} is down ({reason})")


def _ask(
    endpoints: Sequence[str], credentials: "Credentials", timeout: float
) -> "tuple[dict[str, StatsResponse], dict[str, str]]":
    """Returns the servers' answers, and why the others gave none. Names are looked up anew."""
    from shardwire.transport.grpc.link import GrpcLink
    from shardwire.transport.lookup import look_up, without_other_families
    from shardwire_core.threads import in_thread

    calls, reasons = {}, {}
    for endpoint in endpoints:
        try:
            for address in look_up(endpoint):
                calls[address] = in_thread(partial(GrpcLink(address, credentials).stats, timeout))
        except UnavailableError as error:
            reasons[endpoint] = str(error)
    down = [each for each, call in calls.items() if isinstance(call.exception(), UnavailableError)]
    up = [each for each in calls if each not in down]
    reasons |= {str(at): str(calls[at].exception()) for at in without_other_families(down, up)}
    return {str(at): calls[at].result() for at in sorted(up, key=str)}, dict(
        sorted(reasons.items())
    )


def _cells(server: str, row: Rates) -> dict[str, str]:
    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{1000 * seconds:,.1f} ms"

    return {
        "SERVER": server,
        ">RECORDS/S": f"{row.records_per_second:,.0f}",
        ">BYTES/S": in_units(row.bytes_per_second),
        ">CALLS/S": f"{row.calls_per_second:,.0f}",
        ">P50": milliseconds(row.median_seconds),
        ">P99": milliseconds(row.p99_seconds),
        ">IN SERVER": milliseconds(row.server_seconds_per_call),
        ">IN STORE": milliseconds(row.store_seconds_per_call),
        ">CACHE HITS": "-" if row.cache_hit_share is None else f"{row.cache_hit_share:.0%}",
        ">STORE/S": f"{row.store_requests_per_second:,.0f}",
        ">ERRORS/S": f"{row.errors_per_second:,.1f}",
    }


def rates(before: "StatsResponse | None", after: "StatsResponse") -> Rates:
    """Computes rates between two answers, or since the server's start if it is new or restarted."""
    if (
        before is None
        or before.uptime_seconds >= after.uptime_seconds
        or before.records > after.records
    ):
        before = type(after)()
    seconds = max(after.uptime_seconds - before.uptime_seconds, 1e-3)
    earlier = before.latency_counts or [0] * len(after.latency_counts)
    calls = [now - then for now, then in zip(after.latency_counts, earlier, strict=False)]
    buckets = list(zip(after.latency_bounds, calls, strict=False))
    answered = max(calls, default=0)
    hits = after.cache_hits - before.cache_hits
    look_ups = hits + after.cache_misses - before.cache_misses
    return Rates(
        (after.records - before.records) / seconds,
        (after.bytes - before.bytes) / seconds,
        answered / seconds,
        (after.errors - before.errors) / seconds,
        (after.store_requests - before.store_requests) / seconds,
        quantile(buckets, 0.5),
        quantile(buckets, 0.99),
        hits / look_ups if look_ups > 0 else None,
        (after.server_seconds - before.server_seconds) / answered if answered > 0 else None,
        (after.store_seconds - before.store_seconds) / answered if answered > 0 else None,
    )


def quantile(buckets: list[tuple[float, int]], share: float) -> float | None:
    """Estimates a quantile from bounds and the calls up to each, spread evenly in a bucket."""
    wanted = share * buckets[-1][1] if buckets else 0
    low, below = 0.0, 0
    for bound, count in buckets:
        if count >= wanted > below:
            width = 0 if math.isinf(bound) else bound - low
            return low + width * (wanted - below) / (count - below)
        low, below = bound, count
    return None
