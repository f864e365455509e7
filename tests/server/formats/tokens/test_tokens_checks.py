"""Token files that contradict their options are refused, and sound ones never are."""

import bz2
import gzip
import io
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError, ShardwireError
from support.cluster import Node, endpoints, running

EOS = 50256
GPT2 = {"format": "tokens", "vocab_size": 50257, "eos_token_id": EOS}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(count=60_000, dtype="<u2", vocab_size=50257, eos=EOS, every=100):
    tokens = np.random.default_rng(0).integers(1, vocab_size - 1, count).astype(dtype)
    tokens[every - 1 :: every] = eos
    return tokens


def write(contents, path="a.npy"):
    Path(path).write_bytes(contents if isinstance(contents, bytes) else contents.tobytes())
    return path


def all_of(source):
    return source.get_token_range(0, source.num_tokens)["input_ids"]


def refused(sentence, path="a.npy", **options):
    """Returns the source that check_tokens=False gives."""
    with pytest.raises((ConfigError, CorruptDataError), match=sentence):
        shardwire.open(path, **options)
    return shardwire.open(path, check_tokens=False, **options)


@pytest.mark.parametrize("count", [8, 60_000])
@pytest.mark.parametrize(
    ("stored", "ids", "vocab_size", "eos"),
    [
        ("uint32", 50257, 50257, EOS),
        ("uint32", 50257, 50257, 0),
        ("uint64", 50257, 50257, EOS),
        ("uint64", 100278, 100278, 100257),
        ("uint16", 200, 200, 1),
        ("uint16", 50257, 100278, EOS),
        ("uint8", 256, 257, 1),
    ],
)
def test_a_width_that_vocab_size_gets_wrong_is_named(stored, ids, vocab_size, eos, count):
    write(tokens := text(count, stored, ids, eos, every=4))
    options = {"vocab_size": vocab_size, "eos_token_id": eos}
    assert all_of(refused(f"set dtype={stored}", **options)).tobytes() == tokens.tobytes()
    right = shardwire.open("a.npy", dtype=stored, eos_token_id=eos)
    assert all_of(right).tolist() == tokens.tolist()


def test_a_dtype_that_is_too_narrow_is_named():
    write(text(dtype="<u4", vocab_size=100278, eos=0))
    refused("set dtype=uint32", dtype="uint16", eos_token_id=0)


@pytest.mark.parametrize("wrong", [50300, -100])
def test_an_id_outside_the_vocabulary_is_named(wrong):
    tokens = text(dtype="<i4")
    tokens[-2] = wrong
    np.save("a.npy", tokens)
    refused(f"holds the id {wrong:,}, but vocab_size is 50,257", **GPT2)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (np.tile([1001, 5, 6, 1000], 900), {"vocab_size": 1000, "bos_token_id": 1001}),
        (np.r_[1001, text(vocab_size=999, eos=7), 1000], {"bos_token_id": 1001}),
        (text(vocab_size=6, eos=0, every=3), {"dtype": "uint16", "eos_token_id": 0}),
        (text(eos=0, every=2), {"dtype": "uint16", "eos_token_id": 0}),
        (np.pad(text(900, eos=1000).reshape(-1, 3), ((0, 0), (0, 509))), {}),
        (np.r_[0x8B1F, 8, text(eos=1000)], {}),
        (np.r_[np.zeros(5000), 1000, np.zeros(200_000)], {}),
        (np.arange(1, 900), {}),
    ],
    ids=["markers", "one document", "DNA", "one token", "padded", "like gzip", "zeros", "tiny"],
)
def test_unusual_but_sound_tokens_open_with_one_fingerprint(tokens, options):
    write(tokens.astype("<u2"))
    options = {"vocab_size": 50257, "eos_token_id": 1000} | options
    source = shardwire.open("a.npy", **options)
    assert all_of(source).tolist() == tokens.ravel().tolist()
    assert source.fingerprint == shardwire.open("a.npy", check_tokens=False, **options).fingerprint


