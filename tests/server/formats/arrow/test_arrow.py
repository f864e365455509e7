import datetime as dt
import json
import os
import pickle
import shutil
import struct
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import shardwire
from shardwire import ConfigError, CorruptDataError, Plan
from shardwire.cli import app
from shardwire_server.catalog.dataset import Dataset
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats.arrow import file
from shardwire_server.formats.arrow.messages import Messages
from shardwire_server.formats.format import Host
from shardwire_server.storage.listing import Listing
from shardwire_server.storage.local.files import LocalFiles
from support.sample_cases import assert_case

PAIR = pa.struct({"a": pa.bool_(), "b": pa.large_list(pa.string())})
COLUMNS = {
    pa.int16(): [1, -2],
    pa.float16(): [np.float16(0.5)],
    pa.bool_(): [True, False],
    pa.null(): [],
    pa.string(): ["", "é" * 9],
    pa.large_binary(): [b"\xff", b""],
    pa.binary(3): [b"abc"],
    pa.decimal128(5, 2): [Decimal("1.25")],
    pa.timestamp("ms", "UTC"): [dt.datetime(2024, 1, 2, tzinfo=dt.UTC)],
    pa.list_(pa.bool_()): [[], [True, None] * 9],
    pa.list_(pa.null()): [[None, None]],
    pa.list_(pa.list_(pa.int8(), 2)): [[[1, None], None], []],
    pa.map_(pa.string(), PAIR): [[("k", {"a": None, "b": ["x", None]}), ("l", None)], []],
    PAIR: [{"a": True, "b": []}, {"a": False, "b": None}],
}
FORMS = {
    "stream": (pa.ipc.new_stream, {}),
    "file": (pa.ipc.new_file, {}),
    "old": (pa.ipc.new_stream, {"use_legacy_format": True}),
    "zstd": (pa.ipc.new_stream, {"compression": "zstd"}),
    "lz4": (pa.ipc.new_file, {"compression": "lz4"}),
}
NUMBERS = pa.table({"n": range(10), "text": [f"row {n}" for n in range(10)]})


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(table, path="a.arrow", form="stream", rows=4, **options):
    new, usual = FORMS[form]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**usual, **options)) as writer:
        writer.write_table(table, rows)
    return path


def save(folder, table, classes=("no", "yes"), **state):
    features = {"n": {"_type": "ClassLabel", "names": classes}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write(table.replace_schema_metadata(metadata), f"{folder}/data-00000-of-00001.arrow")
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], **state}
    Path(folder, "state.json").write_text(json.dumps(state))
    Path(folder, "dataset_info.json").write_text("{}")


def replace(path, old, new):
    stored = Path(path).read_bytes()
    assert old in stored
    Path(path).write_bytes(stored.replace(old, new, 1))


@pytest.mark.parametrize(
    "name",
    [
        "hf_sharded_with_cache_file",
        "hf_dict_train",
        "hf_dict_test",
        "hf_shuffled",
        "ipc_file",
        "feather_lz4",
    ],
)
def test_rows_are_those_of_the_files_own_tool(samples, name):
    assert_case(samples, f"arrow_{name}")


@pytest.mark.parametrize("form", FORMS)
def test_every_type_comes_back_in_any_order_and_budget(form, monkeypatch):
    monkeypatch.setattr(file, "_MOST_PAGE_ROWS", 5)
    rng = np.random.default_rng(0)
    arrays = [
        pa.array([[*some, None][at] for at in rng.integers(0, len(some) + 1, 60)], type)
        for type, some in COLUMNS.items()
    ]
    table = pa.table(arrays, names=[f"c{at}" for at in range(len(arrays))])
    write(table[:23], "a.arrow", form, 2)
    write(table[23:], "b.ARROW", form, 19)
    source, rows = shardwire.open("."), table.to_pylist()
    assert list(source) == rows
    picks = rng.integers(0, 60, 200)
    assert source.get_batch(picks) == [rows[at] for at in picks]
    plan = Plan(source, 30, seed=1)
    assert list(source.stream(plan, max_bytes=2000)) == [[rows[at] for at in b] for b in plan]
    assert shardwire.open(".", columns="c13,c4")[9] == {k: rows[9][k] for k in ("c13", "c4")}


@pytest.mark.parametrize(
    ("form", "deltas"), [("stream", False), ("stream", True), ("file", True), ("zstd", False)]
)
def test_dictionaries_that_are_replaced_or_extended_and_views(form, deltas):
    def coded(*words):
        return pa.DictionaryArray.from_arrays([len(words) - 1, 0], list(words))

    growing = pa.chunked_array([coded("a"), coded("a", "b"), coded("a", "b", "c")])
    views = pa.array(["a long text that is not inlined"] * 6, pa.string_view())
    table = pa.table({"x": growing, "y": pa.chunked_array([coded("p", "q")] * 3), "z": views})
    source = shardwire.open(write(table, form=form, emit_dictionary_deltas=deltas))
    assert source.get_batch(range(5, -1, -1)) == table.to_pylist()[::-1]


