"""The transport suite's race against Redis, with TLS on both. shardwire then reads over gRPC."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import trustme

import shardwire
from benchmarks import contenders, datasets, harness, transport
from benchmarks.datasets import Dataset
from benchmarks.report import Row

OURS, BASELINE = "shardwire", "Redis"
# The workload, its epochs in a round, and the multiple of Redis's rate to reach.
CASES = ((datasets.SMALL, 2, 4), (datasets.MEDIUM, 4, 1.1), (datasets.LARGE, 5, 0.8))


def run(settings: harness.Settings) -> Iterator[Row]:
    transport.require_redis()
    pem = write_pem(settings.folder / "tls.pem")
    entrants = {
        OURS: partial(shardwire_stream, pem=pem),
        BASELINE: partial(contenders.redis_mget, pem=pem),
    }
    for workload, epochs, target in CASES:
        dataset = datasets.generate(workload, settings)
        batches = dataset.shuffled(workload.batch_size, epochs)
        timings = transport.race(entrants, dataset, batches, settings.rounds)
        ours, theirs = timings[OURS], timings[BASELINE]
        yield harness.rate_row(f"{workload}: {OURS}", ours, theirs, BASELINE, target)
        yield harness.rate_row(f"{workload}: {BASELINE}", theirs)


def write_pem(path: Path) -> Path:
    """Writes a key, its certificate and the CA's into one file, which serves as each of them."""
    authority = trustme.CA()
    issued = authority.issue_cert(harness.HOST)
    path.write_bytes(issued.private_key_and_cert_chain_pem.bytes() + authority.cert_pem.bytes())
    return path


@contextlib.contextmanager
def shardwire_stream(dataset: Dataset, pem: Path) -> Iterator[contenders.Read]:
    with (
        shardwire.serve({"bench": dataset.path}, tls_cert=pem, tls_key=pem) as server,
        shardwire.connect(server.endpoint, tls=shardwire.Tls(pem)) as source,
    ):
        yield partial(harness.streamed, source)