def test_text_may_be_tokens_of_one_byte():
    source = shardwire.open(write(b'{"some": "text"}\n' * 100), vocab_size=256, eos_token_id=10)
    assert len(source) == 100


def saved(save):
    save(file := io.BytesIO(), text(200))
    return file.getvalue()


OTHERS = {
    "llm.c": np.r_[20240520, 2, 200, [0] * 253].astype("<i4").tobytes() + text(200).tobytes(),
    "Megatron": b"MMIDIDX\0\0\1" + bytes(24),
    "gzip": gzip.compress(text(200).tobytes()),
    "bzip2": bz2.compress(text(200).tobytes()),
    "xz": lzma.compress(text(200).tobytes()),
    "zip": saved(np.savez),
    "pickle": pickle.dumps({"vocab_size": 65}),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "holds text": json.dumps({"tokenizer": "gpt2", "tokens": 123456789}).encode(),
    "label mask": (text(200) > 9000).tobytes(),
    "an index": np.cumsum(text(200), dtype="<u8").tobytes(),
    "nothing but zeros": bytes(100_000),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_among_tokens_is_named(name):
    write(text(), "a.bin")
    write(stored := OTHERS[name] + b" " * (len(OTHERS[name]) % 2), "b.bin")
    assert all_of(refused(rf"b\.bin.*{name}", "*.bin", **GPT2)).tobytes().endswith(stored)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("megatron/web_text_document.*", "Megatron"),
        ("jsonl/single.jsonl.zst", "zstd"),
        ("webdataset/pax.tar", "tar"),
        ("arrow/plain.arrow", "Arrow"),
        ("arrow/hf_shuffled/*.arrow", "Arrow"),
    ],
)
def test_files_of_real_tools_are_named(samples, path, name):
    with pytest.raises(ConfigError, match=f"not a bare array of tokens: it is .*{name}"):
        shardwire.open(samples / "more" / path, format="tokens", dtype="uint16")


def test_the_header_of_np_save_is_read_under_any_name():
    source = shardwire.open(write(saved(np.save), "a.bin"), **GPT2)
    assert all_of(source).tolist() == text(200).tolist()


@pytest.mark.parametrize("options", [{"eos_token_id": 0}, {"bos_token_id": EOS}])
def test_markers_that_end_no_document_are_refused(options):
    write(text(2000))
    write(b"", "b.npy")
    assert len(refused("No document ends in the 2,000 tokens", "*.npy", **GPT2 | options)) == 1


def test_only_all_servers_together_show_that_an_eos_is_wrong():
    write(text(2000))
    write(text(2000, eos=7), "b.npy")
    datasets = {"right": {"paths": "*.npy", **GPT2}}
    datasets["wrong"] = datasets["right"] | {"eos_token_id": 0}
    with shardwire.serve(datasets, part="0/2") as one, shardwire.serve(datasets, part="1/2") as two:
        endpoints = [one.endpoint, two.endpoint]
        with shardwire.connect(endpoints, "right") as source:
            parts = pickle.loads(pickle.dumps(source.split_by_source()))
            assert list(map(len, parts)) == [20, 1]
        with pytest.raises(ConfigError, match="No document ends in the 4,000 tokens"):
            shardwire.connect(endpoints, "wrong")
    with pytest.raises(ShardwireError, match="No document ends"):
        shardwire.serve(datasets)


def test_without_an_eos_each_file_is_one_document():
    write(np.array([5, 0, 6], "<u2"))
    write(b"", "b.npy")
    write(np.array([7], "<u2"), "c.npy")
    source = shardwire.open("*.npy", dtype="uint16")
    assert [record["input_ids"].tolist() for record in source] == [[5, 0, 6], [7]]
    assert [record["input_ids"].tolist() for record in source.windows(2)] == [[5, 0], [6, 7]]


