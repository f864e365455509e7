"""Fetches from servers, and tries again until one answers."""

import itertools
import time
from collections.abc import Sequence

from shardwire.transport import Fetch
from shardwire.transport.grpc_link import GrpcLink, NoAnswerError
from shardwire.transport.retry import Patience
from shardwire_protos.description import Description
from shardwire_protos.errors import UnavailableError
from shardwire_protos.packing import Records, request_for


def describe(endpoints: Sequence[str], dataset: str | None, timeout: float) -> list[Description]:
    """The datasets of the first server that answers."""
    patience = Patience(timeout)
    reasons = {}
    while True:
        for endpoint in endpoints:
            try:
                return GrpcLink(endpoint).describe(dataset, patience.deadline)
            except NoAnswerError as error:
                reasons[endpoint] = f"{endpoint} ({error})"
        if patience.left <= 0:
            raise UnavailableError(
                f"No answer within {timeout:g} s from {', '.join(reasons.values())}; "
                "is a server running there?"
            )
        time.sleep(patience.pause())


class Servers:
    def __init__(self, endpoints: Sequence[str], description: Description, timeout: float) -> None:
        self._endpoints = endpoints
        self._description = description
        self._timeout = timeout

    def fetch(self, fetch: Fetch) -> Records:
        request = request_for(self._description, fetch.shards, fetch.indices, fetch.max_bytes)
        patience = Patience(self._timeout)
        endpoints = itertools.cycle(self._endpoints)
        endpoint, reason = next(endpoints), "cancelled"
        while not fetch.cancelled.is_set():
            try:
                packed = GrpcLink(endpoint).fetch(request, patience.deadline)
            except UnavailableError as error:
                garbled = isinstance(error, NoAnswerError) and error.garbled
                fetch.counters.add(endpoint, retries=1, checksum_failures=garbled)
                reason = str(error)
                if patience.left <= 0:
                    break
                fetch.cancelled.wait(patience.pause())
                endpoint = next(endpoints)
                continue
            if packed.count:
                return fetch.decode(packed, endpoint)
            patience.progressed()
        raise UnavailableError(
            f"No records of {self._description.name!r} within {self._timeout:g} s "
            f"from {endpoint} ({reason})."
        )

    def close(self) -> None:
        for endpoint in self._endpoints:
            GrpcLink(endpoint).close()
