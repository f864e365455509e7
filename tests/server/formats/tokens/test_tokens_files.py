"""How token files, masks, sidecars and mixes are found, checked and scanned."""

import gzip
import itertools
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError, CorruptDataError, DatasetChangedError
from shardwire_server.formats.tokens import runs, scan
from support.commands import succeeds

U16 = {"dtype": "uint16", "eos_token_id": 0}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, tokens, dtype="uint16"):
    np.asarray(tokens, dtype).tofile(path)
    return path


def write_sidecar(path, text, mtime=0):
    with gzip.GzipFile(path, "wb", mtime=mtime) as file:
        file.write(text.encode())


def ids(records):
    return [record["input_ids"].tolist() for record in records]


def offsets_by_definition(tokens, bos, longest, strategy):
    pairs = enumerate(itertools.pairwise(tokens), 1)
    cuts = [at for at, (one, following) in pairs if one == 0 and bos in (None, following)]
    for start, end in itertools.pairwise([0, *cuts, len(tokens)]):
        step = longest or len(tokens) + 1
        pieces = [(at, min(at + step, end)) for at in range(start, end, step)]
        yield from pieces if strategy == "fragment" else pieces[:1]


@settings(max_examples=200)
@given(
    tokens=st.lists(st.integers(0, 2), max_size=40),
    dtype=st.sampled_from(["uint8", "uint16", "int32"]),
    saved=st.booleans(),
    bos=st.sampled_from([None, 0, 1]),
    longest=st.none() | st.integers(1, 5),
    strategy=st.sampled_from(["truncate", "fragment"]),
    chunk_bytes=st.integers(1, 24),
    block=st.integers(1, 4),
)
def test_documents_do_not_depend_on_where_chunks_end(
    tmp_path_factory, tokens, dtype, saved, bos, longest, strategy, chunk_bytes, block
):
    path = tmp_path_factory.mktemp("scan") / "a.npy"
    np.save(path, np.array(tokens, dtype)) if saved else write(path, tokens, dtype)
    options = {"bos_token_id": bos, "max_document_length": longest, "long_doc_strategy": strategy}
    right = list(offsets_by_definition(tokens, bos, longest, strategy))
    with (
        mock.patch.multiple(scan, CHUNK_BYTES=chunk_bytes, BLOCK_ENDS=block),
        mock.patch.object(runs, "_BLOCK_PAIRS", block),
    ):
        source = shardwire.open(path, dtype=dtype, eos_token_id=0, **options)
        assert list(source.get_document_offsets()) == right
    assert ids(source.get_batch(range(len(source)))) == [tokens[a:b] for a, b in right]


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": 1},
        {"max_document_length": 1, "long_doc_strategy": "fragment"},
    ],
)
def test_a_scan_holds_far_less_than_its_index(options, tmp_path):
    count = 8 << 20  # an index of 64 MiB
    write("a.npy", np.ones(count), "uint8")
    tracemalloc.start()
    try:
        source = shardwire.open("a.npy", dtype="uint8", cache_dir=tmp_path, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(source) == count
    assert peak < 32 << 20


def test_a_file_is_scanned_once_until_it_changes():
    write("a.npy", [5, 0, 6, 0])
    with mock.patch(
        "shardwire_server.formats.tokens.scanned_ends", wraps=scan.scanned_ends
    ) as scans:
        shardwire.open("a.npy", **U16)
        shardwire.open("a.npy", max_document_length=1, **U16)
        assert scans.call_count == 1
    write("a.npy", [5, 6, 7, 8, 0])
    assert ids(shardwire.open("a.npy", **U16)) == [[5, 6, 7, 8, 0]]


def test_a_mask_that_is_rewritten_is_not_served():
    write("a.npy", [5, 0])
    source = shardwire.open("a.npy", label_mask_paths=write("m", [1, 1], bool), **U16)
    write("m", [0, 0, 0], bool)
    with pytest.raises(DatasetChangedError, match="/m was written to"):
        source[0]


@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [(256, "uint8"), (257, "uint16"), (65536, "uint16"), (65537, "uint32"), (2**32 + 1, "uint64")],
)
def test_vocab_size_chooses_the_smallest_type(vocab_size, dtype):
    write("a.npy", [vocab_size - 1, 0], dtype)
    [record] = shardwire.open("a.npy", vocab_size=vocab_size, eos_token_id=0)
    assert record["input_ids"].dtype == dtype
    assert record["input_ids"].tolist() == [vocab_size - 1, 0]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_header_gives_the_type_and_rows_are_joined(version):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, np.array([[-5, 0], [6, 7]], np.int64), version)
    np.save("b.npy", [])
    np.save("a.mask.npy", np.array([[2, 0], [0, 1]], np.uint8))
    np.save("b.mask.npy", [])
    source = shardwire.open("*.npy", eos_token_id=0, label_mask_paths="*.mask.npy")
    assert ids(source) == [[-5, 0], [6, 7]]
    assert source[0]["input_ids"].dtype == np.int64
    assert source[0]["label_mask"].tobytes() == b"\1\0"