def test_a_flat_file_beyond_the_limit_of_a_document_has_windows():
    with open("a.npy", "wb") as file:
        file.write(text(1024).tobytes())
        file.seek(5 << 30)
        file.write(text(1024).tobytes())
    with running(Node("a.npy", "--option", "dtype=uint16")) as [server]:
        for source in shardwire.open("a.npy", dtype="uint16"), shardwire.connect(server.endpoint):
            with source, source.windows(1024).stream([[0, 5 << 19]]) as batches:
                assert [w["input_ids"].tolist() for w in next(batches)] == [text(1024).tolist()] * 2
                with pytest.raises(CorruptDataError, match="1 GiB; read it with windows"):
                    source[0]


def write_sidecar(ends):
    lines = "".join(f"{start},{end}\n" for start, end in zip([0, *ends], ends, strict=False))
    write(gzip.compress(lines.encode()), "a.csv.gz")


def test_a_sidecar_that_leaves_tokens_over_is_refused():
    write(text(300))
    write_sidecar([100])
    source = refused("covers 100 of its 300 tokens", sidecar=True, **GPT2)
    assert list(source.get_document_offsets()) == [(0, 100), (100, 300)]


def test_a_sidecar_must_agree_with_an_eos_that_is_given():
    write(text(3000))
    write_sidecar([*range(77, 3000, 100), 3000])
    unchecked = refused("Only 0 of the first 30 documents", sidecar=True, **GPT2)
    assert shardwire.open("a.npy", sidecar=True, dtype="u2").fingerprint == unchecked.fingerprint
    write_sidecar(range(100, 3001, 100))
    pieces = {"max_document_length": 5, "long_doc_strategy": "fragment"}
    assert len(shardwire.open("a.npy", sidecar=True, **GPT2)) == 30
    assert len(shardwire.open("a.npy", sidecar=True, **pieces, **GPT2)) == 600


