"""Runs contenders in processes of their own, and times them in turns.

A fresh process keeps one contender's threads and heap from helping or hurting the next, and
makes its CPU time easy to count: its own is the client's, its children's is the server's.
"""

import contextlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

import shardwire
from benchmarks.report import TIMES, Row, ratios, spread

T = TypeVar("T")
Setup = Callable[..., AbstractContextManager[Callable[..., T]]]

HOST = "127.0.0.1"
EXIT_SECONDS = 10  # for a child to stop its own servers before it is killed


class MissingToolError(Exception):
    """A suite needs a program that is not installed. The message says how to get it."""


@dataclass(frozen=True)
class Settings:
    folder: Path  # for generated data; shared by the suites and removed after the run
    rounds: int
    quick: bool


@contextlib.contextmanager
def spawned(setup: Setup[T], *args: Any) -> Iterator[Callable[..., T]]:
    """Enters `setup(*args)` in a fresh process, and lends out the function that it yields.

    `setup` is a module-level context manager. Its arguments, and the function's arguments and
    results, are pickled.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer_calls, args=(theirs, setup, args))
    process.start()
    theirs.close()

    def receive() -> Any:
        try:
            return ours.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The process of {setup.__name__} failed; see above.") from None

    def call(*arguments: Any) -> T:
        ours.send(arguments)
        return receive()

    try:
        receive()  # wait out the setup, or it would compete with another contender's round
        yield call
    finally:
        ours.close()
        process.join(EXIT_SECONDS)
        process.kill()


def _answer_calls(pipe: Connection, setup: Setup[Any], args: tuple[Any, ...]) -> None:
    with contextlib.suppress(KeyboardInterrupt), setup(*args) as function:
        pipe.send(None)
        while True:
            try:
                arguments = pipe.recv()
            except EOFError:
                return
            pipe.send(function(*arguments))


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function in a process that has done nothing else."""
    with spawned(contextlib.nullcontext, function) as call:
        return call(*args)


def alternate(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Calls every contender once a round, and starts each round with the next one."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for round_ in range(rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def race(setups: Mapping[str, tuple[Any, ...]], rounds: int) -> dict[str, list[Any]]:
    """Gives each `(setup, *args)` to `spawned`, and calls what they yield in turns."""
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(spawned(*setup)) for name, setup in setups.items()}
        return alternate(calls, rounds)


@contextlib.contextmanager
def served(dataset: Any, direct: bool = True, **options: Any) -> Iterator[shardwire.Source]:
    """A source with a server of its own, which gets the `options`."""
    with (
        shardwire.serve({"bench": dataset}, **options) as server,
        shardwire.connect(server.endpoint, direct=direct) as source,
    ):
        yield source


def streamed(source: shardwire.Source, batches: Iterable[Any]) -> Iterator[list[Any]]:
    """A stream as a generator, so that a timing of it includes its start and its end."""
    with source.stream(batches) as stream:
        yield from stream


def warm_allocator() -> None:
    """Puts glibc's malloc in the state of any process that has freed one large array.

    Until then it returns big blocks to the kernel and faults them in again, so a contender's
    rate would depend on what its setup happened to allocate.
    """
    bytes(31 << 20)  # the threshold follows the largest block freed, up to 32 MiB


@dataclass(frozen=True)
class Timing:
    records: int
    seconds: float
    client_cpu: float  # seconds, all threads of this process
    server_cpu: float  # seconds, all processes below this one


def time_batches(batches: Iterable[Sized]) -> Timing:
    """Times reading to the end. Pass a generator, so that starting and stopping count too."""
    server_cpu, client_cpu, start = _children_cpu(), time.process_time(), time.perf_counter()
    records = sum(map(len, batches))
    return Timing(
        records,
        seconds=time.perf_counter() - start,
        client_cpu=time.process_time() - client_cpu,
        server_cpu=_children_cpu() - server_cpu,
    )


def _children_cpu() -> float:
    times = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return sum(each.user + each.system for each in times)


def heap_of(pid: int) -> int:
    """Anonymous resident memory, which leaves out mapped files that the kernel may drop."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+) kB", status)[0]) << 10


def rates(timings: Sequence[Timing]) -> list[float]:
    return [timing.records / timing.seconds for timing in timings]


def describe(timings: Sequence[Timing]) -> str:
    """Formats the rate, and the CPU time that a record costs on each side."""
    client = statistics.median(1e6 * each.client_cpu / each.records for each in timings)
    server = statistics.median(1e6 * each.server_cpu / each.records for each in timings)
    rate = spread([rate / 1000 for rate in rates(timings)], "k records/s")
    return f"{rate}; CPU µs a record: client {client:.2f}, server {server:.2f}"


def rate_row(
    measure: str,
    timings: Sequence[Timing],
    baseline: Sequence[Timing] = (),
    against: str = "",
    at_least: float | None = None,
) -> Row:
    """A contender's rate, and its ratio to that of `baseline`, whose name is `against`."""
    ratio = ratios(rates(timings), rates(baseline)) if baseline else ()
    return Row(measure, describe(timings), ratio, f"{TIMES} {against}", at_least)
