import functools

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from support import ray_cluster
from support.commands import run, succeeds
from support.part_files import by_column, write_each_kind
from support.shards import write_shards
from support.small_datasets import (
    DOCUMENTS,
    TOKEN_OPTIONS,
    ZERO_ENDED,
    npy,
    open_pickles,
    write_objects,
    write_table,
    write_tokens,
)
from support.tokenizer_files import documents, files_in, write_texts, write_tokenizer
from support.waiting import eventually

apart = ray_cluster.apart()
process = apart.fixture()
pytestmark = ray_cluster.TIMEOUT


@functools.cache
def start_ray():
    ray_cluster.start({"num_cpus": 2, "object_store_memory": 200 << 20})
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False


def read(source, tasks=2):
    start_ray()
    return shardwire.ray.read(source, override_num_blocks=tasks)


@apart
def test_a_served_table_keeps_its_rows_order_and_types(tmp_path):
    count = 20_000
    table = pa.table({"id": pa.array(range(count), pa.uint16()), "text": ["a", None] * 10_000})
    with shardwire.serve({"rows": write_table(tmp_path, table, files=3)}) as server:
        rows = read(shardwire.connect(server.endpoint), tasks=4)
        assert rows.count() == count
        batches = rows.iter_batches(batch_size=None, batch_format="pyarrow")
        assert pa.concat_tables(batches).equals(table)


@apart
def test_tasks_run_at_once_and_rows_stay_in_order_when_a_later_task_ends_first(tmp_path):
    import ray.data

    source = shardwire.open(write_table(tmp_path, {"id": range(3)}))

    def wait_for_the_last(row):
        (tmp_path / str(row["id"])).touch()
        if row["id"] == 0:
            eventually((tmp_path / "2").exists, ray_cluster.PATIENCE)
        return row

    rows = read(source.map(wait_for_the_last), tasks=3)
    assert [row["id"] for row in rows.map(lambda row: row).iter_rows()] == [0, 1, 2]
    assert not ray.data.DataContext.get_current().execution_options.preserve_order


@apart
def test_codec_columns_become_tensors_and_the_others_keep_their_types(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    columns = {"image": list(map(npy, images)), "digit": pa.array([None, None, 1, 2], pa.int8())}
    rows = read(shardwire.open(write_table(tmp_path, columns), codecs="image:ndarray"))
    assert rows.schema().base_schema.field("digit").type == pa.int8()
    batch = rows.take_batch(4)
    np.testing.assert_array_equal(batch["image"], images, strict=True)


@apart
def test_tensor_columns_keep_their_shape_also_those_that_ray_wrote(tmp_path):
    from ray.data.block import BlockAccessor

    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    columns = {"fixed": list(images), "sized": [images[0], images[1, :1]], "n": [2**60 + 1, None]}
    table = BlockAccessor.batch_to_block(columns)
    table = table.append_column("arrow", pa.FixedShapeTensorArray.from_numpy_ndarray(images))
    source = shardwire.open(write_table(tmp_path, table))
    for rows in (list(source), read(source, tasks=1).take_all()):
        found = {name: [row[name] for row in rows] for name in rows[0]}
        np.testing.assert_equal(found, columns | {"arrow": list(images)})


@apart
def test_a_null_in_a_codec_column_stays_null(tmp_path):
    columns = {"image": [npy(np.ones((2, 2))), None, None, None]}
    rows = read(shardwire.open(write_table(tmp_path, columns), codecs="image:ndarray")).take_all()
    assert [row["image"] is None for row in rows] == [False, True, True, True]
    np.testing.assert_array_equal(rows[0]["image"], np.ones((2, 2)))


@apart
def test_carbondata_gives_the_sources_rows(samples):
    source = shardwire.open(samples / "carbon" / "w232_mnist_like")
    np.testing.assert_equal(read(source).take_all(), list(source))


@apart
def test_selections_maps_and_empty_tables_are_honoured(tmp_path):
    source = shardwire.open(write_table(tmp_path, {"id": range(6)}, files=2))
    assert read(source.select([5, 0, 5])).take_all() == [{"id": 5}, {"id": 0}, {"id": 5}]
    assert read(source[:2].map(lambda row: -row["id"])).take_all() == [{"item": 0}, {"item": -1}]
    assert read(source[:0]).take_all() == []


@apart
def test_bytes_keep_their_trailing_zeros(tmp_path):
    source = shardwire.open(write_shards(tmp_path / "z@2.bagz", ZERO_ENDED))
    assert read(source).take_all() == [{"data": record} for record in ZERO_ENDED]


@apart
def test_objects_have_their_keys_and_data(tmp_path):
    source = shardwire.open(write_objects(tmp_path), format="objects")
    rows = [(row["key"], row["data"]) for row in read(source).take_all()]
    assert rows == list(zip(source.keys(), ZERO_ENDED, strict=True))


@apart
def test_documents_and_windows_are_arrays(tmp_path):
    source = shardwire.open(write_tokens(tmp_path), **TOKEN_OPTIONS)
    assert [list(row["input_ids"]) for row in read(source).take_all()] == DOCUMENTS
    assert read(source.windows(4)).take_batch(2)["input_ids"].shape == (2, 4)


@apart
def test_pickled_dicts_lose_no_key(tmp_path):
    rows = read(open_pickles(tmp_path, [{"a": 1}, {"a": 2, "b": "x"}]), tasks=1).take_all()
    assert rows == [{"a": 1, "b": None}, {"a": 2, "b": "x"}]


@apart
def test_errors_keep_their_class(tmp_path):
    source = shardwire.open(write_table(tmp_path, {"image": [b"damaged"]}), codecs="image:ndarray")
    with pytest.raises(shardwire.CorruptDataError, match="does not decode as ndarray"):
        read(source).take_all()
    with pytest.raises(shardwire.ConfigError, match="Expected a source"):
        read([1])


@apart
def test_parts_mds_and_images_are_rows(tmp_path):
    for source, records in write_each_kind(tmp_path):
        assert by_column(read(source, tasks=1).take_all()) == by_column(records)


@apart
def test_tokenizing_on_ray_gives_the_same_bytes(tmp_path):
    import ray

    start_ray()
    texts = write_texts(tmp_path / "a.jsonl", documents(9000))
    command = "tokenize", texts, "--tokenizer", write_tokenizer(tmp_path / "model"), "--shards=2"
    succeeds(*command, "-o", tmp_path / "here/web")
    address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    result = run(*command, "-o", tmp_path / "ray/web", "--ray", env=address)
    assert result.returncode == 0, result.stderr
    assert files_in(tmp_path / "ray") == files_in(tmp_path / "here")