def write_masked(token_name, mask_name, numbers=(1, 2, 10)):
    """Each file is its number and then zeros, and its mask is true at that place."""
    for number in numbers:
        for name in (token_name, mask_name):
            Path(name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        write(np.r_[number, [0] * 11].astype("<u2"), token_name.format(number))
        write(np.arange(12) == number, mask_name.format(number))


def pairs(source):
    return [(record["input_ids"][0], record["label_mask"].argmax()) for record in source]


@pytest.mark.parametrize(
    ("token_name", "mask_name", "masks"),
    [
        ("t/part-{}.npy", "t/part-{}_mask.npy", "t/*_mask.npy"),
        ("t/ids_{}.npy", "v2/labels_{:03}.npy", "v2"),
        ("t/{0}/ids/{0}.npy", "m/{0:02}/masks/{0}.bin", "m/**/*.bin"),
    ],
)
def test_masks_that_sort_otherwise_are_paired_by_name(token_name, mask_name, masks):
    write_masked(token_name, mask_name)
    options = {"paths": "t/**/*.npy", "label_mask_paths": masks, "dtype": "uint16"}
    assert pairs(shardwire.open(**options)) == [(1, 1), (10, 10), (2, 2)]
    assert pairs(shardwire.open(**options, check_tokens=False)) != [(1, 1), (10, 10), (2, 2)]


def test_a_file_that_is_listed_with_two_masks_keeps_each_in_a_cluster():
    write_masked("{}.npy", "{}.mask", (1, 2))
    options = "--option", "dtype=uint16", "--option", "label_mask_paths=1.mask,2.mask"
    with running(*(Node("1.npy,1.npy", *options, "--part", f"{at}/2") for at in (0, 1))) as nodes:
        assert pairs(shardwire.connect(endpoints(nodes))) == [(1, 1), (1, 2)]


def test_masks_whose_names_contradict_their_places_are_refused():
    write_masked("{}.npy", "{}.mask", range(1, 5))
    sentence = r"/2\.mask is the mask of .*/1\.npy, but by its name it is that of .*/2\.npy"
    for masks in ("2.mask,1.mask,3.mask", "2.mask,3.mask,4.mask"):
        source = refused(sentence, "1.npy,2.npy,3.npy", label_mask_paths=masks, dtype="uint16")
        assert pairs(source)[0] == (1, 2)


def test_unchecked_files_keep_the_fingerprints_of_the_first_release():
    write(np.r_[20240520, 1, 2000, [0] * 253, 1:1001].astype("<i4"))
    write_sidecar([100])
    write_masked("t/{}.npy", "t/{}_mask.bin")
    options = {"vocab_size": 50257, "eos_token_id": EOS, "check_tokens": False}
    sources = [
        shardwire.open("a.npy", **options),
        shardwire.open("a.npy", sidecar=True, **options),
        shardwire.open("t/*.npy", label_mask_paths="t/*.bin", **options),
    ]
    assert [source.fingerprint for source in sources] == [
        "v1-80298e9335cfcad791bb7f6dcb4e5bdc",
        "v1-573895d4de4a3afd732586693499fa38",
        "v1-72b71754efb487d76a350547d33da10b",
    ]


def zipf(vocab_size, count=60_000):
    """Ids as frequent as the words of a text, the commonest first."""
    return (vocab_size ** np.random.default_rng(0).random(count)).astype(np.int64)


def letters(alphabet, count=60_000):
    return np.random.default_rng(0).choice(list(alphabet), count)


NARROW = {
    "uniform": text(),
    "words": zipf(50257),
    "words of a full vocabulary": zipf(65536),
    "characters": letters(range(65)),
    "DNA": letters(range(4)),
    "padded": np.pad(zipf(50257, 3000).reshape(-1, 30), ((0, 0), (0, 482))),
    "a zero after each EOS": np.c_[
        zipf(50257).reshape(-1, 100), np.full(600, EOS), np.zeros(600, int)
    ],
    "two codebooks in turn": letters(range(1024)) + np.tile([0, 1024], 30_000),
    "tiny": np.array([464, 3290, 318, 922, 13, EOS]),
}


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "uint32"},
        {"dtype": "int32"},
        {"dtype": "uint32", "eos_token_id": EOS},
        {"dtype": "uint32", "vocab_size": 100278},
        {"vocab_size": 100278},
        {"vocab_size": 262144, "eos_token_id": 1},
    ],
    ids=str,
)
def test_uint16_tokens_are_not_served_as_uint32(name, options):
    write(tokens := NARROW[name].astype("<u2").ravel())
    assert all_of(refused("set dtype=uint16", **options)).tobytes() == tokens.tobytes()
    assert all_of(shardwire.open("a.npy", dtype="uint16")).tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("tokens", "stored", "options"),
    [
        (zipf(50257), "uint16", {"vocab_size": 1 << 32}),
        (zipf(50257), "uint16", {"dtype": "int64"}),
        (zipf(128256), "uint32", {"dtype": "uint64"}),
        (letters(range(65)), "uint8", {"vocab_size": 50257}),
        (letters("aeinrst äö".encode()), "uint8", {"dtype": "uint16"}),
        (letters(range(65)), "uint8", {"dtype": "uint32"}),
    ],
)
def test_no_narrow_tokens_are_served_as_wide_ones(tokens, stored, options):
    write(tokens.astype(stored))
    refused(f"set dtype={stored}", **options)


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        (zipf(65536), "uint16"),
        (letters(range(65536)), "uint16"),
        (np.arange(60_000), "uint16"),
        (zipf(262144), "uint32"),
        (zipf(262144, 12), "uint32"),
        (np.r_[zipf(50257), -100, -1], "int32"),
        (np.r_[zipf(50257), (1 << 32) - 1], "uint32"),
        (np.arange(3_000_000), "uint32"),
        (zipf(50_000_000), "uint32"),
        (np.random.default_rng(0).integers(1 << 32, size=5000), "uint32"),
        (np.random.default_rng(0).integers(1 << 63, size=5000), "int64"),
    ],
)
def test_ids_that_need_their_width_are_served(tokens, dtype):
    write(tokens.astype(dtype))
    assert np.array_equal(all_of(shardwire.open("a.npy", dtype=dtype)), tokens)
