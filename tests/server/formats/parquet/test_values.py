"""Values that a careless reader gets wrong: far dates, broken text, long repeats and tensors."""

import datetime as dt
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire_server.formats.parquet import file as parquet
from support.parquet_files import ids, write

INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
ENDS = [dt.datetime(2020, 5, 1, 0, 0, 0, 7), dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), None]


def nested(array):
    """The array as a column, and inside each kind of container, with a value a row."""
    offsets = np.arange(len(array) + 1, dtype="i4")
    return {
        "top": array,
        "struct": pa.StructArray.from_arrays([offsets[1:], array], ["n", "v"]),
        "list": pa.ListArray.from_arrays(offsets, array),
        "fixed": pa.FixedSizeListArray.from_arrays(array, 1),
        "map": pa.MapArray.from_arrays(offsets, offsets[1:], array),
    }


PLACES = list(nested(pa.array([0])))


def test_int96_timestamps_keep_their_years_at_any_depth(tmp_path):
    table = pa.table({"id": range(4), **nested(pa.array(ENDS))})
    path = write(tmp_path / "a.parquet", table, **INT96)
    rows = list(shardwire.open(path))
    assert [row["top"] for row in rows] == [row["map"][0][1] for row in rows] == ENDS
    assert ids(shardwire.open(path, where="struct.v > '2030-01-01'")) == [1]


def test_int96_timestamps_keep_their_nanoseconds(tmp_path):
    table = pa.table({"fine": pa.array([1, 2001, 0, None], pa.timestamp("ns")), "far": ENDS})
    source = shardwire.open(write(tmp_path / "a.parquet", table, **INT96))
    assert source.get_table(range(4)) == table


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_int96_timestamps_take_the_unit_of_newer_files(tmp_path, unit):
    table = pa.table({"at": pa.array([5000], pa.timestamp(unit))})
    write(tmp_path / "a.parquet", table, **INT96)
    write(tmp_path / "b.parquet", table)
    assert shardwire.open(tmp_path).get_table([0, 1]) == table.take([0, 0])


def test_int96_timestamps_that_no_one_unit_holds_need_a_choice(tmp_path):
    write(tmp_path / "a.parquet", pa.table({"at": ENDS}), **INT96)
    write(tmp_path / "b.parquet", pa.table({"at": pa.array([1001], pa.timestamp("ns"))}), **INT96)
    with pytest.raises(ConfigError, match=r"'at' of .*b\.parquet.*int96_unit"):
        shardwire.open(tmp_path)[4]
    rows = shardwire.open(tmp_path, int96_unit="us")
    assert [row["at"] for row in rows] == [*ENDS, dt.datetime(1970, 1, 1, 0, 0, 0, 1)]


def test_int96_in_nanoseconds_is_what_pyarrow_reads_and_has_the_same_fingerprint(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"id": range(4), "at": ENDS}), **INT96)
    source = shardwire.open(path, int96_unit="ns")
    assert source.get_table(range(4)) == pq.read_table(path)
    assert source.fingerprint == shardwire.open(path).fingerprint
    assert ids(shardwire.open(path, columns="id", where="at > '2030-01-01'")) == [1]
    assert not len(shardwire.open(path, where="at > '2030-01-01'", int96_unit="ns"))


@pytest.fixture
def months(tmp_path):
    for id, (month, rate) in enumerate(
        [("01", "0.5"), ("09", "2"), ("10", "10.25"), ("9", "1e-3")]
    ):
        write(tmp_path / f"month={month}" / f"rate={rate}" / "a.parquet", pa.table({"id": [id]}))
    return tmp_path


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("month > 9", [2]),
        ("month >= '9'", [1, 2, 3]),
        ("month = 9", [1, 3]),
        ("month = '09'", [1]),
        ("month IN (1, 10)", [0, 2]),
        ("month NOT IN ('01', '9')", [1, 2]),
        ("'2' < rate", [2]),
        ("rate BETWEEN 0.001 AND 2", [0, 1, 3]),
        ("rate > month", [2]),
        ("id < rate", [0, 1, 2]),
    ],
)
def test_partitions_that_are_numbers_compare_as_numbers(months, where, kept):
    assert ids(shardwire.open(months, where=where)) == kept


def test_partitions_keep_their_text_and_compare_as_text_on_request(months):
    assert shardwire.open(months)[0] == {"id": 0, "month": "01", "rate": "0.5"}
    assert ids(shardwire.open(months, where="month >= '9'")) == [1, 2, 3]
    assert ids(shardwire.open(months, where="month >= '9'", text_partitions=True)) == [3]


def test_a_column_with_a_comma_in_its_name_is_quoted_as_in_csv(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"id": [1], "size, cm": [2], "c": [3]}))
    source = shardwire.open(path, columns='"size, cm", id,', codecs='"size, cm:scalar"')
    assert list(source) == [{"size, cm": 2, "id": 1}]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", ["plain", "dictionary", "large"])
