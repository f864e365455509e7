"""Sets up shardwire, LitData and MosaicML Streaming, each as its own documentation advises.

Every loader shuffles, and ends with one uint8 tensor for each batch, which leaves a worker through
shared memory. Nothing is compressed, because the records are random.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bagz

import shardwire
from benchmarks import datasets, harness
from benchmarks.trainer import as_tensor

BATCH_SIZE = datasets.MEDIUM.batch_size
CORES = len(os.sched_getaffinity(0))
# Chunks that a LitData worker fetches ahead. Its README raises the default of 2 to this.
PRE_DOWNLOAD_CHUNKS = 4
# Batches that a Mosaic worker fetches ahead. Its tuning guide says to raise the default of 8.
PREDOWNLOAD_BATCHES = 64


@dataclass(frozen=True)
class Place:
    """A bucket, and the way to it."""

    endpoint: str
    bucket: str

    @property
    def address(self) -> str:
        return f"s3://{self.bucket}/data"


@dataclass(frozen=True)
class Contender:
    package: str
    modules: tuple[str, ...]  # imported before any timing
    upload: Callable[[list[Path], Place], None]
    loader: Callable[[Place, Path, int], AbstractContextManager[Any]]
    workers: tuple[int, ...]  # each count is run, and each measure shows the best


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
def _shardwire_loader(place: Place, cache: Path, workers: int) -> Iterator[Any]:
    data = {"paths": f"{place.address}/*.bag", "endpoint_url": place.endpoint, "path_style": True}
    options = _loader_options(workers)
    with (
        harness.served(data, cache_dir=cache) as source,
        shardwire.torch.DataLoader(source, collate_fn=as_tensor, **options) as loader,
    ):
        yield loader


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
        chunk_bytes="64MB",
        num_workers=min(CORES, len(shards)),
        start_method="fork",  # under its default, spawn, each worker would import torch again
        storage_options={"endpoint_url": place.endpoint},
        verbose=False,
    )


@contextlib.contextmanager
def _litdata_loader(place: Place, cache: Path, workers: int) -> Iterator[Any]:
    litdata = _litdata()
    dataset = litdata.StreamingDataset(
        place.address,
        cache_dir=str(cache),
        shuffle=True,
        max_pre_download=PRE_DOWNLOAD_CHUNKS,
        storage_options={"endpoint_url": place.endpoint},
    )
    yield litdata.StreamingDataLoader(dataset, collate_fn=as_tensor, **_loader_options(workers))


def _convert_for_mosaic(shards: list[Path], place: Place) -> None:
    import streaming

    os.environ["S3_ENDPOINT_URL"] = place.endpoint  # it takes no argument for this
    with streaming.MDSWriter(out=place.address, columns={"record": "bytes"}) as writer:
        for shard in shards:
            for record in records_of(shard):
                writer.write({"record": record})


@contextlib.contextmanager
def _mosaic_loader(place: Place, cache: Path, workers: int) -> Iterator[Any]:
    import streaming

    os.environ["S3_ENDPOINT_URL"] = place.endpoint
    dataset = streaming.StreamingDataset(
        remote=place.address,
        local=str(cache),
        shuffle=True,
        batch_size=BATCH_SIZE,
        predownload=PREDOWNLOAD_BATCHES * BATCH_SIZE,
    )
    # Or forked workers would share the connection that fetched the index, and take each other's
    # replies: now and then that stalls them for a minute, or spoils a shard.
    for stream in dataset.streams:
        stream._downloader.clean_up()
    yield streaming.StreamingDataLoader(
        dataset,
        collate_fn=lambda samples: as_tensor([sample["record"] for sample in samples]),
        **_loader_options(workers),
    )


OURS = "shardwire"
CONTENDERS = {
    OURS: Contender(
        "shardwire", ("shardwire.torch", "boto3"), _upload_bagz, _shardwire_loader, (0,)
    ),
    # With two workers, persistent or not, 0.2.76 stalls in the second epoch of the full dataset.
    "LitData": Contender(
        "litdata", ("litdata", "obstore"), _convert_for_litdata, _litdata_loader, (0,)
    ),
    # Without workers it is about half as fast.
    "Mosaic": Contender(
        "mosaicml-streaming", ("streaming",), _convert_for_mosaic, _mosaic_loader, (CORES,)
    ),
}