@pytest.mark.parametrize(
    ("array", "sentence"),
    [
        (np.ones(2), "holds float64"),
        (np.ones(2, ">u2"), "little-endian"),
        (np.array([[1], None], object), "holds object"),
        (np.ones((2, 2), np.uint16, order="F"), "column by column"),
        (np.ones(2, np.uint32), "says uint32, but the option dtype is uint16"),
    ],
)
def test_a_saved_array_that_is_not_the_tokens_expected_is_refused(array, sentence):
    np.save("a.npy", array)
    with pytest.raises(ConfigError, match=sentence):
        shardwire.open("a.npy", **U16)


@pytest.mark.parametrize(
    ("kept", "sentence"), [(7, "damaged"), (40, "damaged"), (130, "cut short")]
)
def test_a_saved_array_that_was_cut_is_named(tmp_path, kept, sentence):
    np.save("a.npy", np.ones(4, np.uint16))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:kept])
    with pytest.raises(CorruptDataError, match=rf"a\.npy.*{sentence}"):
        shardwire.open("a.npy", **U16)


def test_files_of_different_types_are_named():
    np.save("a.npy", np.ones(2, np.uint16))
    np.save("b.npy", np.ones(2, np.uint32))
    with pytest.raises(ConfigError, match=r"a\.npy is uint16 and .*b\.npy is uint32"):
        shardwire.open("*.npy", eos_token_id=0)


def test_a_mask_of_another_length_is_named():
    write("a.npy", [5, 0])
    with pytest.raises(CorruptDataError, match=r"/m has 3 entries, but .*a\.npy has 2 tokens"):
        shardwire.open("a.npy", label_mask_paths=write("m", [1, 1, 1], bool), **U16)


def test_a_file_may_be_listed_with_two_masks():
    masks = [write("m", [1, 0], bool), write("n", [0, 1], bool)]
    source = shardwire.open([write("a.npy", [5, 0])] * 2, label_mask_paths=masks, **U16)
    assert [record["label_mask"].tolist() for record in source] == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"dtype": None}, "set the option dtype or vocab_size"),
        ({"dtype": "float32"}, "integer type"),
        ({"dtype": "unit16"}, "integer type"),
        ({"dtype": 16}, "integer type"),
        ({"check_tokens": "maybe"}, "true or false"),
        ({"eos_token_id": 100257}, "ends at 65,535, but eos_token_id is 100,257"),
        ({"eos_token_id": -1}, "integer from 0"),
        ({"bos_token_id": True}, "integer from 0"),
        ({"vocab_size": 70000}, "vocab_size is 69,999"),
        ({"max_document_length": 0}, "integer from 1"),
        ({"max_document_length": "2k"}, "integer from 1"),
        ({"max_document_length": 2.5}, "integer from 1"),
        ({"long_doc_strategy": "fragmnet"}, "did you mean 'fragment'"),
        ({"sidecar": "maybe"}, "true or false"),
        ({"sidecar": True}, r"a\.csv\.gz does not exist"),
        ({"label_mask_paths": 3}, "label_mask_paths"),
        ({"label_mask_paths": "m,n"}, "the paths name 1 and label_mask_paths names 2"),
        ({"label_mask_paths": "a.npy"}, "no token file"),
    ],
)
def test_a_wrong_option_is_named(options, sentence):
    with pytest.raises(ConfigError, match=sentence):
        shardwire.open(write("a.npy", [5, 0]), **U16 | options)


