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
import zstandard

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
        ("a.json.gz a.jsonl", "two copies"),
    ],
)
def test_files_that_may_not_be_one_dataset_need_a_glob(names, said):
    write(names)
    with pytest.raises(ConfigError, match=said):
        shardwire.open(".")
    assert list(shardwire.open("**/*.json*")) == names.split()


@pytest.mark.parametrize(
    "names", ["a.jsonl.gz b.jsonl.xz", "a.json.gz b.json.xz", "a.tar b.tar.bz2", "a.tar b.txz"]
)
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


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.zst", "a.tfrecord.gz", "a.tar.gz", "a.tgz"])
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


def test_a_tar_beside_its_compressed_copy_is_refused():
    write("a.tar a.tgz")
    with pytest.raises(ConfigError, match="two copies"):
        shardwire.open(".")


@pytest.mark.parametrize("glob", ["out/*", "out/**", "out/**/*.json.gz", "o*/**"])
def test_a_glob_leaves_out_what_spark_left(glob):
    write("out/_a.json.gz out/b.json.gz out/_SUCCESS out/_committed_1 out/_temporary/0/b.json.gz")
    assert list(shardwire.open(glob)) == ["out/_a.json.gz", "out/b.json.gz"]
    assert len(shardwire.open("out/_temporary/**")) == len(shardwire.open("out/_t*/*/*")) == 1


@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_a_glob_reads_a_folder_that_is_named_like_its_files(ending):
    data = f"a.{ending} b.{ending}/k=1/part-0.{ending}"
    write(f"{data} b.{ending}/_SUCCESS b.{ending}/_temporary/0.{ending} c/d.{ending}")
    assert list(shardwire.open(f"*.{ending}", format="jsonl")) == data.split()


def test_unpacked_json_lines_are_read_beside_the_packed_ones():
    write("b.json part-0.json.gz part-1.json config.json", b=b"1\n2\n")
    write("info.json", info=b'{\n "rows": 4\n}\n')
    assert list(shardwire.open(".")) == [1, 2, "part-0.json.gz", "part-1.json"]
    write("part-0.json")
    with pytest.raises(ConfigError, match="two copies"):
        shardwire.open(".")


def test_lines_named_json_beside_jsonl_are_a_doubt():
    write("a.jsonl a.json")
    assert list(shardwire.open(".")) == ["a.jsonl"]
    write("log.json", log=b"1\n2\n")
    with pytest.raises(ConfigError, match=r"log\.json holds JSON Lines"):
        shardwire.open(".")


def test_tfrecords_are_found_under_all_their_names():
    write("train-0-of-2 train-1-of-2 notes-0-of-1", train_0_of_2=b"", train_1_of_2=TFRECORD)
    write("val.tfrecord", val=TFRECORD)
    Path("test.tfrecord.zst").write_bytes(zstandard.compress(TFRECORD))
    lengths = [len(shardwire.open(".", split=split)) for split in ("train", "val", "test", "all")]
    assert lengths == [1, 1, 1, 3]


def test_parquet_is_found_under_all_its_names_but_copies_are_not():
    write("README blobs/x")
    names = "000000_0 a.parquet b.parquet.gzip a.parquet.gz a.parquet.bak blobs/0a _metadata"
    for number, name in enumerate(names.split()):
        pq.write_table(pa.table({"n": [number]}), name)
    assert [row["n"] for row in shardwire.open(".")] == [0, 1, 2]
    assert list(shardwire.open("**/*.parquet")) == [{"n": 1}]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("y=1", r"such as part-0\.json, name them with a glob"),
        ("y=*", r"but folders do; .* as in .*/y=\*/\*\*"),
        ("y={1,2}/part-0.json", "braces hold only ranges"),
    ],
)
def test_a_path_that_finds_nothing_names_the_cause(path, said):
    write("y=1/part-0.json")
    with pytest.raises(ConfigError, match=said):
        shardwire.open(path, format="jsonl")
