"""Packs Fashion-MNIST into BagZ shards. A record is a label byte and then 28 x 28 pixel bytes.

Fashion-MNIST is the work of Zalando Research, copyright 2017 Zalando SE, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import sys
from pathlib import Path

import bagz
import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SHARDS = 4


def read_idx(path):
    """An IDX file holds its number of dimensions in byte 3, then their sizes, then the values."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_records(folder, prefix):
    labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
    images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    return np.column_stack([labels, images.reshape(len(images), -1)])


def write_shards(folder, name, records):
    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(np.array_split(records, SHARDS)):
        with bagz.Writer(str(folder / f"{name}-{number:05}-of-{SHARDS:05}.bagz")) as writer:
            for record in shard:
                writer.write(record.tobytes())


def main():
    parser = argparse.ArgumentParser(description="Packs Fashion-MNIST into BagZ shards.")
    parser.add_argument("output", type=Path, help="the folder for the shards")
    parser.add_argument("--input", type=Path, default=DEBIAN_FOLDER, help="the four .gz files")
    parser.add_argument("--limit", type=int, help="pack only this many records of each split")
    args = parser.parse_args()

    for name, prefix in [("train", "train"), ("test", "t10k")]:
        try:
            records = read_records(args.input, prefix)[: args.limit]
        except FileNotFoundError as error:
            sys.exit(
                f"{error.filename} is missing. Install the package dataset-fashion-mnist,"
                " or name the folder of the four .gz files with --input."
            )
        write_shards(args.output, name, records)
        print(f"{args.output / name}@{SHARDS}.bagz: {len(records)} records")


if __name__ == "__main__":
    main()