def test_a_large_file_without_eos_is_warned_about_at_every_opening(caplog):
    write("large.npy", np.ones(1 << 16))
    write("sound.npy", np.arange(1 << 16))
    write("small.npy", [1, 2])
    for _ in range(2):
        shardwire.open("*.npy", **U16)
    assert ["large.npy has no EOS (0)" in text for text in caplog.messages] == [True, True]


def test_a_glob_matches_dot_files_but_no_masks_sidecars_or_apple_doubles():
    for name, token in ((".a.npy", 5), ("b.npy", 6)):
        write(name, [token])
        write(f"{name}.mask", [1], bool)
    write_sidecar("b.csv.gz", "0,1")
    write("._b.npy", [7])
    write("._b.npy.mask", [1], bool)
    source = shardwire.open("*", format="tokens", label_mask_paths="*.mask", **U16)
    assert ids(source) == [[5], [6]]


def test_a_sidecar_needs_no_eos_and_obeys_the_length_limit():
    write_sidecar("a.csv.gz", '\ufeff0,3,"x,y"\r\n"3","4"\r\n\r\n')
    options = {"sidecar": True, "max_document_length": 2, "long_doc_strategy": "fragment"}
    source = shardwire.open(write("a.npy", [5, 6, 7, 8]), dtype="uint16", **options)
    assert ids(source) == [[5, 6], [7], [8]]


def test_a_sidecar_is_csv_whose_other_columns_may_hold_anything():
    with gzip.open("a.csv.gz", "wb") as file:
        file.write(b'0,1,"two\n1,2,lines"\r1,3,caf\xe9\r,,\r')
    assert ids(shardwire.open(write("a.npy", [5, 6, 7]), sidecar=True, **U16)) == [[5], [6, 7]]


def test_a_long_sidecar_is_read_whole():
    count = scan.BLOCK_ENDS + 5
    write_sidecar("a.csv.gz", "".join(f"{at},{at + 1}\n" for at in range(count)))
    source = shardwire.open(write("a.npy", np.ones(count)), sidecar=True, **U16)
    assert list(source.get_document_offsets()) == list(itertools.pairwise(range(count + 1)))


@pytest.mark.parametrize("text", ["0,1\nstart,end", "0,1\n1,9", "0,1\n2,3", "0,2\n1,3", "0,2\n2,1"])
def test_a_wrong_line_of_a_sidecar_is_named(text):
    write_sidecar("a.csv.gz", text)
    with pytest.raises(CorruptDataError, match=r"Line 2 of .*a\.csv\.gz"):
        shardwire.open(write("a.npy", [5, 6, 7]), sidecar=True, **U16)


@pytest.mark.parametrize("stored", [b"0,3\n", gzip.compress(b"0,3\n", mtime=0)[:-5]])
def test_a_sidecar_that_is_not_whole_gzip_is_named(tmp_path, stored):
    (tmp_path / "a.csv.gz").write_bytes(stored)
    with pytest.raises(CorruptDataError, match=r"a\.csv\.gz is not gzip, or is damaged"):
        shardwire.open(write("a.npy", [5, 6, 7]), sidecar=True, **U16)


@pytest.fixture
def open_mix(tmp_path):
    (tmp_path / "data/t").mkdir(parents=True)
    write("data/t/a.npy", [5, 0])
    write("data/t/b.npy", [6, 0])

    def open_mix(text, encoding="utf-8", **options):
        (tmp_path / "data/mix.txt").write_bytes(text.encode(encoding))
        options = {"format": "tokens", "tokenizer": "t", **U16, **options}
        return shardwire.open("data/mix.txt", **options)

    return open_mix


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_mix_may_be_saved_on_windows(open_mix, encoding):
    text = 'wéb, {TOKENIZER}\\b.npy \r\n# note, too\r\n,,\r\n"all","{TOKENIZER}/*.npy",\r\n'
    parts = open_mix(text, encoding).split_by_label()
    assert {label: ids(part) for label, part in parts.items()} == {
        "wéb": [[6, 0]],
        "all": [[5, 0], [6, 0]],
    }


