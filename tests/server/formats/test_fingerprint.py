"""Saved plan states hold fingerprints, so the values pinned here may never change."""

import hashlib
import itertools
import os
import shutil
import struct

import pytest
import xxhash

import shardwire

SMALL = [b"first", b"", b"third"]
LARGE = [hashlib.shake_128(b"%d" % index).digest(1000) for index in range(200)]
PINNED = {
    "empty": ("empty.bag", {}, "v1-e1818a68ffd2fad1b31b40b3f3777624"),
    "small": ("small.bag", {}, "v1-45941bfdf222af4c04358751759d51d5"),
    "sampled": ("large.bag", {}, "v1-385c245ca4fe37d18930c33c66c05f6f"),
    "two": ("small.bag,large.bag", {}, "v1-5b02013e56e1379586dc4aacbedf1b51"),
    "two, swapped": ("large.bag,small.bag", {}, "v1-90cf817475cd6806425e26cdede6c6a0"),
    "twice": ("small.bag,small.bag", {}, "v1-b508a5f80f42390b70114625a314fd0e"),
    "interleaved": (
        "small.bag,small.bag",
        {"layout": "interleaved"},
        "v1-cfb0e3726f1a1fc07c8a6041e75a1b97",
    ),
    "compressed": ("small.bag", {"compression": "zstd"}, "v1-891561927130a7d8701b26fc69630936"),
    "dictionary": (
        "small.bag",
        {"compression": "zstd", "dictionary": "words"},
        "v1-8f5b0ce5aeed4e3ea2894e56e60adc51",
    ),
    "separate": ("apart.bag", {"limits": "separate"}, "v1-0294b52b04fa6423e21dac2135deb5a2"),
}


def limits_of(records):
    return struct.pack(f"<{len(records)}Q", *itertools.accumulate(map(len, records)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Written by hand, so that no writer's or compressor's version can move the pins."""
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "empty.bag": b"",
        "small.bag": b"".join(SMALL) + limits_of(SMALL),
        "large.bag": b"".join(LARGE) + limits_of(LARGE),
        "apart.bag": b"".join(SMALL),
        "limits.apart.bag": limits_of(SMALL),
        "words": b"some words",
    }.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("case", PINNED)
def test_a_fingerprint_never_changes(case):
    paths, options, pinned = PINNED[case]
    assert shardwire.open(paths, **options).fingerprint == pinned


def test_order_and_options_each_make_another_fingerprint():
    found = {shardwire.open(paths, **options).fingerprint for paths, options, _ in PINNED.values()}
    assert len(found) == len(PINNED)


def test_a_fingerprint_ignores_folder_name_time_and_spelt_out_defaults(folder):
    (folder / "elsewhere").mkdir()
    copy = shutil.copy("large.bag", "elsewhere/other.bin")
    os.utime(copy, (0, 0))
    source = shardwire.open(copy, format="bagz", compression="none", layout="concatenated")
    assert source.fingerprint == PINNED["sampled"][2]


def test_a_fingerprint_is_what_the_manual_says(folder):
    def framed(*parts):
        return b"v1" + b"".join(struct.pack("<Q", len(part)) + part for part in parts)

    data = (folder / "large.bag").read_bytes()
    inner = [data[len(data) * quarter // 4 :][:4096] for quarter in (1, 2, 3)]
    sample = b"".join([struct.pack("<Q", len(data)), data[:16384], *inner, data[-16384:]])
    shard = xxhash.xxh3_64_intdigest(framed(sample, b"", b"none"))
    whole = framed(b"bagz", b"concatenated", struct.pack("<q", 200), struct.pack("<Q", shard))
    assert shardwire.open("large.bag").fingerprint == f"v1-{xxhash.xxh3_128_hexdigest(whole)}"
