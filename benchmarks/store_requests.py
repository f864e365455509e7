"""What a store's client costs: the CPU of one signed request, and the time to its first reply.

Requests go to SeaweedFS, 20 ms away and without TLS. Only the client's process is counted.
"""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import harness, store
from benchmarks.report import Row, spread

OBJECT_BYTES = 8 << 20
SIZES = {"4 KiB": 4 << 10, "100 KB": 100_000}
REQUESTS, QUICK_REQUESTS, AT_A_TIME = 1024, 64, 32


def run(settings: harness.Settings) -> Iterator[Row]:
    count = QUICK_REQUESTS if settings.quick else REQUESTS
    with store.distant() as distant:
        address = f"s3://{distant.near.bucket({'object': bytes(OBJECT_BYTES)})}/object"
        rounds = [
            harness.in_fresh_process(measure, address, distant.options, count)
            for _ in range(settings.rounds)
        ]
    starts, *costs = zip(*rounds, strict=True)
    for name, cost in zip(SIZES, costs, strict=True):
        yield Row(f"CPU for a request of {name}", "", cost, unit=" ms", under=1)
    yield Row("first reply, with the client's imports", spread(starts, " ms"))


def measure(address: str, options: dict[str, Any], count: int) -> list[float]:
    """Returns the time to the first reply, and a request's CPU for each size, in milliseconds."""
    began = time.perf_counter()
    from shardwire_server.storage.remote import client
    from shardwire_server.storage.remote.store import Access

    ours = client.client_for(Access(**options), address)
    (entry,) = ours.look_up([address])
    figures = [1000 * (time.perf_counter() - began)]

    async def read(size: int, count: int) -> None:
        starts = iter(at * size % (OBJECT_BYTES - size) for at in range(count))

        async def work() -> None:
            for start in starts:
                await ours.read(entry, start, size)

        await asyncio.gather(*(work() for _ in range(AT_A_TIME)))

    harness.warm_allocator()
    client.run(read(1, AT_A_TIME))  # opens the connections
    for size in SIZES.values():
        began = time.process_time()
        client.run(read(size, count))
        figures.append(1000 * (time.process_time() - began) / count)
    return figures
