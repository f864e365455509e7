"""What formats do in a store, beyond the contract that all of them keep."""

import subprocess
import sys

import bagz
import pytest

import shardwire
from support.part_files import tar_of, write_mds
from support.shards import make_records
from support.store_proxy import Proxy
from support.uploads import copy, epoch, upload

RECORDS = make_records(400, 8, 16_000)


@pytest.fixture(scope="module")
def bags(seaweed, tmp_path_factory):
    return upload(seaweed, tmp_path_factory.mktemp("bags"), "bagz", RECORDS)


@pytest.mark.parametrize("sidecar", [False, True])
def test_masks_sidecars_and_windows_come_from_the_store(seaweed, sidecar, tmp_path):
    data = upload(seaweed, tmp_path, "tokens", RECORDS)
    local = data.local(sidecar=sidecar, label_mask_paths=f"{tmp_path}/mask-*.npy")
    masks = f"s3://{data.bucket}/mask-*.npy"
    remote = data.open(seaweed, tmp_path / "cache", sidecar=sidecar, label_mask_paths=masks)
    assert len(remote) == len(RECORDS) // (1 + sidecar)
    assert remote[0].keys() == {"input_ids", "label_mask"}
    assert remote.fingerprint == local.fingerprint
    assert epoch(remote) == epoch(local)
    assert epoch(remote.windows(5000)) == epoch(local.windows(5000))


def test_compressed_bags_with_separate_limits_and_an_empty_shard_are_read(seaweed, tmp_path):
    options = bagz.Writer.Options(limits_placement=bagz.LimitsPlacement.SEPARATE)
    for name, records in {"a": RECORDS[:50], "b": [], "c": [b"", b"last"]}.items():
        with bagz.Writer(str(tmp_path / f"{name}.bagz"), options) as writer:
            for record in records:
                writer.write(record)
    address = f"s3://{copy(seaweed, tmp_path)}/*.bagz"
    remote = shardwire.open(address, limits="separate", **seaweed.options)
    assert list(remote) == [*RECORDS[:50], b"", b"last"]
    assert remote.fingerprint == shardwire.open(tmp_path / "*.bagz", limits="separate").fingerprint


@pytest.mark.parametrize("format", ["bagz", "pickle"])
def test_opening_does_not_download_the_records(seaweed, format, tmp_path):
    records = make_records(8, 2 << 20, 2 << 20)
    data = upload(seaweed, tmp_path, format, records)
    with Proxy(seaweed) as proxy:
        source = data.open(proxy, tmp_path / "cache")
        assert proxy.fetched < 1 << 20
        assert source[5] == records[5]
        assert proxy.fetched < 5 << 20


def test_a_token_file_is_scanned_only_once(seaweed, tmp_path):
    data = upload(seaweed, tmp_path, "tokens", RECORDS)
    with Proxy(seaweed) as proxy:
        first = data.open(proxy, tmp_path / "cache", cache_size=0)
        scanned = proxy.fetched
        proxy.forget()
        assert data.open(proxy, tmp_path / "cache", cache_size=0).fingerprint == first.fingerprint
        assert proxy.fetched < scanned / 10


def test_a_program_and_its_forks_exit_in_silence(seaweed, bags, tmp_path):
    program = f"""
import os, sys, shardwire
source = shardwire.open({bags.address!r}, cache_size=0, timeout=5, **{seaweed.options!r})
first = source[0]
if not os.fork():
    sys.exit(source[0] != first)
assert os.wait()[1] == 0 and source[0] == first and source.stats()["retries"] == 0
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_endpoint_may_come_from_the_usual_variable(seaweed, bags, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed.endpoint)
    assert shardwire.open(bags.address)[7] == RECORDS[7]


def test_anonymous_access_needs_no_credentials(moto, monkeypatch):
    bucket = moto.bucket()
    moto.client.put_object(Bucket=bucket, Key="a.pkl", Body=b"K\x07.", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(shardwire.AuthError, match="anonymous=true"):
        shardwire.open(f"s3://{bucket}/a.pkl", **moto.options)
    assert list(shardwire.open(f"s3://{bucket}/a.pkl", anonymous=True, **moto.options)) == [7]


def test_a_tar_is_indexed_in_a_few_requests_and_only_once(seaweed, tmp_path):
    members = [(f"{number}.bin", record * 10) for number, record in enumerate(RECORDS)]
    address = f"s3://{seaweed.bucket({'a.tar': tar_of(members)})}/"
    with Proxy(seaweed) as proxy:
        options = {"cache_dir": tmp_path, "cache_size": 0, **proxy.options}
        shardwire.open(address, **options).close()
        assert len(proxy.requests) < len(members) / 5
        proxy.forget()
        source = shardwire.open(address, **options)
        assert proxy.fetched < 1 << 20
        assert source[77] == {"__key__": "77", "bin": members[77][1]}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_opening_mds_does_not_download_the_samples(seaweed, compression, tmp_path):
    write_mds(tmp_path, [("data", "bytes", None)], [list(zip(RECORDS))], compression)
    address = f"s3://{copy(seaweed, tmp_path)}"
    with Proxy(seaweed) as proxy:
        source = shardwire.open(address, cache_dir=tmp_path / "cache", **proxy.options)
        assert proxy.fetched < 200_000
        plan = shardwire.Plan(source, 50, shuffle="blocks")
        assert list(source.stream(plan)) == [[{"data": RECORDS[at]} for at in it] for it in plan]
