"""The `s3` suite's rows for 4 KiB records within files: cached rates, and the bytes of an epoch.

Bytes are the server's own counts. They hardly vary, so they are measured once. Those of opening
the data are shown apart, since a token file without a sidecar is read through once for its index.
"""

import contextlib
import itertools
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardwire
from benchmarks import datasets, harness
from benchmarks.mixing import clustering
from benchmarks.report import Row, ratios, spread
from benchmarks.store import DistantStore
from support.scraping import metric
from support.waiting import settled

RECORD_BYTES, BATCH_SIZE = datasets.MEDIUM.largest, datasets.MEDIUM.batch_size
CACHED_EPOCHS = 4
RANKS = 4
ROW_GROUP_ROWS = 128
EOS = 0
# A global shuffle of data beyond the caches is too slow to run to its end.
GLOBAL_BATCHES = 4


class Counts(NamedTuple):
    opening: float  # bytes fetched
    fetched: float
    decoded: float
    requests: float
    records: int
    seconds: float
    clustering: float


def cached_rows(settings: harness.Settings, distant: DistantStore) -> Iterator[Row]:
    path = datasets.generate(datasets.MEDIUM, settings).path
    remote = uploaded(path, distant)
    orders = {"shuffle=True": True, "blocks": shardwire.Blocks(path.stat().st_size // 2)}
    for name, shuffle in orders.items():
        with tempfile.TemporaryDirectory(dir=settings.folder) as cache:
            places = {"cached": remote, "local": path}
            setups = {key: (warm_reader, data, cache, shuffle) for key, data in places.items()}
            results = harness.race(setups, settings.rounds)
        cached, local = (harness.rates([timing for timing, _ in results[key]]) for key in places)
        rate = partial(spread, unit=" records/s")
        yield Row(
            f"cached 4 KiB records against local files, {name}",
            f"{rate(cached)}; local {rate(local)}; D {results['cached'][0][1]:.1f}",
            ratios(cached, local),
            at_least=0.8,
        )


@contextlib.contextmanager
def warm_reader(data: Any, cache: str, shuffle: Any) -> Iterator[Any]:
    harness.warm_allocator()
    warnings.simplefilter("ignore", UserWarning)  # about the order, whose quality D shows
    with harness.served(data, cache_dir=cache) as source:
        plan = partial(shardwire.Plan, source, BATCH_SIZE, shuffle=shuffle, epochs=CACHED_EPOCHS)
        mixing = clustering(plan(epochs=1), len(source))
        harness.time_batches(harness.streamed(source, plan()))
        yield lambda: (harness.time_batches(harness.streamed(source, plan())), mixing)


def byte_rows(settings: harness.Settings, distant: DistantStore) -> Iterator[Row]:
    dataset = datasets.generate(datasets.MEDIUM, settings)
    size, count = dataset.length * RECORD_BYTES, dataset.length
    tokens = np.random.default_rng(0).integers(1, 50_000, (count, RECORD_BYTES // 2), np.uint16)
    tokens[:, -1] = EOS
    tokens.tofile(token_file := settings.folder / "tokens.npy")
    table = pa.table({"record": pa.array(map(bytes, tokens), pa.binary())})
    pq.write_table(table, table_file := settings.folder / "rows.parquet", ROW_GROUP_ROWS)
    formats = {
        "BagZ": uploaded(dataset.path, distant),
        "tokens": uploaded(token_file, distant) | {"dtype": "uint16", "eos_token_id": EOS},
        "Parquet": uploaded(table_file, distant),
    }
    blocks, alone = shardwire.Blocks(size // 20), {}
    for name, data in formats.items():
        memory = size // 40 if name == "Parquet" else 0
        caches = {"cache_size": size // 10 - memory, "memory_cache_size": memory}
        read = partial(counted, data, settings.folder, caches)
        alone[name] = read(blocks)
        for order, counts in ("blocks", alone[name]), ("shuffle=True", read(True)):
            served = counts.records * RECORD_BYTES
            partly = f", first {GLOBAL_BATCHES} batches" * (counts.records < count)
            for verb, amount in ("fetched", counts.fetched), ("decoded", counts.decoded):
                if amount:
                    yield Row(
                        f"bytes {verb}, {name} ten times the caches, {order}{partly}",
                        described(counts),
                        [amount / served],
                        at_most=1.2 if order == "blocks" else None,
                    )
        if name != "tokens":
            together = read(blocks, RANKS)
            yield Row(
                f"bytes fetched, {name}, {RANKS} ranks on one server against one rank, blocks",
                described(together),
                [together.fetched / alone[name].fetched],
                at_most=1.1,
            )


def uploaded(path: Path, distant: DistantStore) -> dict[str, Any]:
    bucket = distant.near.bucket({path.name: path.read_bytes()})
    return {"paths": f"s3://{bucket}/{path.name}", **distant.options}


def counted(
    data: Any, folder: Path, caches: dict[str, int], shuffle: Any, ranks: int = 1
) -> Counts:
    """Reads an epoch from a fresh server. The ranks wait for each other at every step."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        cache = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
        server = shardwire.serve({"data": data}, cache_dir=cache, metrics_port=0, **caches)
        total = partial(metric, stack.enter_context(server).metrics_endpoint)
        opening, requests = total("store_bytes_total"), total("store_requests_total")
        sources = [stack.enter_context(shardwire.connect(server.endpoint)) for _ in range(ranks)]
        whole = shardwire.Plan(sources[0], BATCH_SIZE, shuffle=shuffle, epochs=1)
        mixing = clustering(whole, len(sources[0]))
        streams, start = [], time.perf_counter()
        for rank, source in enumerate(sources):
            options = {"shuffle": shuffle, "epochs": 1, "rank": rank, "world_size": ranks}
            plan = shardwire.Plan(source, BATCH_SIZE // ranks, **options)
            batches = list(itertools.islice(plan, GLOBAL_BATCHES)) if shuffle is True else plan
            # What a stream holds shrinks with the data, as the caches and the window do.
            stream = source.stream(batches, max_bytes=caches["cache_size"] // 4 // ranks)
            streams.append(stack.enter_context(stream))
        records = sum(len(batch) for step in zip(*streams, strict=True) for batch in step)
        seconds = time.perf_counter() - start
        return Counts(
            opening,
            settled(partial(total, "store_bytes_total")) - opening,
            total("decoded_bytes_total"),
            total("store_requests_total") - requests,
            records,
            seconds,
            mixing,
        )


def described(counts: Counts) -> str:
    return (
        f"{counts.requests:,.0f} requests for {counts.records:,} records, at "
        f"{counts.records / counts.seconds:,.0f} records/s, D {counts.clustering:.1f}; "
        f"opening fetched {counts.opening / 1e6:.1f} MB"
    )
