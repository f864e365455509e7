"""Lays out packs and buckets from the words of the specification alone, and pins the results."""

import numpy as np
import pytest
import xxhash

import shardwire
from docs.test_specification import F
from shardwire.order.feistel import Permutation
from support.token_files import write_megatron

L = 16
LENGTHS = [n * n * 7 % 41 if n % 3 else n % 5 for n in range(17_000)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Each token is its document's number."""
    documents = [[number] * length for number, length in enumerate(LENGTHS)]
    path = write_megatron(tmp_path_factory.mktemp("numbered") / "a", documents)
    return shardwire.open(path, check_tokens=False)


def index_at(position, length, seed, epoch, stream):
    return Permutation(length, seed, stream).take(np.asarray(position), epoch).tolist()


def packs_of(group, cut):
    """Takes (document, length) pairs, and returns each pack's tokens."""
    full = [[number] * L for number, length in group for _ in range(length // L)]
    waiting = {size: [n for n, length in group if length % L == size] for size in range(1, L)}
    packs = []
    while any(waiting.values()):
        packs.append(pack := [])
        while sizes := [size for size in range(1, min(L, L - len(pack) + 1)) if waiting[size]]:
            pack += [waiting[sizes[-1]].pop(0)] * sizes[-1]
    if cut:
        kept = sum(map(len, packs)) // L
        left = (token for pack in packs[kept:] for token in pack)
        packs = [pack + [next(left) for _ in range(L - len(pack))] for pack in packs[:kept]]
    return sorted(full + packs, key=lambda pack: pack[0])


def digest(lists):
    return xxhash.xxh3_64_hexdigest(repr(lists).encode())


@pytest.mark.parametrize(
    ("cut", "pinned"), [(False, "60a86c10581f9b21"), (True, "04dd9cb68f1f2ae2")]
)
def test_packs(source, cut, pinned):
    if cut:
        tokens = np.repeat(np.arange(len(LENGTHS)), LENGTHS)[: sum(LENGTHS) // L * L]
        parts = np.split(tokens, range(1024 * L, len(tokens), 1024 * L))
        groups = [np.transpose(np.unique(part, return_counts=True)).tolist() for part in parts]
    else:
        groups = [list(enumerate(LENGTHS))[at : at + 4096] for at in range(0, len(LENGTHS), 4096)]
    packs = source.packed(L, cut)
    found = [pack["input_ids"][pack["label_mask"]].tolist() for pack in packs]
    assert found == [pack for group in groups for pack in packs_of(group, cut)]
    assert digest(found) == pinned
    name = "pack-cut-1" if cut else "pack-whole-1"
    assert packs.fingerprint == F(f"{name}/16", source.fingerprint, "")


def test_buckets(tmp_path):
    n, seed = len(LENGTHS), 5
    (tmp_path / "a.jsonl").write_text("".join(f"{number:<99}\n" for number in range(n)))
    source = shardwire.open(tmp_path / "a.jsonl")
    run, u = n // source._view.division.blocks, min(20, 200 * n // sum(LENGTHS) + 1)
    runs, pool = index_at(range(n // run), n // run, seed, 0, "buckets-1"), 2**13 // u * u
    order = [first * run + at for first in runs for at in range(run)] + [*range(n - n % run, n)]
    expected = []
    for k, members in enumerate(map(sorted, [order[:pool], order[pool:]])):
        ties = index_at(range(len(members)), len(members), seed, k, "buckets-1/ties")
        buckets = []
        for _, _, member in sorted(zip([-LENGTHS[m] for m in members], ties, members, strict=True)):
            sizes = [LENGTHS[each] for each in (*(buckets or [[]])[-1], member)]
            cells = len(sizes) * sizes[0]
            tight = 20 * (cells - sum(sizes)) < max(cells, 1)
            if not (buckets and tight and cells <= 200 and len(sizes) <= 20):
                buckets.append([])
            buckets[-1].append(member)
        turns = index_at(range(len(buckets)), len(buckets), seed, k, "buckets-1/turns")
        expected += [buckets[turn] for turn in turns]
    found = source.bucketed(200, LENGTHS, seed, batch_size=20)
    assert list(found) == expected
    assert digest(expected) == "26be2ac35e72f266"
    given = xxhash.xxh3_128_hexdigest(np.array(LENGTHS, "<u4").tobytes())
    assert found.fingerprint == F(f"buckets-1/200/20/5/{run}", source.fingerprint, given)


def test_windows(source):
    assert source.windows(8, 4).fingerprint == F("windows", source.fingerprint, "8/4/0")
    assert source.windows(8, None, True).fingerprint == F("windows", source.fingerprint, "8/8/1")