@pytest.mark.parametrize("forms", [("file", "stream"), ("lz4", "stream")])
def test_partitions_filters_and_tensors(forms):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(40).reshape(10, 2, 2))
    for year, form in enumerate(forms):
        write(NUMBERS.append_column("t", tensors), f"t/year={year}/a.arrow", form)
    source = shardwire.open("t", where="n > 7 and year = 1 or n = 0")
    expected = {"year": [1, 0, 1], "n": [9, 0, 0]}
    assert source.get_table([3, 0, 1]).select(["year", "n"]).to_pydict() == expected
    assert source[2]["t"].tolist() == [[32, 33], [34, 35]]


def test_splits_classes_and_images_of_a_saved_dataset(samples):
    folder = samples / "more/arrow/hf_dict"
    with pytest.raises(ConfigError, match="splits train, test"):
        shardwire.open(folder)
    with pytest.raises(ConfigError, match="Unknown split 'dev'"):
        shardwire.open(folder, split="dev")
    train = shardwire.open(folder, split="training", codecs="image:image")
    assert (len(train), train[1:].classes, train[0]["image"].ndim) == (4, ["oak", "fern"], 3)
    parts = [row for split in ("train", "test") for row in shardwire.open(folder / split)]
    assert list(shardwire.open(folder, split="all")) == parts


def test_what_map_left_behind_is_read_only_by_its_name(samples):
    folder = samples / "more/arrow/hf_sharded"
    assert list(shardwire.open(folder / "*.arrow")) == list(shardwire.open(folder))
    assert len(shardwire.open(next(folder.glob("cache-*"))))


def test_a_saved_dataset_keeps_its_own_splits_and_columns():
    save("d/lr=0.1", NUMBERS, _format_columns=["text"])
    save("d/hard", NUMBERS[:1])
    Path("d/dataset_dict.json").write_text('\ufeff{"splits": ["lr=0.1", "hard"]}\r\n')
    source = shardwire.open("d", split="lr=0.1")
    assert source[3] == pickle.loads(pickle.dumps(source))[3] == {"text": "row 3"}
    assert not hasattr(source, "classes")
    assert CliRunner().invoke(app, ["snapshot", "d/lr=0.1", "--output", "s"]).exit_code == 0
    assert shardwire.open("s").fingerprint == source.fingerprint
    assert shardwire.open("d/lr=0.1", columns="n").class_names == {"n": ["no", "yes"]}
    assert list(shardwire.open("d", split="hard")) == [{"n": 0, "text": "row 0"}]


def test_json_is_parsed_where_hugging_face_wrote_it():
    texts = pa.array(['{"a": [1]}', None, "{"], pa.json_())
    calls = pa.ListArray.from_arrays([0, 2, 2, 3], pa.StructArray.from_arrays([texts], ["args"]))
    save("d", table := pa.table({"top": texts, "calls": calls}))
    source = shardwire.open("d")
    first = {"top": {"a": [1]}, "calls": [{"args": {"a": [1]}}, {"args": None}]}
    assert source.get_batch([0, 1]) == [first, {"top": None, "calls": []}]
    with pytest.raises(CorruptDataError, match="'top' in row 2"):
        source[2]
    assert list(shardwire.open(write(table))) == table.to_pylist()


def test_saved_datasets_with_other_classes_are_not_joined():
    save("a", NUMBERS)
    save("b", NUMBERS, classes=("yes", "no"))
    with pytest.raises(ConfigError, match="different classes"):
        shardwire.open("a,b")
    assert len(shardwire.open("a,b", columns="text")) == 20


@pytest.mark.parametrize(
    ("state", "error", "sentence"),
    [
        ('{"_data_files": []}', ConfigError, "no rows"),
        ('{"_data_files": [{"filename": "lost.arrow"}]}', ConfigError, "lost.arrow"),
        ('{"_data_files": [{"filename": "../a.arrow"}]}', CorruptDataError, "not in its folder"),
        ('{"_data_files": [{"filen', CorruptDataError, "state.json is cut"),
        pytest.param("[" * 100_000, CorruptDataError, "state.json is cut", id="deep"),
    ],
)
def test_a_bad_state_is_named(state, error, sentence):
    save("d", NUMBERS)
    Path("d/state.json").write_text(state)
    with pytest.raises(error, match=sentence):
        shardwire.open("d")


def test_a_server_does_not_follow_a_link_out_of_a_saved_dataset():
    save("d", NUMBERS)
    os.symlink(os.path.abspath(shutil.move("d/data-00000-of-00001.arrow", "a")), "d/" + "x.arrow")
    replace("d/state.json", b"data-00000-of-00001", b"x")
    with pytest.raises(ConfigError, match="is a link"):
        shardwire.open("d", format="arrow", follow_links=False)


