"""Writes a dataset of each format to a folder, and copies it to a store."""

import gzip
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardwire
from support.shards import write_shards

FORMATS = ("bagz", "tokens", "pickle", "objects")
EOS = 1


@dataclass(frozen=True)
class Upload:
    folder: Path
    bucket: str
    name: str
    options: dict

    @property
    def address(self):
        return f"s3://{self.bucket}/{self.name}"

    def local(self, **options):
        return shardwire.open(f"{self.folder}/{self.name}", **self.options, **options)

    def open(self, store, cache_dir, **options):
        """`store` may be a proxy."""
        options = {**self.options, **store.options, "timeout": 30, **options}
        return shardwire.open(self.address, cache_dir=cache_dir, **options)

    def served(self, store):
        return {"data": {"paths": self.address, **self.options, **store.options}}


def upload(store, folder, format, records):
    """Two files of half the records each, or an object for each record."""
    halves = records[: len(records) // 2], records[len(records) // 2 :]
    options = {"format": format}
    if format == "bagz":
        name = "data@2.bag"
        write_shards(folder / name, records)
    elif format == "tokens":
        name = "data-*.npy"
        options |= {"dtype": "uint16", "eos_token_id": EOS}
        for number, half in enumerate(halves):
            _write_tokens(folder, number, half)
    elif format == "pickle":
        name = "data-*.pkl"
        for number, half in enumerate(halves):
            with shardwire.write_pickles(folder / f"data-{number}.pkl") as writer:
                for record in half:
                    writer.write(record)
    else:
        name = ""
        for index, record in enumerate(records):
            (folder / f"{index:05}").write_bytes(record)
    return Upload(folder, copy(store, folder), name, options)


def copy(store, folder):
    return store.bucket({path.name: path.read_bytes() for path in folder.iterdir()})


def _write_tokens(folder, number, records):
    """With a mask and a sidecar, which joins the documents in pairs."""
    documents = [np.frombuffer(record, "<u2", len(record) // 2) | 2 for record in records]
    for document in documents:
        document[-1] = EOS
    tokens = np.concatenate(documents)
    tokens.tofile(folder / f"data-{number}.npy")
    (tokens % 3 == 0).tofile(folder / f"mask-{number}.npy")
    borders = [0, *itertools.accumulate(map(len, documents))][::2]
    lines = "".join(f"{start},{end}\n" for start, end in itertools.pairwise(borders))
    (folder / f"data-{number}.csv.gz").write_bytes(gzip.compress(lines.encode()))


def plain(records):
    """Records of any format, as bytes that can be compared."""
    return [
        b"".join(array.tobytes() for array in record.values())
        if isinstance(record, dict)
        else bytes(getattr(record, "data", record))
        for record in records
    ]


def epoch(source, seed=0, batch_size=16):
    """Every record once, shuffled, as bytes."""
    order = np.random.default_rng(seed).permutation(len(source))
    with source.stream(np.split(order, range(batch_size, len(order), batch_size))) as batches:
        return [record for batch in batches for record in plain(batch)]
