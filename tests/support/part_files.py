"""Writes tars, MDS folders and image folders."""

import bz2
import gzip
import io
import json
import tarfile

import cramjam
import numpy as np
import xxhash
import zstandard

import shardwire

COMPRESSORS = {
    "zstd": zstandard.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "br": lambda data: bytes(cramjam.brotli.compress(data, 1)),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}


def tar_of(members, format=tarfile.PAX_FORMAT):
    """Each member is a name or a TarInfo, and its data."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def members_of(samples):
    return [
        (f"{sample['__key__']}.{extension}", data)
        for sample in samples
        for extension, data in sample.items()
        if extension != "__key__"
    ]


def write_mds(folder, columns, shards, compression=None, hashes=False):
    """`columns` has each one's name, encoding and fixed size. A sample is its values as bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    names, encodings, sizes = map(list, zip(*columns, strict=True))
    settings = {"column_encodings": encodings, "column_names": names, "column_sizes": sizes}
    settings |= {"compression": compression, "format": "mds", "version": 2}
    text, listed, paths = json.dumps(settings).encode(), [], []

    def encoded(values):
        varying = [len(value) for value, size in zip(values, sizes, strict=True) if size is None]
        return np.array(varying, "<u4").tobytes() + b"".join(values)

    def described(name, data):
        digests = {"xxh64": xxhash.xxh64_hexdigest(data)} if hashes else {}
        return {"basename": name, "bytes": len(data), "hashes": digests}

    for number, shard in enumerate(shards):
        samples, name = list(map(encoded, shard)), f"shard.{number:05}.mds"
        offsets = np.cumsum([4 * (len(samples) + 2) + len(text), *map(len, samples)])
        data = np.array([len(samples), *offsets], "<u4").tobytes() + text + b"".join(samples)
        entry = {**settings, "samples": len(samples), "raw_data": described(name, data)}
        if compression:
            name, data = f"{name}.{compression}", COMPRESSORS[compression](data)
        listed.append(entry | {"zip_data": described(name, data) if compression else None})
        paths.append(folder / name)
        paths[-1].write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"shards": listed, "version": 2}))
    return paths


def write_files(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def write_each_kind(folder):
    """Returns a source of parts, of MDS and of images, each with the records that it holds."""
    parts = [{"__key__": f"{n}", "bin": bytes(n)} for n in range(3)]
    (folder / "a.tar").write_bytes(tar_of(members_of(parts)))
    rows = [{"data": bytes(n), "id": np.uint64(n), "pair": [n, 7]} for n in range(3)]
    columns = [("data", "bytes", None), ("id", "uint64", 8), ("pair", "ndarray:uint8:2", 2)]
    write_mds(
        folder / "mds",
        columns,
        [[list(map(bytes, (r["data"], r["id"].data, r["pair"]))) for r in rows]],
    )
    names = ["a/1.jpg", "a/2.jpg", "b/1.jpg"]
    images = [{"image": name.encode(), "label": n // 2} for n, name in enumerate(names)]
    return [
        (shardwire.open(folder / "a.tar"), parts),
        (shardwire.open(folder / "mds"), rows),
        (shardwire.open(write_files(folder / "images", names), format="imagefolder"), images),
    ]


def by_column(records):
    """Gives each column as plain values, and text as bytes."""
    return {key: [plain(record[key]) for record in records] for key in records[0]}


def plain(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(plain, value))
    return value.encode() if isinstance(value, str) else value