@pytest.mark.parametrize("form", ["stream", "file"])
def test_a_cut_anywhere_is_named(form):
    whole = Path(write(NUMBERS, form=form)).read_bytes()
    for size in [*range(0, len(whole), 8), len(whole) - 1]:
        Path("a.arrow").write_bytes(whole[:size])
        with pytest.raises(CorruptDataError, match=r"a\.arrow is cut.* byte"):
            shardwire.open("a.arrow")


def test_an_unfinished_stream_opens_on_request_and_joined_streams_do_not():
    whole = Path(write(NUMBERS)).read_bytes()
    Path("a.arrow").write_bytes(whole[:-20])
    assert list(shardwire.open("a.arrow", allow_partial=True)) == NUMBERS[:8].to_pylist()
    Path("a.arrow").write_bytes(whole * 2)
    with pytest.raises(CorruptDataError, match="more follows"):
        shardwire.open("a.arrow")


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"row 3", b"row \xff"), (struct.pack("<2i", 15, 20), struct.pack("<2i", 15, 1 << 20))],
)
def test_bad_text_or_a_bad_offset_costs_its_row(old, new):
    replace(write(NUMBERS), old, new)
    source = shardwire.open("a.arrow")
    assert source.get_batch([0, 1, 2, 4]) == NUMBERS.take([0, 1, 2, 4]).to_pylist()
    with pytest.raises(CorruptDataError, match=r"row 3 of .*a\.arrow") as raised:
        source.get_batch(range(10))
    assert raised.value.index == 3


def test_a_bomb_is_refused_before_it_is_unpacked():
    write(pa.table({"n": np.zeros(12345, np.int64)}), form="zstd", rows=None)
    replace("a.arrow", struct.pack("<q", 8 * 12345), struct.pack("<q", 5 << 30))
    with pytest.raises(CorruptDataError, match="limit is 4 GiB"):
        shardwire.open("a.arrow")[0]


def test_deep_nesting_is_refused():
    type = pa.int8()
    for _ in range(200):
        type = pa.list_(type)
    Path("a.arrow").write_bytes(pa.schema({"x": type}).serialize().to_pybytes() + bytes(4))
    with pytest.raises(CorruptDataError, match=r"a\.arrow"):
        shardwire.open("a.arrow")


@pytest.mark.filterwarnings("ignore")
def test_what_is_not_read_is_named():
    runs = pa.RunEndEncodedArray.from_arrays([10], ["x"])
    write(NUMBERS.append_column("runs", runs))
    with pytest.raises(ConfigError, match=r"'runs' of .*run-end"):
        shardwire.open("a.arrow")
    assert list(shardwire.open("a.arrow", columns="n,text")) == NUMBERS.to_pylist()
    pa.feather.write_feather(NUMBERS, "a.feather", version=1)
    with pytest.raises(ConfigError, match="Feather version 1"):
        shardwire.open("a.feather")


def test_a_hint_asks_for_the_bytes_of_its_rows(monkeypatch):
    def preload(self, files, starts, sizes):
        asked.extend(stored[at : at + size] for at, size in zip(starts, sizes, strict=True))

    asked, stored = [], Path(write(NUMBERS.select(["n"]))).read_bytes()
    monkeypatch.setattr(LocalFiles, "preload", preload, raising=False)
    reader = Dataset("a", Listing(spec_from_value("a.arrow")), Host())._reader
    reader.hint(np.array([0, 0]), np.array([9, 2]), np.array([10, 6]))
    assert np.frombuffer(b"".join(asked), np.int64).tolist() == [9, 2, 3, 4, 5]


def test_a_stray_file_does_not_change_a_folders_format():
    save("d", NUMBERS)
    np.save("d/weights.npy", [1])
    write(NUMBERS[:1], "t/preview.feather")
    pq.write_table(NUMBERS, "t/0.parquet")
    assert list(shardwire.open("d")) == list(shardwire.open("t")) == NUMBERS.to_pylist()


def test_reopening_does_not_scan(monkeypatch):
    shardwire.open(write(NUMBERS))
    monkeypatch.delattr(Messages, "each")
    assert list(shardwire.open("a.arrow")) == NUMBERS.to_pylist()


@pytest.mark.parametrize("folder", ["d", "d.arrow", "d.parquet"])
def test_a_dataset_that_was_saved_over_splits_is_the_one_that_is_read(folder):
    save(f"{folder}/old", NUMBERS, _format_columns=["n"])
    Path(folder, "dataset_dict.json").write_text('{"splits": ["old"]}')
    assert shardwire.open(folder)[3] == {"n": 3}
    save(folder, NUMBERS[:1], _format_columns=["text"])
    assert list(shardwire.open(folder)) == [{"text": "row 0"}]
