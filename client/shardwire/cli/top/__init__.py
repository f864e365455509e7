"""`shardwire top`: shows what each server is doing, until Ctrl-C."""

import itertools
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.flags import flag, positive_seconds
from shardwire.cli.terminal import print_table, say
from shardwire_core.errors import UnavailableError, list_some
from shardwire_core.text import in_units

if TYPE_CHECKING:
    from shardwire.cli.top.rates import Rates
    from shardwire.transport.credentials import Credentials
    from shardwire_protos.v1.shardwire_pb2 import StatsResponse

# A frozen server holds up the others' figures this long.
_ANSWER_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"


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
    Without --count it runs until Ctrl-C on a terminal, and else prints one table. It fails if no
    server answers at the start.

    --json prints a line for each table, whose `servers` have `endpoint` and `down` (a reason or
    null). One that is up also has `records_per_second`, the same for `bytes`, `calls`, `errors` and
    `store_requests`, and `median_seconds`, `p99_seconds` and `cache_hit_share`, which are null if
    nothing happened to measure them by.
    """
    from shardwire.cli.top.rates import rates
    from shardwire.transport.endpoints import parse_endpoints

    credentials = access.credentials()
    ask = partial(_ask, parse_endpoints(endpoints), credentials, timeout)
    known = _answered(answers := ask())
    if not known:
        reasons = list_some(f"{server} ({reason})" for server, reason in answers.items())
        raise UnavailableError(f"No answer from {reasons}; is a server running there?")
    live = sys.stdout.isatty()
    for _ in itertools.count() if live and not count else range(count or 1):
        time.sleep(interval)
        answers = ask()
        rows = {
            server: answer if isinstance(answer, str) else rates(known.get(server), answer)
            for server, answer in answers.items()
        }
        known |= _answered(answers)
        if as_json:
            print(json.dumps({"servers": [_fields(*row) for row in rows.items()]}), flush=True)
        else:
            print(_CLEAR if live else "", end="")
            print_table(_cells(name, row) for name, row in rows.items() if not isinstance(row, str))
            for server, row in rows.items():
                if isinstance(row, str):
                    say(f"{server} is down ({row})")


def _ask(
    endpoints: Sequence[str], credentials: "Credentials", timeout: float
) -> "dict[str, StatsResponse | str]":
    """Returns each server's answer, or why it gave none. Names are looked up anew each time."""
    from shardwire.transport.grpc.link import GrpcLink
    from shardwire.transport.lookup import look_up, without_other_families
    from shardwire_core.threads import in_thread

    answers: dict[str, StatsResponse | str] = {}
    calls = {}
    for endpoint in endpoints:
        try:
            for address in look_up(endpoint):
                calls[address] = in_thread(partial(GrpcLink(address, credentials).stats, timeout))
        except UnavailableError as error:
            answers[endpoint] = str(error)
    down = [each for each, call in calls.items() if isinstance(call.exception(), UnavailableError)]
    up = [each for each in calls if each not in down]
    answers |= {str(each): calls[each].result() for each in up}
    answers |= {
        str(each): str(calls[each].exception()) for each in without_other_families(down, up)
    }
    return dict(sorted(answers.items()))


def _answered(answers: "Mapping[str, StatsResponse | str]") -> "dict[str, StatsResponse]":
    return {server: answer for server, answer in answers.items() if not isinstance(answer, str)}


def _fields(server: str, row: "Rates | str") -> dict[str, object]:
    if isinstance(row, str):
        return {"endpoint": server, "down": row}
    return {"endpoint": server, "down": None, **asdict(row)}


def _cells(server: str, row: "Rates") -> dict[str, str]:
    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{1000 * seconds:,.1f} ms"

    return {
        "SERVER": server,
        ">RECORDS/S": f"{row.records_per_second:,.0f}",
        ">BYTES/S": in_units(row.bytes_per_second),
        ">CALLS/S": f"{row.calls_per_second:,.0f}",
        ">P50": milliseconds(row.median_seconds),
        ">P99": milliseconds(row.p99_seconds),
        ">CACHE HITS": "-" if row.cache_hit_share is None else f"{row.cache_hit_share:.0%}",
        ">STORE/S": f"{row.store_requests_per_second:,.0f}",
        ">ERRORS/S": f"{row.errors_per_second:,.1f}",
    }
