"""A server's peak memory beside greedy and stalled clients, and what a normal client still gets.

Memory is the server's anonymous RSS, which leaves out the mapped files, sampled every 2 ms.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np

import shardwire
from benchmarks import datasets, harness
from benchmarks.report import TIMES, Row, spread
from shardwire_protos import methods
from shardwire_protos.limits import MAX_REQUEST_INDICES
from shardwire_protos.v1 import shardwire_pb2 as pb
from support.wire import Wire

MIB = 1 << 20
MEMORIES = (256 * MIB, 1024 * MIB)
SECONDS = 12.0  # long enough for stalled clients to be dropped
SAMPLE_SECONDS = 0.002
# The bound in docs/operating.md, without its allowance for connections.
BOUND_TIMES, BOUND_BYTES = 1.5, 200 * MIB
OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.bdp_probe", 0),  # or gRPC would read ahead for a client that does not
)


@dataclass(frozen=True)
class Load:
    name: str
    connections: int
    calls: int  # that each connection keeps running
    indices: int = 2048  # 8 MiB of records
    method: str = methods.FETCH
    reads: bool = True
    frozen: bool = False


LOADS = (
    Load("no other client", 0, 0),
    Load("16 clients with 200 futures each", 16, 200),
    Load("16 clients with 200 futures each, then SIGSTOP", 16, 200, frozen=True),
    Load("16 clients that read none of 200 replies each", 16, 200, reads=False),
    Load("128 clients that read none of 4 replies each", 128, 4, reads=False),
    Load("4 clients with 100 requests of 3 MiB each", 4, 100, MAX_REQUEST_INDICES),
    Load("16 clients with 200 futures of Get each", 16, 200, method=f"/{methods.SERVICE}/Get"),
)


def run(settings: harness.Settings) -> Iterator[Row]:
    dataset = datasets.generate(datasets.MEDIUM, settings)
    seconds = 1.0 if settings.quick else SECONDS
    for memory in MEMORIES[: 1 if settings.quick else None]:
        for load in LOADS:  # once each: a peak is no median, and a round takes long
            peak, rate, wait = measure(dataset.path, memory, load, seconds)
            yield Row(
                f"`--memory {memory // MIB}MiB`, {load.name}",
                f"peak {peak / MIB:,.0f} MiB; a normal stream gets "
                f"{spread([rate / 1000], 'k records/s')}, longest wait {wait:.1f} s",
                ratio=[peak / (BOUND_TIMES * memory + BOUND_BYTES)],
                unit=f"{TIMES} the bound",
                under=1,
            )


def measure(path: Path, memory: int, load: Load, seconds: float) -> tuple[int, float, float]:
    """The server's peak bytes, and a normal stream's records a second and longest wait."""
    with (
        shardwire.serve({"bench": path}, memory=memory) as server,
        harness.spawned(_normal, server.endpoint) as stream,
        harness.spawned(_greedy, server.endpoint, load) as start,
        _sampled(server.pid) as samples,
    ):
        greedy = start()
        try:
            time.sleep(0.5)
            if load.frozen:
                os.kill(greedy, signal.SIGSTOP)
            rate, wait = stream(seconds)
        finally:
            os.kill(greedy, signal.SIGKILL)
    return max(samples), rate, wait


@contextlib.contextmanager
def _sampled(pid: int) -> Iterator[list[int]]:
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(harness.heap_of(pid))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _normal(endpoint: str) -> Iterator[Callable[[float], tuple[float, float]]]:
    harness.warm_allocator()
    source = shardwire.connect(endpoint)

    def stream(seconds: float) -> tuple[float, float]:
        plan = shardwire.Plan(source, batch_size=datasets.MEDIUM.batch_size, epochs=None)
        start = last = time.monotonic()
        records, wait = 0, 0.0
        with source.stream(plan) as batches:
            while last - start < seconds:
                records += len(next(batches))
                now = time.monotonic()
                wait, last = max(wait, now - last), now
        return records / (last - start), wait

    yield stream


@contextlib.contextmanager
def _greedy(endpoint: str, load: Load) -> Iterator[Callable[[], int]]:
    """The function starts the load, which runs until the process that it names is killed."""
    with Wire(endpoint) as wire, shardwire.connect(endpoint, direct=False) as source:
        indices = np.random.default_rng(0).integers(len(source), size=load.indices).tolist()
        if load.method == methods.FETCH:
            message = wire.fetch_request("bench", [(0, index) for index in indices])
        else:
            message = pb.GetRequest(indices=indices)
    request = message.SerializeToString()

    def pester() -> None:
        channel = grpc.insecure_channel(endpoint, OPTIONS)
        # The reply of a streaming call stays unread until somebody iterates over it.
        call = (
            channel.unary_unary(load.method, response_deserializer=len).future
            if load.reads
            else channel.unary_stream(load.method)
        )
        slots, running = threading.Semaphore(load.calls), set()
        while slots.acquire():
            unique = request + b"\x79" + os.urandom(8)  # a field that the server ignores
            running.add(started := call(unique))
            started.add_done_callback(lambda ended: (running.discard(ended), slots.release()))

    def start() -> int:
        for _ in range(load.connections):
            threading.Thread(target=pester, daemon=True).start()
        return os.getpid()

    yield start
