import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire_server.formats.tokens import scan
from support.sample_cases import assert_case
from support.token_files import llmc_shard


def read(paths, **options):
    return [record["input_ids"].tolist() for record in shardwire.open(paths, **options)]


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "uint16"), ("llama3", "uint32")])
def test_tokens_are_those_of_llmcs_reader(samples, name, dtype):
    assert assert_case(samples, f"llmc_{name}")[0]["input_ids"].dtype == dtype


def test_a_folder_of_shards_opens_by_its_split(tmp_path):
    (tmp_path / "web_val_000000.bin").write_bytes(llmc_shard([9, 1]))
    (tmp_path / "web_train_000001.bin").write_bytes(llmc_shard([9, 2, 9, 3]))
    (tmp_path / "web_train_000002.bin").write_bytes(llmc_shard([4, 9]))
    with pytest.raises(ConfigError, match="splits train, val"):
        shardwire.open(tmp_path)
    assert read(tmp_path, split="train", bos_token_id=9) == [[9, 2], [9, 3], [4], [9]]
    assert read(tmp_path / "*val*", check_tokens=False) == [[9, 1]]


@pytest.mark.parametrize("size", [10, 500, 1026])
def test_a_cut_shard_is_named(tmp_path, size):
    (tmp_path / "a.bin").write_bytes(llmc_shard([1, 2, 3])[:size])
    with pytest.raises(CorruptDataError, match=rf"a\.bin is {size:,} bytes"):
        shardwire.open(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_a_bos_alone_starts_documents_across_chunks(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scan, "CHUNK_BYTES", 6)
    tokens = np.random.default_rng(seed).integers(1, 4, 40, np.uint16)
    np.save(tmp_path / "a.npy", tokens)
    pieces = np.split(tokens, np.flatnonzero(tokens == 1))
    assert read(tmp_path, bos_token_id=1) == [each.tolist() for each in pieces if len(each)]


def test_a_bos_that_never_occurs_is_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes(llmc_shard(range(1, 2000)))
    assert len(read(tmp_path, bos_token_id=1)) == 1
    with pytest.raises(ConfigError, match="no bos_token_id"):
        shardwire.open(tmp_path, bos_token_id=50256)


def test_an_index_that_counted_the_header_is_not_used_without_it(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(llmc_shard([9, 2, 9, 3]))
    assert len(read(path, bos_token_id=9, dtype="uint16", check_tokens=False)) == 3
    assert read(path, bos_token_id=9) == [[9, 2], [9, 3]]
