import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardwire
from shardwire.torch import DataLoader
from support.part_files import by_column, plain, write_each_kind

pytestmark = pytest.mark.filterwarnings("error::UserWarning:torch.utils.data._utils.collate")

TENSORS = {
    "flag": ([True, False], torch.bool),
    "count": ([1, 1 << 62], torch.int64),
    "score": ([0.1, 2.0], torch.float64),
    "vector": ([[1, 2, 3], [4, 5, 6]], torch.int64),
    "matrix": ([[[0.5], [1.5]], [[2.5], [3.5]]], torch.float64),
}
LISTS = {
    "text": ["a", "é"],
    "blob": [b"", b"\0"],
    "price": [decimal.Decimal("0.10"), decimal.Decimal("2.25")],
    "day": [datetime.date(2020, 1, 2)] * 2,
    "at": [datetime.datetime(2020, 1, 2, 3)] * 2,
    "null_first": [None, 1],
    "null_last": [1.5, None],
    "ragged": [[1], [2, 3]],
    "empty": [[], []],
    "holes": [[1, None], [2, 3]],
    "words": [["a", "b"], ["c", "d"]],
    "points": [[{"x": 1}], [{"x": 2}]],
    "null_struct": [{"x": 1}, None],
    "map": [[("a", 1)], [("b", 2)]],
    "huge": [1, (1 << 64) - 1],
}
TYPES = {"map": pa.map_(pa.string(), pa.int64()), "huge": pa.uint64()}


def table(folder, columns, **options):
    arrays = {name: pa.array(values, TYPES.get(name)) for name, values in columns.items()}
    pq.write_table(pa.table(arrays), folder / "part.parquet")
    return shardwire.open(folder, **options)


def only_batch(source, **options):
    with DataLoader(source, shuffle=False, **options) as loader:
        [batch] = loader
    return batch


@pytest.mark.parametrize("workers", [0, 1])
def test_columns_are_tensors_where_they_can_be_and_else_lists_of_their_values(tmp_path, workers):
    columns = {name: values for name, (values, _) in TENSORS.items()} | LISTS
    batch = only_batch(table(tmp_path, columns), num_workers=workers)
    assert list(batch) == list(columns)
    assert {name: (batch[name].tolist(), batch[name].dtype) for name in TENSORS} == TENSORS
    assert {name: batch[name] for name in LISTS} == LISTS


def test_struct_is_a_dict_of_batches(tmp_path):
    batch = only_batch(table(tmp_path, {"s": [{"n": 1, "t": "a"}, {"n": 2, "t": None}]}))
    assert (batch["s"]["n"].tolist(), batch["s"]["t"]) == ([1, 2], ["a", None])


def test_filter_or_map_makes_a_tensor_of_a_column_with_nulls(tmp_path):
    columns = {"n": [1, None, 3]}
    assert only_batch(table(tmp_path, columns, where="n IS NOT NULL"))["n"].tolist() == [1, 3]
    filled = table(tmp_path, columns).map(lambda row: {"n": np.int16(row["n"] or 0)})
    torch.testing.assert_close(only_batch(filled)["n"], torch.tensor([1, 0, 3], dtype=torch.int16))


def test_arrays_are_stacked_if_their_shapes_agree(tmp_path):
    def arrays(row):
        n = row["n"]
        return {"same": np.full(2, n, ">f4"), "other": np.arange(n), "text": np.array(["a"])}

    batch = only_batch(table(tmp_path, {"n": [1, 2]}).map(arrays))
    torch.testing.assert_close(batch["same"], torch.tensor([[1.0, 1.0], [2.0, 2.0]]))
    torch.testing.assert_close(batch["other"], [torch.arange(1), torch.arange(2)])
    assert batch["text"] == [["a"], ["a"]]


def test_tensor_columns_keep_their_shape_and_type(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    columns = {"image": tensors[:2], "frames": pa.ListArray.from_arrays([0, 2, 4], tensors)}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    batch = only_batch(shardwire.open(tmp_path))
    torch.testing.assert_close(batch["image"], torch.from_numpy(images[:2]))
    torch.testing.assert_close(batch["frames"], torch.from_numpy(images.reshape(2, 2, 2, 3)))


def test_numbers_of_several_types_are_never_rounded(tmp_path):
    large = (1 << 60) + 1
    rows = [
        {"plain": large, "numpy": 1, "arrays": np.array([large])},
        {"plain": 0.5, "numpy": np.float64(0.1), "arrays": np.float32([0.5])},
    ]
    batch = only_batch(table(tmp_path, {"n": [0, 1]}).map(lambda row: rows[row["n"]]))
    assert (batch["plain"], batch["numpy"].tolist()) == ([large, 0.5], [1, 0.1])
    assert [each.tolist() for each in batch["arrays"]] == [[large], [0.5]]


def test_rows_with_token_ids_may_have_any_other_column(tmp_path):
    source = table(tmp_path, {"input_ids": [[1, 2], [3, 4]], "day": LISTS["day"]})
    batch = only_batch(source.map(lambda row: row | {"input_ids": np.array(row["input_ids"])}))
    assert (batch["input_ids"].tolist(), batch["day"]) == ([[1, 2], [3, 4]], LISTS["day"])


def test_served_carbon_images_arrive_as_shuffled_tensors(samples):
    with (
        shardwire.serve({"digits": str(samples / "carbon" / "w232_mnist_like")}) as server,
        shardwire.connect(server.endpoint) as source,
        DataLoader(source, batch_size=16, num_workers=1, with_info=True) as loader,
    ):
        rows, seen = list(source), []
        for batch, indices, _ in loader:
            wanted = [rows[at] for at in indices.tolist()]
            images = np.stack([row["image"] for row in wanted])
            torch.testing.assert_close(batch["image"], torch.from_numpy(images))
            assert batch["digit"].tolist() == [row["digit"] for row in wanted]
            seen += indices.tolist()
    assert seen != sorted(seen) == list(range(len(rows)))


@pytest.mark.parametrize("case", ["w232_primitives_snappy", "w232_complex", "w232_nested"])
def test_every_carbon_type_keeps_its_values(samples, case):
    def unbatched(column):
        if isinstance(column, dict):
            members = zip(*map(unbatched, column.values()), strict=True)
            return [dict(zip(column, values, strict=True)) for values in members]
        return column.tolist() if isinstance(column, torch.Tensor) else column

    source = shardwire.open(samples / "carbon" / case)
    with DataLoader(source, batch_size=3, shuffle=False) as loader:
        assert [row for batch in loader for row in unbatched(batch)] == list(source)


@pytest.mark.parametrize("step", [1, -1])
def test_rows_with_other_columns_are_named_and_not_cut_to_fit(tmp_path, step):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": [1], "extra": [2]}), path)
    both = shardwire.concat([shardwire.open(path, columns="id"), shardwire.open(path)][::step])
    with pytest.raises(shardwire.ConfigError, match="'extra'"):
        next(iter(DataLoader(both, batch_size=2, shuffle=False)))


def test_parts_mds_and_images_are_batched_by_column(tmp_path):
    for source, records in write_each_kind(tmp_path):
        batch = only_batch(source, batch_size=3)
        assert {key: plain(each) for key, each in batch.items()} == by_column(records)