def test_labels_stay_with_their_permuted_files(open_mix):
    source = open_mix("a,{TOKENIZER}/a.npy\nb,{TOKENIZER}/b.npy", source_permutation_seed=1)
    assert ids(source) == [[6, 0], [5, 0]]
    assert ids(source.split_by_label()["a"]) == [[5, 0]]


def test_a_snapshot_of_a_mix_keeps_its_labels_and_the_order_of_its_masks(open_mix):
    masks = [write("data/a.mask", [1, 0], bool), write("data/b.mask", [0, 1], bool)]
    options = {"format": "tokens", "tokenizer": "t", "source_permutation_seed": 1, **U16}
    source = open_mix("a,{TOKENIZER}/a.npy\nb,{TOKENIZER}/b.npy", label_mask_paths=masks, **options)
    flags = [f"--option={key}={value}" for key, value in options.items()]
    succeeds("snapshot", "data/mix.txt", *flags, "--option=label_mask_paths=data/*.mask", "-o", "s")
    frozen = shardwire.open("s")
    assert frozen.fingerprint == source.fingerprint
    assert ids(frozen.split_by_label()["a"]) == [[5, 0]]


@pytest.mark.parametrize(
    ("text", "options", "sentence"),
    [
        ("# nothing", {}, "lists no file"),
        ("\n{TOKENIZER}/a.npy", {}, "Line 2 .* must be label,path"),
        ("a,{TOKENIZER}/a.npy,0.5", {}, "Line 1 .* must be label,path"),
        ("a,{TOKENIZER}/a.npy", {"tokenizer": None}, "needs the option `tokenizer`"),
        ("a,{TOKENIZER}/a.npy", {"mix_base_dir": "other"}, r"other/t/a\.npy does not exist"),
    ],
)
def test_a_wrong_mix_is_named(open_mix, text, options, sentence):
    with pytest.raises(ConfigError, match=sentence):
        open_mix(text, **options)


def test_a_built_in_mix_names_the_library_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "olmo_core.data.mixes", None)
    with pytest.raises(ConfigError, match=r"pip install .\.\[olmo\]"):
        shardwire.open("dolma17", format="tokens", tokenizer="t", mix_base_dir=".", **U16)


def test_fingerprints_never_change_between_releases():
    source = shardwire.open(write("a.npy", [5, 6, 0, 7]), **U16)
    assert source.fingerprint == "v1-2b83f99deb66167f2cbef3d96fc4dbfa"
    assert source.windows(2).fingerprint == "v1-cbdbc596b8a1c6024d6711e0db0fd484"


def test_whatever_changes_records_changes_the_fingerprint():
    paths = [write("a.npy", [1, 5, 0, 1, 6, 0]), write("b.npy", [7, 0])]
    masks = [write("m", [1] * 6, bool), write("n", [1, 1], bool)]
    changes = [
        {},
        {"dtype": "int16"},
        {"eos_token_id": 5},
        {"bos_token_id": 1},
        {"max_document_length": 2},
        {"max_document_length": 1},
        {"max_document_length": 2, "long_doc_strategy": "fragment"},
        {"source_permutation_seed": 1},
        {"label_mask_paths": masks},
        {"label_mask_paths": [masks[0], write("o", [1, 0], bool)]},
    ]
    sources = [shardwire.open(paths, **U16 | change) for change in changes]
    sources += [*sources[0].split_by_source(), sources[0].windows(2), sources[0].windows(3)]
    assert len({source.fingerprint for source in sources}) == len(sources)


def test_a_fingerprint_follows_what_a_sidecar_says_and_not_when():
    def fingerprint(text, mtime):
        write_sidecar("a.csv.gz", text, mtime)
        return shardwire.open("a.npy", sidecar=True, **U16).fingerprint

    write("a.npy", [5, 6, 7])
    assert fingerprint("0,1\n1,3", 1) == fingerprint("0,1,x\n1,3", 2) != fingerprint("0,2\n2,3", 1)
