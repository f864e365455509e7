import io
import os
import random
import struct
import tarfile
from pathlib import Path

import bagz
import pytest
import zstandard

import shardwire
from shardwire import ConfigError, CorruptDataError
from support.shards import make_records, write_shards


def a_tar_file():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return file.getvalue()


@pytest.fixture
def bag(tmp_path):
    write_shards(tmp_path / "a.bag", make_records(20))
    return tmp_path / "a.bag"


@pytest.mark.parametrize(
    "content",
    [b"abc", b"text, and more text\n" * 50, random.Random(0).randbytes(4096), a_tar_file()],
    ids=["tiny", "text", "noise", "tar"],
)
def test_a_foreign_file_is_refused_when_it_is_opened(bag, content):
    bag.write_bytes(content)
    with pytest.raises(CorruptDataError, match=r"a\.bag is .* not a BagZ file"):
        shardwire.open(bag)


def test_a_file_cut_anywhere_near_its_index_is_refused(bag):
    whole = bag.stat().st_size
    for size in range(whole - 1, whole - 200, -1):
        os.truncate(bag, size)
        with pytest.raises(CorruptDataError, match=f"a.bag is {size:,} bytes"):
            shardwire.open(bag)


@pytest.mark.parametrize("limit", [0, 1 << 40, (1 << 64) - 1])
def test_damage_deep_in_an_index_fails_the_record_and_spares_the_rest(bag, limit):
    records = make_records(5000, largest=8)
    write_shards(bag, records)
    with bag.open("r+b") as file:
        file.seek(8 * 5000 + 8 * 2500)
        file.write(struct.pack("<Q", limit))
    source = shardwire.open(bag)
    with pytest.raises(CorruptDataError, match=r"Record 2500 of .*a\.bag .* damaged"):
        source[2500]
    assert source.get_batch([2499, 2502]) == [records[2499], records[2502]]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"layuot": "interleaved"}, "option 'layuot' .*did you mean 'layout'"),
        ({"fromat": "bagz"}, "did you mean 'format'"),
        ({"zzz": 1}, "choose from .*'compression', 'dictionary'"),
        ({"layout": "interleave"}, "for the option 'layout'; did you mean 'interleaved'"),
        ({"compression": True}, "value True for the option 'compression'"),
        ({"format": "bags"}, "format 'bags'; did you mean 'bagz'"),
        ({"dictionary": b"words"}, "must be a path, not b"),
        ({"dictionary": "gone.txt"}, "gone.txt does not exist"),
        ({"limits": "separate"}, "limits.a.bag does not exist"),
    ],
)
def test_a_wrong_option_is_named_with_the_nearest(bag, options, pattern):
    with pytest.raises(ConfigError, match=pattern):
        shardwire.open(bag, **options)


def test_a_plain_file_with_the_compressed_suffix_names_the_option(bag):
    renamed = bag.rename(bag.with_suffix(".bagz"))
    with pytest.raises(CorruptDataError, match="compression=none"):
        shardwire.open(renamed)[0]
    assert list(shardwire.open(renamed, compression="none")) == make_records(20)


def test_a_glob_over_separate_limits_takes_them_for_what_they_are(tmp_path):
    options = bagz.Writer.Options(limits_placement=bagz.LimitsPlacement.SEPARATE)
    for name in ("x", "y"):
        with bagz.Writer(str(tmp_path / f"{name}.bag"), options) as writer:
            writer.write(name.encode() * 100)
    assert list(shardwire.open(tmp_path / "*", limits="separate")) == [b"x" * 100, b"y" * 100]
    with pytest.raises(CorruptDataError, match="limits=separate"):
        shardwire.open(tmp_path / "*")
    os.truncate(tmp_path / "y.bag", 99)
    with pytest.raises(CorruptDataError, match=r"byte 100 of the 99 in .*y\.bag"):
        shardwire.open(tmp_path / "*", limits="separate")


