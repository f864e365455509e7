"""Objects and snapshots in a store."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

import shardwire
from shardwire import ConfigError, DatasetChangedError
from shardwire.cli.snapshot import snapshot
from support.shards import write_shards

ODD_KEYS = [
    *("a//b", "a/../b", "a/./b", "../up", "/rooted", "a.b", "a%20b", "a b", "a+b", "a%2Fb"),
    *("100%", "tab\there", " padded ", "q?x=1&y#z", "*", "[a]", "a,b", "t@2.bag"),
    *("back\\slash", "<&>\"'", "é", "e\u0301", "日本語/猫", "ك", "\uffee", "🐈", "long" * 200),
]
TREE = ["o/B", "o/a-b", "o/a/x.jpg", "o/a0.PNG", "o2/x", "p"]


def named(keys):
    return {key: key.encode() for key in keys}


def objects(store, paths, **options):
    return shardwire.open(paths, format="objects", timeout=30, **store.options, **options)


def served(store, paths, **settings):
    return shardwire.serve(
        {"o": {"paths": paths, "format": "objects", **store.options}}, **settings
    )


def freeze(store, paths, output, **options):
    pairs = [f"{key}={value}" for key, value in (store.options | options).items()]
    snapshot(paths, str(output), pairs)
    return output


def contents(source):
    return [(record.key, record.data) for record in source]


@pytest.fixture(scope="module", params=["moto", "seaweed"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def tree(store):
    return store.bucket(named(TREE) | {"o/": b"", "o/empty/": b""})


@pytest.fixture(scope="module")
def odd(moto):
    return moto.bucket(named(ODD_KEYS))


@pytest.fixture(scope="module")
def many(seaweed):
    keys = [f"k/{at:04}" for at in range(1010)]
    return seaweed.bucket(named(keys)), keys


@pytest.mark.parametrize("prefix", ["", "/", "/o", "/o/", "/o/a", "/p"])
def test_a_prefix_is_text_and_lists_in_byte_order_without_markers(store, tree, prefix):
    expected = [key for key in TREE if key.startswith(prefix[1:])]
    source = objects(store, f"s3://{tree}{prefix}")
    assert contents(source) == list(named(expected).items())
    assert source[0].bucket == tree


def test_a_list_keeps_its_order_and_repeats_across_buckets(store, tree):
    other = store.bucket({"p": b"other", "p.bak": b"", "nothing": b""})
    addresses = [f"{tree}/p", f"{other}/p", f"{tree}/o2/", f"{other}/nothing", f"{tree}/p"]
    source = objects(store, [f"s3://{address}" for address in addresses])
    assert [record.data for record in source] == [b"p", b"other", b"o2/x", b"", b"p"]
    assert source[1].bucket == other
    assert objects(store, [f"s3://{other}/p"]).keys() == ["p"]
    assert objects(store, f"s3://{other}/p").keys() == ["p", "p.bak"]


def test_a_missing_address_in_a_list_is_named(store, tree):
    with pytest.raises(ConfigError, match=f"no object s3://{tree}/o/a\\.$"):
        objects(store, [f"s3://{tree}/p", f"s3://{tree}/o/a"])


@pytest.mark.parametrize("prefix", ["absent", "o/empty/"])
def test_an_empty_listing_is_an_error_that_shows_the_prefix(store, tree, prefix):
    with pytest.raises(ConfigError, match=f"no object under s3://{tree}/{prefix}"):
        objects(store, f"s3://{tree}/{prefix}")


def test_a_prefix_leaves_out_what_a_folder_does_and_markers_of_folders(moto):
    clutter = named(["p/.git/config", "p/cat/._1", "p/cat_$folder$"]) | {"p/cat": b""}
    bucket = moto.bucket(clutter | {"p/cat/1": b"1", "p/empty": b""})
    assert objects(moto, f"s3://{bucket}/p/").keys() == ["p/cat/1", "p/empty"]
    assert objects(moto, f"s3://{bucket}/p/.git/").keys() == ["p/.git/config"]
    every = sorted([*clutter, "p/cat/1", "p/empty"])
    outright = objects(moto, [f"s3://{bucket}/{key}" for key in every])
    assert objects(moto, f"s3://{bucket}/p/", hidden=True).fingerprint == outright.fingerprint


@pytest.mark.parametrize(("name", "format"), [("d/", "objects"), ("d/*", None), ("d", None)])
def test_a_pickled_source_keeps_its_listing(moto, name, format):
    bucket = moto.bucket({"d/b.pkl": b"K\1."})
    source = shardwire.open(f"s3://{bucket}/{name}", format=format, **moto.options)
    moto.put(bucket, {"d/a.pkl": b"K\2."})
    assert list(pickle.loads(pickle.dumps(source))) == list(source)


@pytest.mark.parametrize(
    ("keys", "name", "message"),
    [
        (["t/_delta_log/0.json", "t/y=1/0.parquet"], "t/y=1/*", "t is a Delta Lake"),
        ([".hoodie/hoodie.properties", "a/b/0.parquet"], "a", "is a Hudi"),
        (["t/metadata/v1.metadata.json", "t/data/0.parquet"], "t", "t is an Iceberg"),
        (["t.parquet/_spark_metadata/0", "t.parquet/0.parquet"], "t.parquet", "Spark stream"),
        (["d/t-00000-of-00002.pkl"], "d", "missing: number 1"),
        (["d/train.pkl", "d/test.pkl"], "d/", "splits test, train"),
    ],
)
def test_a_store_refuses_the_sets_of_files_that_a_disk_does(moto, keys, name, message):
    with pytest.raises(ConfigError, match=message):
        shardwire.open(f"s3://{moto.bucket(named(keys))}/{name}", **moto.options)


def test_suffixes_choose_objects(store, tree):
    assert objects(store, f"s3://{tree}", suffixes=".jpg,.png").keys() == TREE[2:4]


def test_the_fingerprint_is_the_same_in_every_bucket_store_and_release(store, tree):
    assert objects(store, f"s3://{tree}").fingerprint == "v1-b85637a65d6cf0d376eeaee2002c42af"


def test_other_bytes_of_the_same_size_change_the_fingerprint(moto):
    one, other = (objects(moto, f"s3://{moto.bucket({'a': data})}") for data in (b"1", b"2"))
    assert one.fingerprint != other.fingerprint


def test_every_legal_key_is_listed_served_and_frozen(moto, odd, tmp_path):
    expected = list(named(sorted(ODD_KEYS, key=str.encode)).items())
    frozen = freeze(moto, [f"s3://{odd}/"], tmp_path / "snap", format="objects")
    assert contents(objects(moto, f"s3://{odd}/", cache_size=0)) == expected
    with served(moto, frozen) as server, shardwire.connect(server.endpoint) as source:
        assert contents(source) == expected
        assert source.keys() == [key for key, _ in expected]


def test_every_legal_key_is_an_address_and_a_prefix(moto, odd):
    source = objects(moto, [f"s3://{odd}/{key}" for key in ODD_KEYS], cache_size=0)
    assert contents(source) == list(named(ODD_KEYS).items())
    for key in ODD_KEYS:
        assert objects(moto, f"s3://{odd}/{key}").keys() == [key]


def test_a_listing_goes_past_its_first_page(seaweed, many):
    bucket, keys = many
    assert objects(seaweed, f"s3://{bucket}/k").keys() == keys
    assert objects(seaweed, [f"s3://{bucket}/{key}" for key in keys[::-1]]).keys() == keys[::-1]


def test_parts_divide_the_objects(seaweed, many):
    bucket, keys = many
    with (
        served(seaweed, f"s3://{bucket}/k/0", part="0/2") as first,
        served(seaweed, f"s3://{bucket}/k/0", part="1/2") as second,
        shardwire.connect([first.endpoint, second.endpoint]) as source,
    ):
        assert len(source.shard_map) == 256
        assert source.keys() == keys[:1000]
        assert contents(source[::10]) == list(named(keys[:1000:10]).items())
        with pytest.raises(shardwire.UnavailableError, match="objects-"):
            shardwire.connect(first.endpoint, timeout=0.2)


def test_keys_download_nothing_even_after_map(moto):
    bucket = moto.bucket(named("ab"))
    source = objects(moto, f"s3://{bucket}", cache_size=0)
    for key in "ab":  # so that a download would fail
        moto.client.delete_object(Bucket=bucket, Key=key)
    assert source.keys() == source.map(Image.open).keys() == ["a", "b"]
    with pytest.raises(DatasetChangedError, match="deleted"):
        source[0]


def test_pil_opens_an_object(moto):
    Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "PNG")
    images = objects(moto, f"s3://{moto.bucket({'a.png': file.getvalue()})}").map(Image.open)
    assert (images[0].size, images[0].getpixel((0, 0))) == ((3, 2), (255, 0, 0))


@pytest.mark.parametrize("parts", [(None, None), ("0/2", "1/2")], ids=["replicas", "parts"])
def test_servers_whose_listings_differ_point_to_snapshots(moto, parts):
    bucket = moto.bucket(named("abcd"))
    with served(moto, f"s3://{bucket}", part=parts[0]) as early:
        moto.put(bucket, {"a": b"A"})  # as many objects, and of the same sizes
        with (
            served(moto, f"s3://{bucket}", part=parts[1]) as late,
            pytest.raises(DatasetChangedError, match="shardwire snapshot"),
        ):
            shardwire.connect([early.endpoint, late.endpoint])


def test_a_snapshot_keeps_servers_and_checkpoints_valid_while_a_prefix_grows(moto, tmp_path):
    bucket = moto.bucket(named("bcd"))
    state = shardwire.Plan(objects(moto, f"s3://{bucket}"), batch_size=1).state(1)
    frozen = freeze(moto, [f"s3://{bucket}"], tmp_path / "snap", format="objects")
    with served(moto, f"s3://{bucket}") as early:
        moto.put(bucket, named("a"))
        with (
            served(moto, frozen) as late,
            shardwire.connect([early.endpoint, late.endpoint]) as source,
        ):
            assert contents(source) == list(named("bcd").items())
            assert len(shardwire.Plan(source, batch_size=1, state=state)) == 2


def test_an_object_overwritten_since_its_snapshot_is_an_error(store, tmp_path):
    bucket = store.bucket(named("ab"))
    frozen = freeze(store, [f"s3://{bucket}"], tmp_path / "snap", format="objects")
    store.put(bucket, {"a": b"A"})
    source = shardwire.open(frozen, **store.options)
    assert source[1].data == b"b"
    with pytest.raises(DatasetChangedError, match=f"{bucket}/a was overwritten"):
        source[0]


@pytest.mark.parametrize("suffix", [".bagz", ".pkl", ".npy"])
def test_a_snapshot_freezes_the_files_of_every_format(moto, tmp_path, suffix):
    def file(value):
        write_shards(tmp_path / "one.bagz", [bytes([value])])
        return {
            ".bagz": (tmp_path / "one.bagz").read_bytes(),
            ".pkl": pickle.dumps(value),
            ".npy": np.array([value, 0], "u2").tobytes(),
        }[suffix]

    options = moto.options | ({"dtype": "uint16", "eos_token_id": 0} if suffix == ".npy" else {})
    bucket = moto.bucket({f"d/{value}{suffix}": file(value) for value in (2, 3)})
    before = shardwire.open(f"s3://{bucket}/d/", **options)
    frozen = freeze(moto, [f"s3://{bucket}/d/*{suffix}"], tmp_path / "snap", **options)
    moto.put(bucket, {f"d/1{suffix}": file(1)})
    source = shardwire.open(frozen, endpoint_url=moto.endpoint)
    assert source.fingerprint == before.fingerprint
    assert list(map(repr, source)) == list(map(repr, before))
    moto.put(bucket, {f"d/2{suffix}": file(4)})
    with pytest.raises(DatasetChangedError, match="overwritten"):
        shardwire.open(frozen, cache_dir=tmp_path / "cache", **options)[0]


def test_a_snapshot_is_a_local_file_of_one_kind_of_place(moto, odd, tmp_path):
    (tmp_path / "local").touch()
    with pytest.raises(ConfigError, match="on a disk or in a store"):
        freeze(moto, [f"s3://{odd}/", str(tmp_path)], tmp_path / "snap", format="objects")
    with pytest.raises(ConfigError, match="local file"):
        freeze(moto, [f"s3://{odd}/"], f"s3://{odd}/snap", format="objects")
