"""Which files of a folder are its dataset."""

import gzip
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire import ConfigError
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.choice import choose_format
from shardwire_server.storage.listing import Listing

LLMC = np.array([20240520, 1], "<i4").tobytes()
TFRECORD = bytes(8) + bytes.fromhex("29039807d8ea82a2")  # of one empty record


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    monkeypatch.chdir(tmp_path / "set")


def write(names, **contents):
    """Writes each file with its own name as its one line, unless it has other content."""
    for name in names.split():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        line = contents.get(Path(name).stem.replace("-", "_"), f'"{name}"\n'.encode())
        Path(name).write_bytes(gzip.compress(line) if name.endswith(".gz") else line)


def chosen():
    return choose_format(Listing(spec_from_value({"paths": "."}))).name


@pytest.mark.parametrize(
    ("names", "format"),
    [
        ("a.bagz metadata.jsonl", "bagz"),
        ("a.bagz logs/run.jsonl old/a.parquet", "bagz"),
        ("a.parquet logs/run.jsonl", "parquet"),
        ("train.bagz train.jsonl.gz download.tar", "bagz"),
        ("a.carbondata expected.jsonl", "carbon"),
        ("train.jsonl converted/a.parquet", "parquet"),
        ("data/chunk-0/a.parquet meta/episodes.jsonl stats.arrow model/a.pkl", "parquet"),
        ("shard_0.tar manifest.jsonl", "webdataset"),
        ("README.md data/a.json.zst dataset_stats.parquet", "jsonl"),
        ("a.jsonl meta.pkl weights.bin _a.parquet", "jsonl"),
        ("a.bin a.idx a_10ns_doc_idx.npy", "megatron"),
        ("a.tar a.idx", "webdataset"),
        ("llmc.bin meta.pkl", "tokens"),
        ("meta.pkl", "pickle"),
    ],
)
def test_metadata_sources_and_subfolders_give_way_to_the_data(names, format):
    write(names, llmc=LLMC)
    assert chosen() == format


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl vocab.pkl",
        "train.jsonl embeddings.npy",
        "train.arrow labels.pkl",
        "raw/a.jsonl packed/a.bagz",
        "00000.tar 00000.parquet",
        "web.jsonl web_text_document.bin web_text_document.idx",
        "raw/a.jsonl tokens/a.bin tokens/a.idx",
        "a.jsonl llmc.bin",
        "a.jsonl a-0-of-1",
        "errors.jsonl metadata_0.parquet",
        "train.bin meta.pkl",
        "a.jsonl dataset_dict.json",
    ],
)
def test_a_doubt_between_formats_names_both(names):
    write(names, llmc=LLMC, a_0_of_1=TFRECORD, metadata_0=bytes(100_000))
    with pytest.raises(ConfigError, match="one format") as error:
        shardwire.open(".")
    assert all(name in str(error.value) for name in names.split()[:2])


def test_the_options_of_one_format_settle_a_doubt():
    write("a.jsonl")
    np.save("a.npy", np.array([5, 6, 0], np.uint16))
    [document] = shardwire.open(".", eos_token_id=0)
    assert document["input_ids"].tolist() == [5, 6, 0]


def test_the_option_settles_a_doubt():
    write("a.jsonl")
    pq.write_table(pa.table({"a": [7]}), "a.parquet")
    assert list(shardwire.open(".", format="jsonl")) == ["a.jsonl"]
    assert list(shardwire.open(".", format="parquet")) == [{"a": 7}]


@pytest.mark.parametrize(
    ("data", "others", "split"),
    [
        ("data/_a.jsonl data/b.json.gz", "README.md metadata.jsonl .git/a.jsonl", None),
        ("a.jsonl stats.jsonl", "manifest.jsonl _temporary/a.jsonl", None),
        ("train/chunk1/a.jsonl train/chunk10/a.jsonl", "test/chunk1/a.jsonl", "train"),
        ("c/1.0.0/lang=de/a.jsonl c/1.0.0/lang=en/a.jsonl", "", None),
    ],
)
def test_files_are_found_at_any_depth(data, others, split):
    write(f"{data} {others}")
    assert list(shardwire.open(".", split=split)) == data.split()


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("attributes/a.jsonl documents/a.jsonl", "different datasets"),
        ("c/1.0.0/a.jsonl c/2.0.0/a.jsonl", "different datasets"),
        ("v1/a.jsonl v2/a.jsonl", "different datasets"),
        ("data/a.jsonl sample.jsonl", "different datasets"),
        ("a.jsonl a.jsonl.gz", "two copies"),
    ],
)
def test_files_that_may_not_be_one_dataset_need_a_glob(names, said):
    write(names)
    with pytest.raises(ConfigError, match=said):
        shardwire.open(".")
    assert list(shardwire.open("**/*.json*")) == names.split()


@pytest.mark.parametrize("names", ["a.jsonl.gz b.jsonl.xz", "a.tar b.tar.bz2"])
def test_a_shard_with_an_unknown_compression_is_not_left_out(names):
    write(names)
    with pytest.raises(ConfigError, match=f"{names.split()[1]} is compressed"):
        shardwire.open(".")


def test_tfrecords_without_a_suffix_are_known_after_an_empty_shard():
    write("a-0-of-2 a-1-of-2", a_0_of_2=b"", a_1_of_2=TFRECORD)
    assert list(shardwire.open(".")) == list(shardwire.open("a-*")) == [b""]


def test_a_pickled_source_keeps_its_choice():
    write("data/a.jsonl data/metadata.jsonl")
    pickled = pickle.dumps(shardwire.open("."))
    shutil.copy("data/a.jsonl", "vocab.pkl")
    assert list(pickle.loads(pickled)) == ["data/a.jsonl"]


@pytest.mark.parametrize("suffix", ["tar", "arrow", "parquet", "tfrecord", "jsonl.zst", "bagz"])
def test_a_clone_without_its_large_files_says_so(suffix):
    Path(f"a.{suffix}").write_bytes(b"version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(shardwire.CorruptDataError, match=f"a.{suffix} is a Git LFS pointer"):
        shardwire.open(".")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.zst", "a.tfrecord.gz"])
def test_a_compressed_shard_of_no_bytes_is_a_failed_copy(name):
    Path(name).touch()
    with pytest.raises(shardwire.CorruptDataError, match=f"{name} has 0 bytes"):
        shardwire.open(".")
    assert len(shardwire.open(".", allow_partial=True)) == 0


@pytest.mark.parametrize("blocks", [1, 20, 128, 2048])
def test_a_tar_whose_end_is_still_zeros_is_an_unfinished_download(blocks):
    for number in range(3):
        Path(f"{number}.txt").write_bytes(b"x" * 700_000)
    subprocess.run(["tar", f"-b{blocks}", "-cf", "a.tar", "0.txt", "1.txt", "2.txt"], check=True)
    whole = Path("a.tar").read_bytes()
    assert len(shardwire.open("a.tar")) == 3
    for kept in 0, 1:
        Path(f"{kept}.tar").write_bytes(whole[: kept * 1000].ljust(len(whole), b"\0"))
        with pytest.raises(shardwire.CorruptDataError, match="only zeros from byte"):
            shardwire.open(f"{kept}.tar")
        assert len(shardwire.open(f"{kept}.tar", allow_partial=True)) == kept
