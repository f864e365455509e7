"""What the PyTorch loader costs over a bare stream, and how long a distant trainer waits for it."""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import shardwire
from benchmarks import datasets, harness, trainer
from benchmarks.datasets import Dataset
from benchmarks.report import Row, spread

WORKLOAD = datasets.MEDIUM
EPOCHS = 6  # half a second at full rate, or four seconds of training
TRAINERS = {  # the loader's options, and the percentage to wait less than
    "no workers": ({}, 2),
    "2 threads": ({"num_threads": 2}, 3),
    "2 persistent workers": ({"num_workers": 2, "persistent_workers": True}, 3),
}
KILLED_AT = range(50, 250, 40)  # steps


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise harness.MissingToolError(
            "torch is not installed. In shardwire's folder, run: pip install '.[torch]'"
        )


def run(settings: harness.Settings) -> Iterator[Row]:
    require_torch()
    dataset = datasets.generate(WORKLOAD, settings)
    yield from against_the_stream(dataset, settings)
    yield from distant_trainer(dataset, settings)


def against_the_stream(dataset: Dataset, settings: harness.Settings) -> Iterator[Row]:
    setups = {"stream": (_client, _stream, dataset), "loader": (_client, _loader, dataset)}
    stream, loader = harness.race(setups, settings.rounds).values()
    yield harness.rate_row(f"{WORKLOAD}: `stream`", stream)
    measure = f"{WORKLOAD}: `shardwire.torch.DataLoader`, no workers"
    yield harness.rate_row(measure, loader, stream, "`stream`", at_least=0.8)


def distant_trainer(dataset: Dataset, settings: harness.Settings) -> Iterator[Row]:
    with trainer.far_away(dataset) as connect:
        loops = {
            name: functools.partial(harness.in_fresh_process, _train, connect, options)
            for name, (options, _) in TRAINERS.items()
        }
        results = harness.alternate(loops, settings.rounds)
        killed = [harness.in_fresh_process(_kill, connect) for _ in range(settings.rounds)]
    for name, rounds in results.items():
        what = f"{EPOCHS} epochs of {WORKLOAD}: `shardwire.torch.DataLoader`, {name}"
        yield trainer.waiting(what, rounds, under=TRAINERS[name][1])
    yield Row(
        f"The same with 2 workers, one of which is killed, {len(KILLED_AT)} times: longest stall",
        f"mean wait {spread([1000 * each.mean for each in killed], ' ms')}",
        ratio=[each.longest for each in killed],
        unit=" s",
        under=2,
    )


def _stream(source: shardwire.Source) -> Iterator[Any]:
    yield from harness.streamed(source, shardwire.Plan(source, WORKLOAD.batch_size, epochs=EPOCHS))


def _loader(source: shardwire.Source, **options: Any) -> Iterator[Any]:
    with shardwire.torch.DataLoader(source, WORKLOAD.batch_size, **options) as loader:
        for _ in range(EPOCHS):
            yield from loader


@contextlib.contextmanager
def _client(
    read: Callable[[shardwire.Source], Iterator[Any]], dataset: Dataset
) -> Iterator[Callable[[], harness.Timing]]:
    """Checks an epoch's records, which also warms both sides, and yields a timed round."""
    harness.warm_allocator()
    with harness.served(dataset.path) as source:
        reference, plan = dataset.reader(), shardwire.Plan(source, WORKLOAD.batch_size)
        for indices, records in zip(plan, itertools.islice(read(source), len(plan)), strict=True):
            if records != reference.read_indices(indices):
                raise RuntimeError(f"{read.__name__} did not return the planned records.")
        yield lambda: harness.time_batches(read(source))


def _train(
    connect: trainer.Connect, options: dict[str, Any], watch: Callable[..., Iterator[Any]] = iter
) -> trainer.Waits:
    importlib.import_module("shardwire.torch")  # or the first batch would pay for importing torch
    harness.warm_allocator()
    if options:  # a worker's batch is tensors, as in training
        options = {**options, "collate_fn": trainer.as_tensor}
    if "num_workers" in options:
        options["multiprocessing_context"] = "fork"
    with connect() as source:
        return trainer.train(watch(_loader(source, **options)))


def _kill(connect: trainer.Connect) -> trainer.Waits:
    def killing(batches: Iterator[Any]) -> Iterator[Any]:
        for step, batch in zip(range(KILLED_AT.stop + 50), batches, strict=False):
            if step in KILLED_AT:
                multiprocessing.active_children()[0].kill()
            yield batch

    return _train(connect, TRAINERS["2 persistent workers"][0], killing)
