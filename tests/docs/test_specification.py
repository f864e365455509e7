"""Computes fingerprints and placements from the words of the specification alone."""

import itertools
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import shardwire
from shardwire_server.config.placement import place


def numbers(*values):
    return b"".join((value % 2**64).to_bytes(8, "little") for value in values)


def framed(parts):
    encoded = [part.encode() if isinstance(part, str) else part for part in parts]
    return b"v1" + b"".join(numbers(len(part)) + part for part in encoded)


def H(*parts):
    return xxhash.xxh3_64_intdigest(framed(parts))


def F(*parts):
    return "v1-" + xxhash.xxh3_128_hexdigest(framed(parts))


def sample(path):
    data = path.read_bytes()
    if len(data) <= 44 << 10:
        return numbers(len(data)) + data
    middle = [data[len(data) * k // 4 :][:4096] for k in (1, 2, 3)]
    return b"".join([numbers(len(data)), data[: 16 << 10], *middle, data[-(16 << 10) :]])


def dataset(format, lengths, shards):
    return F(format, "concatenated", numbers(*lengths), numbers(*shards))


@pytest.fixture
def bag(tmp_path):
    path = tmp_path / "a.bag"
    path.write_bytes(random.Random(0).randbytes(100_000) + numbers(*range(10_000, 100_001, 10_000)))
    return path


def test_bagz(bag):
    assert shardwire.open(bag).fingerprint == dataset("bagz", [10], [H(sample(bag), "", "none")])


def test_pickles(tmp_path):
    path = tmp_path / "a.pkl"
    path.write_bytes(pickle.dumps(1) + pickle.dumps("two"))
    shard = H(sample(path), numbers(path.stat().st_size))
    assert shardwire.open(path).fingerprint == dataset("pickle", [2], [shard])


def test_objects(tmp_path):
    files = [[f"{number:03}", number % 3, ""] for number in range(300)]
    for key, size, _ in files:
        (tmp_path / key).write_bytes(b"x" * size)
    groups = [files[300 * k // 256 : 300 * (k + 1) // 256] for k in range(256)]
    shards = [H("objects", json.dumps(group)) for group in groups]
    expected = dataset("objects", map(len, groups), shards)
    assert shardwire.open(tmp_path, format="objects").fingerprint == expected


def test_tokens_and_their_windows(tmp_path):
    path = tmp_path / "a.npy"
    np.array([501, 502, 999, 503, 999, 504], "<u2").tofile(path)
    ends = xxhash.xxh3_64_intdigest(numbers(2, 3, 5, 6))
    shard = H(json.dumps([H(sample(path), ""), ends, "<u2", 999, None, None, 2]))
    source = shardwire.open(
        path, dtype="uint16", eos_token_id=999, max_document_length=2, long_doc_strategy="fragment"
    )
    assert source.fingerprint == dataset("tokens", [4], [shard])
    assert source.windows(3).fingerprint == F("windows", source.fingerprint, "3")


def test_tables(tmp_path):
    path = tmp_path / "year=2024" / "a.parquet"
    path.parent.mkdir()
    pq.write_table(pa.table({"a": [1, 2, 3]}), path)
    chosen = [["a", "year"], ["not", ["in", ["column", "a"], ["value", "2"], ["value", "7"]]]]
    shard = H(sample(path), json.dumps({"year": 2024}), json.dumps(chosen), "", "")
    source = shardwire.open(tmp_path, where="a NOT IN (2, 7)")
    assert source.fingerprint == dataset("parquet", [2], [shard])


def test_composed_sources(bag):
    source = shardwire.open(bag)
    parent = source.fingerprint
    assert source.map(len).fingerprint == parent
    assert source.select([3, 1]).fingerprint == F("select", parent, numbers(3, 1))
    assert source[8:2:-2].fingerprint == F("select", parent, b"runs" + numbers(-2, 8, 3))
    assert shardwire.concat([source, source]).fingerprint == F("concat", parent, parent)
    mixed = shardwire.mix([source, source], [6, 2], length=30, seed=5, start=[4, 0])
    assert mixed.fingerprint == F("mix-1/3/4,1/4/30/5/4,0", parent, parent)


@pytest.mark.parametrize(("shards", "servers", "replicas"), [(64, 7, 2), (3, 9, 1), (50, 12, 3)])
def test_placement(shards, servers, replicas):
    seeds = itertools.count()

    def draw(bound):
        return xxhash.xxh3_64_intdigest(b"train", next(seeds)) % bound

    held = [list(range(shards)) for _ in range(replicas)]
    lots = [draw(2**32) for _ in held]
    for new in range(replicas, servers):
        share, taken = (shards * replicas + draw(new + 1)) // (new + 1), []
        while len(taken) < min(share, max(map(len, held))):
            giver = min(range(new), key=lambda server: (-len(held[server]), lots[server]))
            while held[giver][at := draw(len(held[giver]))] in taken:
                pass
            taken.append(held[giver][at])
            held[giver][at] = held[giver][-1]
            held[giver].pop()
            lots[giver] = draw(2**32)
        held.append(taken)
        lots.append(draw(2**32))
    assert place("train", shards, servers, replicas) == held