def test_a_shard_that_is_only_named_like_limits_is_not_skipped(tmp_path):
    write_shards(tmp_path / "a.bag", [b"a"])
    write_shards(tmp_path / "limits.a.bag", [b"b"])
    assert list(shardwire.open(tmp_path)) == [b"a", b"b"]


def test_a_trained_dictionary_works_and_a_cut_one_is_named(bag, tmp_path):
    records = [b"record %d of a set that is much alike" % index for index in range(500)]
    trained = zstandard.train_dictionary(1024, records)
    write_shards(bag, list(map(zstandard.ZstdCompressor(dict_data=trained).compress, records)))
    words = tmp_path / "words"
    words.write_bytes(trained.as_bytes())
    assert list(shardwire.open(bag, compression="zstd", dictionary=words)) == records
    os.truncate(words, 20)
    with pytest.raises(CorruptDataError, match="words is damaged"):
        shardwire.open(bag, compression="zstd", dictionary=words)
    os.truncate(words, 1 << 36)
    with pytest.raises(ConfigError, match="limit is 32 MiB"):
        shardwire.open(bag, compression="zstd", dictionary=words)


@pytest.mark.parametrize(
    "lengths", [(3, 3, 3), (3, 2, 2), (1, 1, 0), (0, 0), (2, 3), (3, 2, 1), (3, 2, 3), (3, 1)]
)
def test_interleaving_agrees_with_the_real_reader(tmp_path, lengths):
    for shard, length in enumerate(lengths):
        records = [b"%d:%d" % (shard, index) for index in range(length)]
        write_shards(tmp_path / f"x-{shard:05}-of-{len(lengths):05}.bag", records)
    name = str(tmp_path / f"x@{len(lengths)}.bag")
    options = bagz.Reader.Options(sharding_layout=bagz.ShardingLayout.INTERLEAVED)
    try:
        expected = list(bagz.Reader(name, options))
    except ValueError:
        with pytest.raises(ConfigError, match="Interleaved shards must never grow"):
            shardwire.open(name, layout="interleaved")
    else:
        assert list(shardwire.open(name, layout="interleaved")) == expected


def test_a_file_that_is_replaced_or_deleted_still_gives_the_data_that_was_opened(bag, tmp_path):
    source = shardwire.open(bag)
    os.rename(write_shards(tmp_path / "new.bag", [b"new"]), bag)
    assert list(source) == make_records(20)
    bag.unlink()
    assert list(source) == make_records(20)


def test_a_preallocated_shard_is_refused_unless_allowed(tmp_path):
    (tmp_path / "a.bagz").write_bytes(bytes(4096))
    with pytest.raises(shardwire.CorruptDataError, match=r"a\.bagz .*zeros.*allow_partial"):
        shardwire.open(tmp_path / "a.bagz")
    with shardwire.open(tmp_path / "a.bagz", allow_partial=True) as source:
        assert (list(source), source.fingerprint) == (
            [b""] * 512,
            "v1-2e2c6894c5bf933445870a94e471a3b6",
        )


def test_a_small_file_of_zeros_is_refused_only_if_it_outnumbers_the_other_shards(tmp_path):
    write_shards(tmp_path / "a.bag", [b"some data"] * 20)
    write_shards(tmp_path / "b.bag", [b""] * 20)
    assert list(shardwire.open(tmp_path)) == [b"some data"] * 20 + [b""] * 20
    (tmp_path / "b.bag").write_bytes(bytes(336))
    with pytest.raises(shardwire.CorruptDataError, match=r"b\.bag .*zeros"):
        shardwire.open(tmp_path)


def test_a_table_that_seems_to_start_later_is_refused(tmp_path):
    path = Path(write_shards(tmp_path / "a.bagz", [b"a", b"b", b"c", b"d"]))
    whole = path.read_bytes()
    path.write_bytes(whole[:-8] + (len(whole) - 24).to_bytes(8, "little"))
    with pytest.raises(shardwire.CorruptDataError, match="starts earlier"):
        shardwire.open(path)
