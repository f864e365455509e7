"""How fast one client gets shuffled records from one server, against the alternatives.

The page cache is warm and the link is loopback, so this measures the software alone. The server
remembers no hashes, so every round reads and hashes every byte, as a first pass does.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

from benchmarks import contenders, datasets, harness
from benchmarks.datasets import Batches, Dataset
from benchmarks.report import Row, ratios

Contender = Callable[[Dataset], AbstractContextManager[contenders.Read]]

OURS, BASELINE = "shardwire", "Redis"
CONTENDERS = {
    OURS: contenders.shardwire_stream,
    "shardwire, gRPC only": contenders.shardwire_grpc,
    BASELINE: contenders.redis_mget,
    "Arrow Flight": contenders.arrow_flight,
    "bare socket": contenders.bare_socket,
    "local bagz.Reader": contenders.local_bagz,
}

# The workload, the epochs that make a round last about half a second, and the multiple of
# Redis's rate to reach.
CASES = (
    (datasets.SMALL, 4, 7.5),
    (datasets.VARIED, 4, 6.5),
    (datasets.MEDIUM, 6, 1.8),
    (datasets.LARGE, 8, 1.3),
)
# The multiples of other peers' rates to reach.
PEER_TARGETS = {"Arrow Flight": 1, "bare socket": 0.7}


def require_redis() -> None:
    if not shutil.which("redis-server"):
        raise harness.MissingToolError(
            "redis-server is not on the PATH. Install it with `apt-get install redis-server` or "
            "`conda install -c conda-forge redis-server`; the benchmark starts its own instance."
        )


def run(settings: harness.Settings) -> Iterator[Row]:
    require_redis()
    for workload, epochs, target in CASES:
        dataset = datasets.generate(workload, settings)
        batches = dataset.shuffled(workload.batch_size, epochs)
        timings = race(CONTENDERS, dataset, batches, settings.rounds)
        for name, rounds in timings.items():
            baseline = () if name == BASELINE else timings[BASELINE]
            at_least = target if name == OURS else None
            yield harness.rate_row(f"{workload}: {name}", rounds, baseline, BASELINE, at_least)
        for peer, multiple in PEER_TARGETS.items():
            yield Row(
                f"{workload}: {OURS} against {peer}",
                "",
                ratios(harness.rates(timings[OURS]), harness.rates(timings[peer])),
                at_least=multiple,
            )


def race(
    entrants: Mapping[str, Contender], dataset: Dataset, batches: Batches, rounds: int
) -> dict[str, list[harness.Timing]]:
    setups = {name: (client, each, dataset, batches) for name, each in entrants.items()}
    return harness.race(setups, rounds)


@contextlib.contextmanager
def client(
    contender: Contender,
    dataset: Dataset,
    batches: Batches,
) -> Iterator[Callable[[], harness.Timing]]:
    """Checks every record once, which also warms both sides, and yields a timed round."""
    harness.warm_allocator()
    with contender(dataset) as read:
        reference = dataset.reader()
        epoch = batches[: dataset.length // len(batches[0]) + 1]
        for batch, records in zip(epoch, read(epoch), strict=True):
            if records != reference.read_indices(batch) or set(map(type, records)) != {bytes}:
                raise RuntimeError(f"{contender} did not return the records as bytes.")
        yield lambda: harness.time_batches(read(batches))