def test_broken_text_costs_only_its_row(tmp_path, place, form):
    cells = pa.array([b"fine", b"\xe2\x82", None, "é".encode()])
    text = cells.view(pa.string())
    forms = {
        "plain": text,
        "dictionary": text.dictionary_encode(),
        "large": text.cast("large_string"),
    }
    write(tmp_path / "a.parquet", pa.table({"id": range(4), "c": nested(forms[form])[place]}))
    sound = pa.array(["fine", "", None, "é"], pa.large_string())
    table = pa.table({"id": range(4), "c": nested(sound)[place]})
    write(tmp_path / "b.parquet", table)
    source, rows = shardwire.open(tmp_path), table.take([3, 0, 2]).to_pylist()
    assert source.get_batch([3, 0, 2]) == source.get_table([3, 0, 2]).to_pylist() == rows
    for indices in ([1], [0, 1, 2], [5, 1]):
        with pytest.raises(
            CorruptDataError, match=r"'c' in row 1 of .*a\.parquet is not valid UTF"
        ):
            source.get_batch(indices)
    with pytest.raises(CorruptDataError) as caught:
        source[::-1].get_table([0, 7, 6, 5])
    assert caught.value.index == 6
    assert len(shardwire.open(tmp_path, where="c IS NULL OR c IS NOT NULL")) == 8


def test_a_filter_compares_broken_text_by_its_bytes(tmp_path):
    text = pa.array([b"a", b"\xff", b"b"]).view(pa.string())
    path = write(tmp_path / "a.parquet", pa.table({"id": range(3), "text": text}))
    assert ids(shardwire.open(path, where="text IN ('a', 'b')")) == [0, 2]
    assert ids(shardwire.open(path, columns="id", where="text != 'a'")) == [1, 2]


@pytest.fixture
def peak():
    """Gives the most that Arrow has held since it was last called."""
    default, pools = pa.default_memory_pool(), _POOLS

    def restart():
        most = pools[-1].max_memory() if pools else 0
        pools.append(pa.proxy_memory_pool(default))
        pa.set_memory_pool(pools[-1])
        return most

    yield restart
    pa.set_memory_pool(default)


