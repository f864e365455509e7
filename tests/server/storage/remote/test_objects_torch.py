"""Objects in PyTorch, against the real s3torchconnector."""

import pytest
import torch.distributed
from s3torchconnector import S3ClientConfig, S3IterableDataset
from torch.utils.data import DataLoader, get_worker_info

import shardwire
import shardwire.torch

KEYS = [f"train/{label}/{at}" for label in ("cat", "dog") for at in range(7)][:-1]

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def transform(reader):
    """Uses all that s3torchconnector's reader offers."""
    reader.prefetch()
    start = reader.read(3)
    reader.seek(-2, 2)
    reader.readinto(end := bytearray(2))
    worker = get_worker_info()
    return f"{worker and worker.id} {reader.bucket} {reader.key} {start} {end} {reader.tell()}"


@pytest.fixture(scope="module")
def bucket(moto):
    return moto.bucket({key: key.encode() for key in KEYS})


@pytest.fixture(scope="module")
def source(moto, bucket):
    return shardwire.open(f"s3://{bucket}/train", format="objects", **moto.options)


def theirs(make, paths, moto, sharding):
    return make(
        paths,
        region=moto.options["region"],
        endpoint=moto.endpoint,
        s3client_config=S3ClientConfig(force_path_style=True),
        transform=transform,
        enable_sharding=sharding,
    )


def read(dataset, workers):
    return list(DataLoader(dataset, batch_size=None, num_workers=workers, timeout=workers and 60))


@pytest.mark.parametrize("sharding", [True, False])
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (1, 2), (3, 0), (2, 3)])
def test_each_rank_and_worker_gets_what_s3torchconnector_gives_it(
    moto, bucket, source, monkeypatch, sharding, world_size, workers
):
    seen = []
    for rank in range(world_size):
        with monkeypatch.context() as patch:  # it takes its rank from nowhere else
            patch.setattr(torch.distributed, "is_initialized", lambda: True)
            patch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            patch.setattr(torch.distributed, "get_world_size", lambda: world_size)
            real = theirs(S3IterableDataset.from_prefix, f"s3://{bucket}/train", moto, sharding)
        ours = shardwire.torch.IterableDataset(
            source.map(transform), sharding, rank=rank, world_size=world_size
        )
        seen += (records := read(ours, workers))
        assert records == read(real, workers)
    assert len(seen) == len(KEYS) * (1 if sharding else world_size * max(workers, 1))


def test_a_list_is_dealt_as_s3torchconnector_deals_it(moto, bucket):
    addresses = [f"s3://{bucket}/{key}" for key in KEYS[::-2]]
    source = shardwire.open(addresses, format="objects", **moto.options).map(transform)
    real = theirs(S3IterableDataset.from_objects, addresses, moto, True)
    assert read(shardwire.torch.IterableDataset(source), 2) == read(real, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collate_leaves_objects_in_a_list(source, workers):
    ours = shardwire.torch.DataLoader(source, batch_size=20, shuffle=False, num_workers=workers)
    stock = DataLoader(shardwire.torch.IterableDataset(source), 20, num_workers=workers)
    assert list(ours) == list(stock) == [list(source)]


def test_the_default_collate_takes_an_object_beside_a_label(source):
    labelled = source[:2].map(lambda record: (record, 7))
    [(records, labels)] = shardwire.torch.DataLoader(labelled, batch_size=2, shuffle=False)
    assert (records, labels.tolist()) == (list(source[:2]), [7, 7])
