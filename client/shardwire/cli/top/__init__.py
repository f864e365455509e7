"""`shardwire top`: what each server is doing, refreshed until Ctrl-C."""

import itertools
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from shardwire.cli import flags
from shardwire.cli.access import Access
from shardwire.cli.terminal import in_units, print_table, say
from shardwire_core.errors import UnavailableError, list_some

if TYPE_CHECKING:
    from shardwire.cli.top.rates import Rates
    from shardwire.transport.credentials import Credentials
    from shardwire_protos.v1.shardwire_pb2 import StatsResponse

# A frozen server holds up the others' figures this long.
_ANSWER_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"
_TITLES = (
    "SERVER",
    ">RECORDS/S",
    ">BYTES/S",
    ">CALLS/S",
    ">P50",
    ">P99",
    ">CACHE HITS",
    ">STORE/S",
    ">ERRORS/S",
)


def top(
    endpoints: flags.Endpoints,
    interval: Annotated[
        float,
        typer.Option(
            envvar="SHARDWIRE_TOP_INTERVAL",
            metavar="SECONDS",
            callback=flags.positive_seconds,
            help="The time between two tables.",
        ),
    ] = 1.0,
    count: Annotated[
        int | None,
        typer.Option(
            envvar="SHARDWIRE_TOP_COUNT",
            metavar="N",
            min=1,
            help="Stop after this many tables. By default never on a terminal, and else after one.",
        ),
    ] = None,
    as_json: flags.Json = False,
    timeout: flags.Timeout = _ANSWER_SECONDS,
    *,
    access: Access,
) -> None:
    """Show live rates, latency and cache hits for each server."""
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
            _show(rows)


def _ask(
    endpoints: Sequence[str], credentials: "Credentials", timeout: float
) -> "dict[str, StatsResponse | str]":
    """Each server's answer, or why it gave none. Names are looked up anew each time."""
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


def _show(rows: "Mapping[str, Rates | str]") -> None:
    def milliseconds(seconds: float | None) -> str:
        return "-" if seconds is None else f"{1000 * seconds:,.1f} ms"

    print_table(
        _TITLES,
        [
            (
                server,
                f"{row.records_per_second:,.0f}",
                in_units(row.bytes_per_second),
                f"{row.calls_per_second:,.0f}",
                milliseconds(row.median_seconds),
                milliseconds(row.p99_seconds),
                "-" if row.cache_hit_share is None else f"{row.cache_hit_share:.0%}",
                f"{row.store_requests_per_second:,.0f}",
                f"{row.errors_per_second:,.1f}",
            )
            for server, row in rows.items()
            if not isinstance(row, str)
        ],
    )
    for server, row in rows.items():
        if isinstance(row, str):
            say(f"{server} is down ({row})")
