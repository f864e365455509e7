"""Ranges, offsets and windows across files and servers, and tokens on the command line."""

import pickle
import struct
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwire
from shardwire import ConfigError
from support.cluster import Node, endpoints, running
from support.commands import run, succeeds
from support.wire import Wire

# With masks a token is 5 bytes, so the files hold over 16 MiB. Short ones make a run cross many.
SIZES = [1000, 0, 3, 1, 0, 3_600_000, 7, 2, 500_000, 0]
TOTAL = sum(SIZES)
OPTIONS = {"dtype": "uint32", "eos_token_id": 0}


@pytest.fixture(scope="module")
def whole():
    random = np.random.default_rng(0)
    tokens = random.integers(0, 1 << 17, TOTAL, np.uint32)
    tokens[random.random(TOTAL) < 0.04] = 0
    return {"input_ids": tokens, "label_mask": random.random(TOTAL) < 0.5}


@pytest.fixture(scope="module")
def spec(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    for key, suffix in (("input_ids", "npy"), ("label_mask", "mask")):
        for number, piece in enumerate(np.split(whole[key], np.cumsum(SIZES)[:-1])):
            piece.tofile(folder / f"{number}.{suffix}")
    return {"paths": f"{folder}/*.npy", "label_mask_paths": f"{folder}/*.mask", **OPTIONS}


@pytest.fixture(scope="module", params=["local", "cluster"])
def tokens(request, spec):
    if request.param == "local":
        yield shardwire.open(**spec)
        return
    arguments = [f"train={spec['paths']}", *as_flags(spec)]
    with running(*(Node(*arguments, "--part", f"{at}/2") for at in range(2))) as nodes:
        yield shardwire.connect(endpoints(nodes), timeout=30)


def as_flags(options):
    return [f"--option={key}={value}" for key, value in options.items() if key != "paths"]


def holds(record, whole, start, end):
    return record.keys() == whole.keys() and all(
        array.dtype == whole[key].dtype and np.array_equal(array, whole[key][start:end])
        for key, array in record.items()
    )


@settings(max_examples=40)
@given(
    border=st.sampled_from([1000, 1004, 3_601_004]), back=st.integers(0, 9), size=st.integers(1, 20)
)
def test_a_range_crosses_files(tokens, whole, border, back, size):
    start = border - back
    assert holds(tokens.get_token_range(start, start + size), whole, start, start + size)


def test_a_range_may_be_larger_than_a_message(tokens, whole):
    assert holds(tokens.get_token_range(np.uint64(1), -1), whole, 1, -1)


@pytest.mark.parametrize("length", [1, 3, 501, 2048, 1_000_003, 3_500_000, TOTAL, TOTAL + 1])
def test_windows_drop_only_the_last_remainder(tokens, whole, length):
    windows = tokens.windows(length)
    assert len(windows) == TOTAL // length
    near = {(border + step) // length for border in np.cumsum(SIZES) for step in (-1, 0, 1)}
    indices = sorted((index for index in {0, *near} if index < len(windows)), reverse=True)
    for index, record in zip(indices, windows.get_batch(indices), strict=True):
        assert holds(record, whole, index * length, (index + 1) * length)


@pytest.mark.parametrize("max_bytes", [1, 5 * 502, 5 * 502 * 3 + 9])
def test_a_read_of_windows_keeps_to_its_budget(tokens, whole, max_bytes):
    indices = np.array([1, 7173, 2, 0, 1, 8000])  # the first two cross several files
    read = tokens.windows(502)._view.read(indices, max_bytes, threading.Event())
    assert 0 < read.size == 5 * 502 * len(read.values) <= max(max_bytes, 5 * 502)
    for index, record in zip(indices, read.values[:], strict=False):
        assert holds(record, whole, index * 502, (index + 1) * 502)


def test_windows_plan_prefetch_and_mix(tokens, whole):
    windows = tokens.windows(2048)
    plan = shardwire.Plan(windows, batch_size=64, seed=1)
    with windows.stream(plan, max_bytes=1 << 20) as batches:
        for indices, batch in zip(plan, batches, strict=True):
            for index, record in zip(indices, batch, strict=True):
                assert holds(record, whole, index * 2048, (index + 1) * 2048)
    mixed = shardwire.mix([windows, tokens.windows(5)], weights=[3, 1], length=8)
    assert sorted(len(record["input_ids"]) for record in mixed) == [5] * 2 + [2048] * 6


def test_offsets_are_streamed_and_give_each_document(tokens, whole):
    stream, before = tokens.get_document_offsets(), tokens.stats()["bytes"]
    offsets = [next(stream)]
    assert tokens.stats()["bytes"] - before < 16 * len(tokens) / 2
    offsets += stream
    ends = np.union1d(np.flatnonzero(whole["input_ids"] == 0) + 1, np.cumsum(SIZES)).tolist()
    assert offsets == list(zip([0, *ends], ends, strict=False))
    indices = range(0, len(tokens), 997)
    for index, record in zip(indices, tokens.get_batch(indices), strict=True):
        assert holds(record, whole, *offsets[index])


def test_a_record_is_writable_and_holds_only_its_own_memory(tokens):
    for source in (tokens, tokens.windows(7)):
        first, twin, *_ = source.get_batch([0, 0, *range(50)])
        for key, array in first.items():
            assert array.flags.aligned
            owner = array if array.base is None else array.base
            assert memoryview(memoryview(owner).obj).nbytes == array.nbytes
            array[:] = ~array
            assert (array != twin[key]).all()


@pytest.mark.parametrize("length", [3, 2048, 20_000])
def test_a_window_without_a_mask_holds_only_a_small_block(spec, whole, length):
    windows = shardwire.open(spec["paths"], **OPTIONS).windows(length)
    plan = np.array_split(np.arange(100, 170), 9)
    with windows.stream(plan) as batches:
        arrays = [record["input_ids"] for batch in batches for record in batch]
    for index, array in enumerate(arrays, 100):
        assert np.array_equal(array, whole["input_ids"][index * length : (index + 1) * length])
        array[:] = 0
        while isinstance(array.base, np.ndarray):
            array = array.base
        assert len(memoryview(array.base).obj) <= max(64 << 10, 4 * length)


def test_parts_and_windows_pickle(tokens, whole):
    part = pickle.loads(pickle.dumps(tokens.split_by_source(6)[1]))
    start = sum(SIZES[:6])
    assert part.num_tokens == TOTAL - start
    assert holds(pickle.loads(pickle.dumps(part.windows(10)))[0], whole, start, start + 10)
    assert holds(part.split_by_source()[1][0], whole, start + 7, start + 9)


def test_a_mapped_source_offers_no_way_around_its_function(tokens):
    mapped = tokens.map(len)
    assert (mapped[0], mapped.fingerprint) == (2, tokens.fingerprint)
    assert not hasattr(mapped, "windows")


def test_wrong_arguments_are_named(tokens):
    for wrong in (0, -1, 2.0, "8", True):
        with pytest.raises(ConfigError, match=r"length must be (an integer|at least 1)"):
            tokens.windows(wrong)
    with pytest.raises(ConfigError, match="group_size"):
        tokens.split_by_source(0)
    with pytest.raises(ConfigError, match="no labels"):
        tokens.split_by_label()
    with pytest.raises(TypeError, match="not float"):
        tokens.get_token_range(0, 2.0)


def test_every_option_may_be_command_line_text_and_the_wire_is_as_documented(tmp_path):
    np.array([9, 5, 6, 0], "<u2").tofile(tmp_path / "t.npy")
    np.array([9, 7, 0, 9, 0], "<u2").tofile(tmp_path / "t2.npy")
    (tmp_path / "m").write_bytes(b"\1\1\1\0")
    (tmp_path / "n").write_bytes(b"\0\1\0\1\1")
    (tmp_path / "mix.txt").write_text("a,{TOKENIZER}.npy\nb,{TOKENIZER}2.npy\n")
    options = {
        "format": "tokens",
        "dtype": "uint16",
        "vocab_size": 300,
        "eos_token_id": 0,
        "bos_token_id": 9,
        "label_mask_paths": f"{tmp_path}/m,{tmp_path}/n",
        "max_document_length": 2,
        "long_doc_strategy": "truncate",
        "source_permutation_seed": 1,
        "sidecar": False,
        "mix_base_dir": tmp_path,
        "tokenizer": "t",
    }
    node = Node(f"t={tmp_path}/mix.txt", *as_flags(options))
    with running(node), Wire(node.endpoint) as wire:
        local = shardwire.open(tmp_path / "mix.txt", **options)
        assert wire.describe("t").fingerprint == local.fingerprint
        assert wire.get("t", [0, -1]) == [b"\x09\0\7\0\0\1", b"\x09\0\5\0\1\1"]
        request = wire.fetch_request("t", [(0, 0)])
        request.unit, request.counts = "offsets", struct.pack("<I", 2)
        assert wire.fetch(request) == [struct.pack("<4q", 0, 2, 3, 5)]
        request.unit, request.counts = "tokens", struct.pack("<I", 6)
        assert wire.refusal("Fetch", request)[0] == "OUT_OF_RANGE"


def test_hosts_serve_the_files_and_masks_that_they_have(tmp_path):
    nodes = []
    for name, token in (("a", 5), ("b", 6), ("none", None)):
        (host := tmp_path / name).mkdir()
        if token:
            np.save(host / f"{name}.npy", np.array([token, 0], np.int32))
            np.array([token == 5, True]).tofile(host / f"{name}.mask")
        (host / "c.toml").write_text(
            '[datasets.t]\npaths = ["a.npy", "b.npy"]\nlabel_mask_paths = ["a.mask", "b.mask"]\n'
            "eos_token_id = 0"
        )
        nodes.append(Node("--config", host / "c.toml", "--present-only"))
    with running(*nodes):
        [window] = shardwire.connect(endpoints(nodes), timeout=30).windows(3)
        assert window["input_ids"].tolist() == [5, 0, 6]
        assert window["label_mask"].tolist() == [True, True, False]

        nodes[1].kill()
        np.save(tmp_path / "b/b.npy", np.array([6, 0], np.uint8))
        nodes[1].start()
        with pytest.raises(ConfigError, match=r"a\.npy is int32 and b\.npy is uint8"):
            shardwire.connect(endpoints(nodes))


def test_hosts_with_only_some_files_refuse_a_glob_of_masks(tmp_path):
    np.zeros(1, np.uint32).tofile(tmp_path / "a.npy")
    (tmp_path / "a.mask").write_bytes(b"\1")
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    spec = {"paths": paths, "label_mask_paths": tmp_path / "*.mask", **OPTIONS}
    with pytest.raises(ConfigError, match=r"\*\.mask finds only this host's"):
        shardwire.serve({"t": spec}, present_only=True)


def test_check_names_each_damaged_token_file(tmp_path):
    (tmp_path / "a.npy").write_bytes(bytes(8))
    assert succeeds("check", tmp_path, *as_flags(OPTIONS)).startswith("ok: 2 records")
    for name in "bc":
        (tmp_path / f"{name}.npy").write_bytes(bytes(7))
    result = run("check", tmp_path, *as_flags(OPTIONS))
    assert result.returncode == 1
    assert b"b.npy is 7 bytes" in result.stdout and b"c.npy is 7 bytes" in result.stdout
