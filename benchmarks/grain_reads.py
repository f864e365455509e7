"""`shardwire.grain.dataset` against Grain reading a local file, and across a slow link.

Grain is measured with its default threads and with none, and the target is held against the
faster of the two in each round.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

import shardwire
from benchmarks import datasets, harness, trainer
from benchmarks.datasets import Dataset
from benchmarks.report import TIMES, Row, ratios

WORKLOAD = datasets.MEDIUM
EPOCHS = 6  # half a second at full rate, or four seconds of training
OURS = "`shardwire.grain.dataset`, remote"

Pipeline = Iterable[list[bytes]]


def run(settings: harness.Settings) -> Iterator[Row]:
    if importlib.util.find_spec("grain") is None:
        raise harness.MissingToolError("Grain is missing: run pip install '.[grain]'.")
    dataset = datasets.generate(WORKLOAD, settings)
    yield from against_local_file(dataset, settings)
    yield from distant_trainer(dataset, settings)


def against_local_file(dataset: Dataset, settings: harness.Settings) -> Iterator[Row]:
    contenders = {
        OURS: _remote,
        "Grain, local file, default threads": functools.partial(_local, threads=True),
        "Grain, local file, no threads": functools.partial(_local, threads=False),
    }
    setups = {name: (_client, contender, dataset) for name, contender in contenders.items()}
    timings = harness.race(setups, settings.rounds)
    ours = timings.pop(OURS)
    for name, rounds in timings.items():
        yield harness.rate_row(f"{WORKLOAD}: {name}", rounds)
    fastest = [max(rates) for rates in zip(*map(harness.rates, timings.values()), strict=True)]
    yield Row(
        f"{WORKLOAD}: {OURS}",
        harness.describe(ours),
        ratio=ratios(harness.rates(ours), fastest),
        unit=f"{TIMES} the faster Grain",
        at_least=7,
    )


def distant_trainer(dataset: Dataset, settings: harness.Settings) -> Iterator[Row]:
    with trainer.far_away(dataset) as connect:
        rounds = [harness.in_fresh_process(_train, connect) for _ in range(settings.rounds)]
    yield trainer.waiting(f"{WORKLOAD}: {OURS}", rounds)


@contextlib.contextmanager
def _client(
    contender: Callable[[Dataset], AbstractContextManager[Pipeline]], dataset: Dataset
) -> Iterator[Callable[[], harness.Timing]]:
    """Checks every record once, which also warms both sides, and yields a timed round."""
    harness.warm_allocator()
    with contender(dataset) as pipeline:
        read = {hash(record) for batch in pipeline for record in batch}
        if read != set(map(hash, dataset.reader())):
            raise RuntimeError(f"{pipeline} did not return the records as bytes.")
        yield lambda: harness.time_batches(pipeline)


@contextlib.contextmanager
def _remote(dataset: Dataset) -> Iterator[Pipeline]:
    with harness.served(dataset.path) as source:
        yield _planned(source)


@contextlib.contextmanager
def _local(dataset: Dataset, threads: bool) -> Iterator[Pipeline]:
    """One epoch, which takes it about as long as ours takes for all."""
    import grain

    options = grain.ReadOptions() if threads else grain.ReadOptions(0, prefetch_buffer_size=0)
    records = grain.MapDataset.source(dataset.reader()).shuffle(seed=0)
    yield records.batch(WORKLOAD.batch_size, batch_fn=list).to_iter_dataset(options)


def _planned(source: shardwire.Source) -> Pipeline:
    import shardwire.grain

    plan = shardwire.Plan(source, batch_size=WORKLOAD.batch_size, epochs=EPOCHS)
    return shardwire.grain.dataset(source, plan)


def _train(connect: trainer.Connect) -> trainer.Waits:
    harness.warm_allocator()
    with connect() as source:
        return trainer.train(_planned(source))