_POOLS = []  # a pool must outlive its buffers, which the page cache keeps
LONG = [letter * 100_000 for letter in "abc"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("stored", [False, True], ids=["as text", "as a dictionary"])
def test_long_values_that_repeat_are_not_written_out(tmp_path, peak, place, stored):
    count = 50_000  # 5 GB of text
    column = nested(pa.DictionaryArray.from_arrays(np.arange(count, dtype="i4") % 3, LONG))[place]
    table = pa.table({"id": np.arange(count), "c": column})
    path = write(tmp_path / "a.parquet", table, store_schema=stored, compression="zstd")
    peak()
    source, order = shardwire.open(path), [count - 1, 0, 4]
    expected = [table[at : at + 1].to_pylist()[0] for at in order]
    assert source.get_batch(order) == expected
    with source.stream([range(20)], max_bytes=1 << 20) as batches:
        assert ids(next(batches)) == list(range(20))
    if name := {"top": "c", "struct": "c.v"}.get(place):
        assert len(shardwire.open(path, where=f"{name} > 'b' AND {name} NOT IN ('x')")) == 33_333
    assert peak() < 32 << 20


def test_two_columns_of_long_values_are_compared_in_steps(tmp_path, peak):
    columns = {
        n: pa.DictionaryArray.from_arrays(np.arange(3000) % k, LONG)
        for n, k in [("a", 2), ("b", 3)]
    }
    path = write(tmp_path / "a.parquet", pa.table(columns), store_schema=False)
    peak()
    assert len(shardwire.open(path, where="a = b")) == 1000
    assert peak() < 100 << 20


@pytest.mark.parametrize("case", ["prefixes", "json", "then plain"])
def test_repeats_that_pyarrow_gives_no_dictionary_for_are_read_in_steps(
    tmp_path, monkeypatch, peak, case
):
    monkeypatch.setattr(parquet, "_STEP_BYTES", 1 << 20)
    texts = [LONG[at // 400] for at in range(1200)]
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    if case == "then plain":
        texts += [f"{at:1000}" for at in range(3000)]
    column = pa.array(texts, pa.json_() if case == "json" else None)
    options = {"data_page_size": 1 << 20} | (options if case == "prefixes" else {})
    path = write(tmp_path / "a.parquet", pa.table({"c": column}), **options)
    peak()
    order = [len(texts) - 1, 0, 401, 1199]
    assert shardwire.open(path).get_table(order)["c"].to_pylist() == [texts[at] for at in order]
    assert peak() < 40 << 20  # of 120 MB


def test_a_row_that_repeats_a_value_beyond_the_limit_costs_only_itself(tmp_path, peak):
    items = pa.DictionaryArray.from_arrays(np.zeros(20_001, "i4"), LONG)
    table = pa.table({"c": pa.ListArray.from_arrays([0, 20_000, 20_001], items)})
    source = shardwire.open(write(tmp_path / "a.parquet", table, store_schema=False))
    peak()
    assert source[1] == {"c": LONG[:1]}
    with pytest.raises(CorruptDataError, match=r"row 0 of .* over 1 GiB"):
        source[0]
    assert peak() < 32 << 20


IMAGES = np.arange(24, dtype="u1").reshape(4, 2, 3)
FLAT = pa.array(IMAGES.reshape(4, 6).tolist(), pa.list_(pa.uint8()))
SHAPED = pa.StructArray.from_arrays([FLAT, pa.array([[2, 3]] * 4)], ["data", "shape"])
ROWS = pa.array(IMAGES.tolist(), pa.list_(pa.list_(pa.uint8())))
TENSORS = {
    "Arrow": (pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES), None, None),
    "Ray": (FLAT, "ray.data.arrow_tensor", "[2, 3]"),
    "Ray, pickled": (FLAT, "ray.data.arrow_tensor_v2", pickle.dumps((2, 3))),
    "Ray, variable": (SHAPED, "ray.data.arrow_variable_shaped_tensor", "2"),
    "Hugging Face": (ROWS, "datasets.features.features.Array2DExtensionType", '[[2,3],"uint8"]'),
    "Hugging Face, variable": (
        ROWS,
        "datasets.features.features.Array2DExtensionType",
        '[[null, 3], "uint8"]',
    ),
}


def tensor_field(name, array, extension, metadata):
    marks = extension and {"ARROW:extension:name": extension, "ARROW:extension:metadata": metadata}
    return pa.field(name, array.type, metadata=marks)


def write_tensors(path, array, *extension):
    return write(path, pa.table([array], pa.schema([tensor_field("c", array, *extension)])))


@pytest.mark.parametrize("writer", TENSORS)
def test_tensors_are_arrays_of_their_shape_at_any_depth(tmp_path, writer):
    array = TENSORS[writer][0]
    field = tensor_field("top", *TENSORS[writer])
    columns = [array, pa.StructArray.from_arrays([array], fields=[field])]
    columns.append(pa.ListArray.from_arrays([0, 2, 2, 3, 4], array, pa.list_(field)))
    schema = pa.schema([field, ("struct", columns[1].type), ("list", columns[2].type)])
    write(tmp_path / "a.parquet", pa.table(columns, schema=schema), row_group_size=3)
    write(tmp_path / "b.parquet", pa.table({name: [None] for name in schema.names}))
    source = shardwire.open(tmp_path)
    last, nothing, first = source.get_batch([3, 4, 0])
    for found in (last["top"], last["struct"]["top"], last["list"][0]):
        np.testing.assert_array_equal(found, IMAGES[3], strict=True)
        assert found.flags.writeable
    np.testing.assert_array_equal(first["list"], IMAGES[:2])
    assert set(nothing.values()) == {None}
    flat = shardwire.open(tmp_path, flat_tensors=True)
    assert (flat[1]["top"], flat.fingerprint) == (array[1].as_py(), source.fingerprint)


def test_a_tensors_axes_are_in_their_logical_order(tmp_path):
    images = np.arange(48).reshape(2, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    array = type.wrap_array(pa.FixedSizeListArray.from_arrays(images.ravel(), 24))
    source = shardwire.open(write(tmp_path / "a.parquet", pa.table({"c": array})))
    np.testing.assert_array_equal(source[1]["c"], images[1].transpose(2, 0, 1), strict=True)


def test_tensors_of_many_shapes_keep_each_its_own(tmp_path):
    type = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 2)})
    array = pa.array([{"data": [1, 2], "shape": [1, 2]}, {"data": [3], "shape": [1, 1]}], type)
    order = json.dumps({"permutation": [1, 0]})
    path = write_tensors(tmp_path / "a.parquet", array, "arrow.variable_shape_tensor", order)
    assert [row["c"].tolist() for row in shardwire.open(path)] == [[[1], [2]], [[3]]]


def test_a_tensor_with_a_null_is_lists_and_one_of_the_wrong_size_is_corrupt(tmp_path):
    array = pa.array([[1.5, None], [1.0]])
    source = shardwire.open(
        write_tensors(tmp_path / "a.parquet", array, *TENSORS["Ray"][1:2], "[2, 1]")
    )
    assert source[0] == {"c": [[1.5], [None]]}
    with pytest.raises(CorruptDataError, match=r"'c' does not have the shape \(2, 1\)"):
        source[1]


def test_files_whose_tensors_differ_in_shape_open_only_flat(tmp_path):
    for name, shape in {"a": "[2, 3]", "b": "[3, 2]"}.items():
        write_tensors(tmp_path / f"{name}.parquet", FLAT, "ray.data.arrow_tensor", shape)
    with pytest.raises(ConfigError, match=r"shape \(2, 3\).*shape \(3, 2\).*flat_tensors"):
        shardwire.open(tmp_path)
    assert shardwire.open(tmp_path, flat_tensors=True)[4] == {"c": [0, 1, 2, 3, 4, 5]}
