"""Asks every server behind some endpoints what it holds, all at once."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardwire.transport.call import CredentialsError, NoAnswerError, lacks_dataset
from shardwire.transport.cluster.retry import RetryTimer
from shardwire.transport.credentials import Credentials
from shardwire.transport.endpoints import Address, is_name
from shardwire.transport.grpc.link import GrpcLink
from shardwire.transport.lookup import look_up, without_other_families
from shardwire_core.backoff import Backoff
from shardwire_core.errors import AuthError, ShardwireError, UnavailableError, list_some
from shardwire_core.threads import submit, to_server
from shardwire_protos.description import Description

# Once the answers suffice, a server that is frozen or cut off delays the rest by only this much.
_STRAGGLER_SECONDS = 0.5
_POLL_SECONDS = 0.05
SILENT = "no answer yet"


@dataclass
class Discovery:
    answers: dict[Address, list[Description]] = field(default_factory=dict)
    # Servers that answered, but do not know the dataset or could not open it.
    refusals: dict[Address, ShardwireError] = field(default_factory=dict)
    # Why each of the others gave no answer. A name that has no address stands for itself.
    failures: dict[Address, str] = field(default_factory=dict)
    # Those of the failures that a server has reported itself.
    not_ready: set[Address] = field(default_factory=set)

    @property
    def down(self) -> dict[Address, str]:
        """The failures of addresses at which a server is to be expected."""
        missed = without_other_families(self.failures, [*self.answers, *self.refusals])
        return {address: self.failures[address] for address in missed}

    def describe_down(self) -> str:
        return list_some(f"{address} ({reason})" for address, reason in self.down.items())

    def nobody_answered(self, seconds: float) -> UnavailableError:
        end = "." if self.not_ready else "; is a server running there?"
        return UnavailableError(f"No answer within {seconds:g} s from {self.describe_down()}{end}")


def discover(
    endpoints: Sequence[str],
    credentials: Credentials,
    dataset: str | None,
    timeout: float,
    suffices: Callable[[Discovery], bool],
) -> Discovery:
    """Keeps asking until the answers suffice, nothing more can come, or `timeout` has passed."""
    found, timer, backoff = Discovery(), RetryTimer(timeout), Backoff()
    running: dict[Future[Any], Address | str] = {}
    last_calls: dict[Address, tuple[GrpcLink, Future[Any]]] = {}
    give_up = time.monotonic() + max(timeout, timer.deadline)
    next_round, enough = 0.0, False

    def ask(address: Address) -> None:
        if address not in found.answers and address not in running.values():
            link = GrpcLink(address, credentials)
            describe = partial(link.describe, dataset, timer.deadline)
            call = submit(to_server(address.numeric), describe)
            running[call], last_calls[address] = address, (link, call)
            if address not in found.refusals:
                found.failures.setdefault(address, SILENT)

    def hang_up(link: GrpcLink, call: Future[Any]) -> None:
        call.add_done_callback(lambda _: link.close())  # or gRPC would go on dialling

    def note(target: Address | str, call: Future[Any]) -> None:
        address = Address(target, target) if isinstance(target, str) else target
        found.failures.pop(address, None)
        found.refusals.pop(address, None)
        found.not_ready.discard(address)
        try:
            result = call.result()
        except UnavailableError as error:
            found.failures[address] = str(error)
            if isinstance(error, NoAnswerError) and error.reported:
                found.not_ready.add(address)
        except CredentialsError as error:
            raise AuthError(*error.args, reason=error.reason) from None
        except ShardwireError as error:
            if not lacks_dataset(error):
                raise
            found.refusals[address] = error
        else:
            if isinstance(target, Address):
                found.answers[target] = result
            else:
                for each in result:
                    ask(each)

    try:
        while True:
            now = time.monotonic()
            if not enough and now >= next_round and (timer.left > 0 or not next_round):
                for endpoint in endpoints:
                    if not is_name(endpoint):
                        ask(Address(endpoint, endpoint))
                    elif endpoint not in running.values():
                        running[submit(to_server(endpoint), partial(look_up, endpoint))] = endpoint
                        if not next_round:
                            found.failures[Address(endpoint, endpoint)] = SILENT
                next_round = now + backoff.next()
            if not running:
                time.sleep(max(0.0, next_round - now))
            done, _ = wait(running, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED)
            for call in done:
                note(running.pop(call), call)
            if done and not enough and suffices(found):
                enough, give_up = True, time.monotonic() + _STRAGGLER_SECONDS
            # More servers may yet appear behind a name, and a rollout may yet reach those that do
            # not know the dataset. But if none of them knows it, its name is most likely wrong.
            growing = found.answers and (found.refusals or any(map(is_name, endpoints)))
            settled = not running and (enough or timer.left <= 0 or not (found.down or growing))
            if settled or time.monotonic() >= give_up:
                return found
    finally:
        for call in running:
            call.cancel()
        for address in last_calls.keys() - found.answers.keys() - found.refusals.keys():
            hang_up(*last_calls[address])
