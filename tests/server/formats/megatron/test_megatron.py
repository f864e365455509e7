import itertools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.cli import app
from shardwire_server.formats.megatron import index
from support.sample_cases import assert_case
from support.token_files import write_megatron

DOCUMENTS = [[5, 6, 7], [], [8], [9, 10, 11, 12, 13]]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("d")


def read(paths, **options):
    source = shardwire.open(paths, **options) if isinstance(paths, str | list) else paths
    return [record["input_ids"].tolist() for record in source]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("uint16", "uint16"), ("uint16_by_prefix", "uint16"), ("int32_sentences", "int32")],
)
def test_documents_are_those_of_megatrons_reader(samples, name, dtype):
    assert assert_case(samples, f"megatron_{name}")[0]["input_ids"].dtype == dtype


@pytest.mark.parametrize(
    "paths",
    ["d", "d/", "d/*", "d/*.bin", "d/*.idx", "d/w.v1", "d/w.v1@2", "d/w.v1@*.bin", "d/*-of-00002"],
)
def test_numbered_pairs_open_by_any_name_and_only_whole(paths):
    write_megatron("d/w.v1-00000-of-00002", DOCUMENTS[:1])
    last = write_megatron("d/w.v1-00001-of-00002", DOCUMENTS[1:])
    Path("d/._w.v1-00000-of-00002.idx").write_bytes(b"\0\5\x16\7")
    assert read(paths) == read(pickle.loads(pickle.dumps(shardwire.open(paths)))) == DOCUMENTS
    for lost in last, last.with_suffix(".idx"):
        lost.unlink()
        with pytest.raises(ConfigError, match=r"00001-of|missing: number 1"):
            shardwire.open(paths)


def test_a_pair_counts_once_unless_it_is_named_twice():
    write_megatron("a", DOCUMENTS)
    assert read(["a.bin", "a.idx"]) == DOCUMENTS
    assert read(["a", "a"]) == read("a.bin,a.bin") == DOCUMENTS * 2


def test_a_bin_without_its_index_says_what_it_lacks():
    write_megatron("a", DOCUMENTS).with_suffix(".idx").unlink()
    for path in "a", "a.bin":
        with pytest.raises(ConfigError, match=r"a\.bin has neither Megatron's \.idx"):
            shardwire.open(path)


def test_a_snapshot_opens_the_same_documents():
    write_megatron("d/a", DOCUMENTS)
    assert CliRunner().invoke(app, ["snapshot", "d/a", "--output", "s"]).exit_code == 0
    assert shardwire.open("s").fingerprint == shardwire.open("d").fingerprint


def test_upper_case_suffixes_change_nothing():
    write_megatron("a", DOCUMENTS).rename("d/A.BIN")
    os.rename("a.idx", "d/A.IDX")
    assert read("d") == read("d/A") == read("d/A.BIN") == DOCUMENTS


def test_splits_are_kept_apart():
    write_megatron("d/c4_train_text_document", DOCUMENTS[:1])
    write_megatron("d/c4_val_text_document", DOCUMENTS[1:])
    with pytest.raises(ConfigError, match="splits train, val"):
        shardwire.open("d/*.idx")
    assert read("d", split="validation") == DOCUMENTS[1:]


def test_all_of_a_token_source_works():
    write_megatron("d/a", DOCUMENTS, modes=True)
    write_megatron("d/b", [[1, 2]])
    source = shardwire.open("d", vocab_size=14)
    assert source.num_tokens == 11
    assert list(source.get_document_offsets()) == [(0, 3), (3, 3), (3, 4), (4, 9), (9, 11)]
    assert read(source.windows(5)) == [[5, 6, 7, 8, 9], [10, 11, 12, 13, 1]]
    assert source.split_by_source()[1].fingerprint == shardwire.open("d/b").fingerprint
    assert read("d/a", max_document_length=2) == [[5, 6], [], [8], [9, 10]]
    pieces = read("d/a", max_document_length=3, long_doc_strategy="fragment")
    assert pieces == [[5, 6, 7], [], [8], [9, 10, 11], [12, 13]]
    Path("mix.txt").write_text("web,{TOKENIZER}/a\ncode,{TOKENIZER}/b\n")
    mixed = shardwire.open("mix.txt", format="megatron", tokenizer="d")
    assert read(mixed.split_by_label()["code"]) == [[1, 2]]


@pytest.mark.parametrize("seed", range(10))
def test_sequences_join_into_documents_across_blocks(seed, monkeypatch):
    monkeypatch.setattr(index, "_BLOCK", 3)
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(1, 99, rng.integers(4)).tolist() for _ in range(rng.integers(20))]
    edges = [0, *sorted(rng.integers(0, len(sequences) + 1, rng.integers(12))), len(sequences)]
    write_megatron("a", sequences, edges, "int32")
    joined = [list(itertools.chain(*sequences[a:b])) for a, b in itertools.pairwise(edges)]
    assert read("a") == joined


def test_sequences_are_the_records_if_no_document_was_ended():
    write_megatron("a", DOCUMENTS, edges=[0])
    assert read("a") == DOCUMENTS


def test_a_change_to_any_byte_of_an_index_is_named():
    write_megatron("a", DOCUMENTS)
    whole = Path("a.idx").read_bytes()
    for at in range(len(whole)):
        Path("a.idx").write_bytes(whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :])
        with pytest.raises(CorruptDataError, match=r"a\.idx"):
            shardwire.open("a")
    for size in 0, 20, 50, len(whole) - 8:
        Path("a.idx").write_bytes(whole[:size])
        with pytest.raises(CorruptDataError, match=r"a\.idx"):
            shardwire.open("a")


@pytest.mark.parametrize(
    ("dtype", "options", "sentence"),
    [
        ("float32", {}, "tokens are integers"),
        ("int32", {"dtype": "uint16"}, "says int32"),
        ("int32", {"vocab_size": 10}, "holds the id 10"),
        ("int32", {"eos_token_id": 7}, "says where documents end"),
    ],
)
def test_contradictions_are_refused(dtype, options, sentence):
    write_megatron("a", DOCUMENTS, dtype=dtype)
    with pytest.raises(ConfigError, match=sentence):
        shardwire.open("a", **options)


def test_reopening_does_not_scan(monkeypatch):
    write_megatron("a", DOCUMENTS)
    shardwire.open("a")
    monkeypatch.delattr(index.Index, "document_ends")
    assert read("a") == DOCUMENTS
