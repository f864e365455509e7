"""Sets up shardwire, LitData and MosaicML Streaming, each as its own documentation advises.

Every loader shuffles, and ends with one uint8 tensor for each batch, which leaves a worker through
shared memory. Nothing is compressed, because the records are random.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bagz

import shardwire
from benchmarks import datasets
from benchmarks.trainer import as_tensor

BATCH_SIZE = datasets.MEDIUM.batch_size
CORES = len(os.sched_getaffinity(0))
# Chunks that a LitData worker fetches ahead. Its README raises the default of 2 to this.
PRE_DOWNLOAD_CHUNKS = 4
# Batches that a Mosaic worker fetches ahead. Its tuning guide says to raise the default of 8.
PREDOWNLOAD_BATCHES = 64


@dataclass(frozen=True)
class Scale:
    """A size of data, and the settings that suit it."""

    name: str
    shards: int
    chunk_bytes: int  # of the peers' files
    window_bytes: int  # that the block order and Mosaic shuffle at once
    cache_bytes: int | None = None  # by default each library's own, which holds all the data


@dataclass(frozen=True)
class Setup:
    """One way to run a library."""

    library: str
    order: str
    workers: int = 0
    epochs: int = 2
    most_batches: int | None = None  # where a whole epoch would take too long
    served: bool = False  # through a server, where the others read in the trainer's process

    @property
    def way(self) -> str:
        return (
            self.order + f", {self.workers} workers" * bool(self.workers) + ", served" * self.served
        )

    def __str__(self) -> str:
        return f"{self.library} ({self.way})"


BLOCKS, GLOBAL = "blocks", "shuffle=True"
RUNS, WHOLE_CHUNKS, PY1E = "default", "item_shuffle_window=full", "py1e"


@dataclass(frozen=True)
class Place:
    """A bucket, the way to it, and the size of what it holds."""

    endpoint: str
    bucket: str
    scale: Scale

    @property
    def address(self) -> str:
        return f"s3://{self.bucket}/data"


@dataclass(frozen=True)
class Library:
    package: str
    modules: tuple[str, ...]  # imported before any timing
    upload: Callable[[list[Path], Place], None]
    # Gives the loader, and the seconds of its making that went into starting a server.
    loader: Callable[[Place, Path, Setup], AbstractContextManager[tuple[Any, float]]]


def environment(folder: Path) -> dict[str, str]:
    """Keeps the peers' scratch files in `folder`, and the peers from calling home."""
    return {
        "TMPDIR": str(folder),
        "LITDATA_CACHE_DIR": str(folder / "litdata"),
        "DATA_OPTIMIZER_CACHE_FOLDER": str(folder / "chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(folder / "inputs"),
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "ENABLE_STATUS_REPORT": "0",
        "HF_HUB_OFFLINE": "1",  # Mosaic imports transformers
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def records_of(shard: Path | str) -> Iterator[bytes]:
    reader = bagz.Reader(str(shard), bagz.Reader.Options(max_parallelism=1))
    for start in range(0, len(reader), BATCH_SIZE):
        yield from reader[start : start + BATCH_SIZE].read()


def _loader_options(workers: int) -> dict[str, Any]:
    return {"batch_size": BATCH_SIZE, "num_workers": workers, "persistent_workers": workers > 0}


def _upload_bagz(shards: list[Path], place: Place) -> None:
    import boto3

    client = boto3.client("s3", endpoint_url=place.endpoint)
    for shard in shards:
        client.upload_file(str(shard), place.bucket, f"data/{shard.name}")


@contextlib.contextmanager
def _shardwire_loader(place: Place, cache: Path, setup: Setup) -> Iterator[tuple[Any, float]]:
    paths, store = f"{place.address}/*.bag", {"endpoint_url": place.endpoint, "path_style": True}
    size = {"cache_size": place.scale.cache_bytes} if place.scale.cache_bytes else {}
    shuffle = setup.order == GLOBAL or shardwire.Blocks(place.scale.window_bytes)
    options = {**_loader_options(setup.workers), "shuffle": shuffle, "collate_fn": as_tensor}
    warnings.simplefilter("ignore", UserWarning)  # about the order, whose quality D shows
    with contextlib.ExitStack() as stack:
        if setup.served:
            start = time.perf_counter()
            server = shardwire.serve({"bench": {"paths": paths, **store}}, cache_dir=cache, **size)
            starting = time.perf_counter() - start
            source = shardwire.connect(stack.enter_context(server).endpoint)
        else:
            starting, source = 0.0, shardwire.open(paths, cache_dir=cache, **size, **store)
        with source, shardwire.torch.DataLoader(source, **options) as loader:
            yield loader, starting


def _litdata() -> Any:
    import litdata

    # Its fast client, obstore, expects TLS, and LitData passes on no option for plain HTTP.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    return litdata


def _convert_for_litdata(shards: list[Path], place: Place) -> None:
    litdata = _litdata()
    litdata.optimize(
        records_of,
        inputs=[str(shard) for shard in shards],
        output_dir=place.address,
        chunk_bytes=place.scale.chunk_bytes,
        num_workers=min(CORES, len(shards)),
        start_method="fork",  # under its default, spawn, each worker would import torch again
        storage_options={"endpoint_url": place.endpoint},
        verbose=False,
    )


@contextlib.contextmanager
def _litdata_loader(place: Place, cache: Path, setup: Setup) -> Iterator[tuple[Any, float]]:
    litdata = _litdata()
    # The two windows belong together: alone, the first would decode 256 records for each one.
    whole_chunks = {"item_shuffle_window": "full", "batch_decode": "all"}
    dataset = litdata.StreamingDataset(
        place.address,
        cache_dir=str(cache),
        shuffle=True,
        **(whole_chunks if setup.order == WHOLE_CHUNKS else {}),
        max_cache_size=place.scale.cache_bytes,
        max_pre_download=PRE_DOWNLOAD_CHUNKS,
        storage_options={"endpoint_url": place.endpoint},
    )
    options = _loader_options(setup.workers)
    yield litdata.StreamingDataLoader(dataset, collate_fn=as_tensor, **options), 0.0


def _convert_for_mosaic(shards: list[Path], place: Place) -> None:
    import streaming

    os.environ["S3_ENDPOINT_URL"] = place.endpoint  # it takes no argument for this
    columns, limit = {"record": "bytes"}, place.scale.chunk_bytes
    with streaming.MDSWriter(out=place.address, columns=columns, size_limit=limit) as writer:
        for shard in shards:
            for record in records_of(shard):
                writer.write({"record": record})


@contextlib.contextmanager
def _mosaic_loader(place: Place, cache: Path, setup: Setup) -> Iterator[tuple[Any, float]]:
    import streaming

    os.environ["S3_ENDPOINT_URL"] = place.endpoint
    options = {"predownload": PREDOWNLOAD_BATCHES * BATCH_SIZE}
    if place.scale.cache_bytes:  # which must hold a shuffle block, and what is fetched ahead
        records = place.scale.window_bytes // datasets.MEDIUM.largest
        options = {"cache_limit": place.scale.cache_bytes, "shuffle_block_size": records}
    dataset = streaming.StreamingDataset(
        remote=place.address,
        local=str(cache),
        shuffle=True,
        batch_size=BATCH_SIZE,
        **options,
    )
    # Or forked workers would share the connection that fetched the index, and take each other's
    # replies: now and then that stalls them for a minute, or spoils a shard.
    for stream in dataset.streams:
        stream._downloader.clean_up()
    loader = streaming.StreamingDataLoader(
        dataset,
        collate_fn=lambda samples: as_tensor([sample["record"] for sample in samples]),
        **_loader_options(setup.workers),
    )
    yield loader, 0.0


OURS = "shardwire"
# With its client for the store, as LitData is imported with its own.
_OUR_MODULES = (
    *("shardwire.torch", "shardwire.entry.open", "boto3"),
    *("shardwire_server.storage.remote.files", "shardwire_server.storage.remote.s3"),
)
LIBRARIES = {
    OURS: Library("shardwire", _OUR_MODULES, _upload_bagz, _shardwire_loader),
    "LitData": Library("litdata", ("litdata", "obstore"), _convert_for_litdata, _litdata_loader),
    "Mosaic": Library("mosaicml-streaming", ("streaming",), _convert_for_mosaic, _mosaic_loader),
}
