import datetime
import decimal
import functools
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from support.apart import Apart
from support.shards import write_shards
from support.small_datasets import (
    DOCUMENTS,
    TOKEN_OPTIONS,
    ZERO_ENDED,
    open_pickles,
    write_objects,
    write_table,
    write_tokens,
)

apart = Apart(
    {
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "TZ": "UTC",
    }
)
process = apart.fixture()


@functools.cache
def session():
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # quick start
        "spark.local.dir": ".",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    shardwire.spark.register(spark)
    return spark


def load(path=None, **options):
    return session().read.format("shardwire").options(**options).load(path)


@apart
def test_a_served_table_has_a_partition_a_shard_and_answers_sql(tmp_path):
    from pyspark.sql.functions import spark_partition_id

    count = 15_000  # several Arrow batches a shard
    columns = {"id": np.arange(count), "kind": ["even", "odd"] * (count // 2)}
    with shardwire.serve({"rows": write_table(tmp_path, columns, files=3)}) as server:
        frame = load(endpoints=server.endpoint, dataset="rows", timeout=30, tls="false")
        assert " |-- kind: string (nullable = true)" in frame.schema.treeString()
        assert frame.count() == count
        found = frame.select("id", spark_partition_id()).collect()
        assert list(map(tuple, found)) == [(id, id // 5000) for id in range(count)]
        frame.createOrReplaceTempView("rows")
        sums = session().sql("SELECT kind, sum(id) FROM rows WHERE id < 4 GROUP BY kind").collect()
        assert dict(sums) == {"even": 2, "odd": 4}


@apart
def test_a_path_is_read_with_the_datasets_options(tmp_path):
    folder = write_table(tmp_path, {"id": range(6), "Name": list("abcdef")}, files=2)
    frame = load(folder, columns="Name", where="id >= 4")  # which empties the first shard
    assert [row.asDict() for row in frame.collect()] == [{"Name": "e"}, {"Name": "f"}]


@apart
def test_carbondata_gives_the_rows_of_get_table(samples):
    folder = str(samples / "carbon" / "w232_mnist_like")
    source = shardwire.open(folder)
    assert load(folder).toArrow().to_pylist() == source.get_table(range(len(source))).to_pylist()


@apart
def test_types_that_spark_lacks_become_the_nearest_that_it_has(tmp_path):
    moment, huge = datetime.datetime(1970, 1, 1, 0, 0, 1), "1" * 40
    cases = [
        (pa.uint8(), 255, "smallint", 255),
        (pa.uint32(), 2**32 - 1, "bigint", 2**32 - 1),
        (pa.uint64(), 2**64 - 1, "decimal(20,0)", 2**64 - 1),
        (pa.float16(), np.float16(1.5), "float", 1.5),
        (pa.large_string(), "é", "string", "é"),
        (pa.binary(2), b"a\0", "binary", b"a\0"),
        (pa.dictionary(pa.int32(), pa.string()), "a", "string", "a"),
        (pa.decimal256(40, 0), decimal.Decimal(huge), "string", huge),
        (pa.timestamp("ns"), 10**9, "timestamp_ntz", moment),
        (pa.timestamp("ms", "Asia/Tokyo"), 1000, "timestamp", moment),
        (pa.time32("ms"), 1000, "string", "00:00:01.000"),
        (pa.duration("s"), 1, "interval day to second", datetime.timedelta(seconds=1)),
        (pa.list_(pa.uint16(), 2), [1, 65535], "array<int>", [1, 65535]),
        (pa.map_(pa.string(), pa.uint8()), [("a", 200)], "map<string,smallint>", {"a": 200}),
        (pa.struct([("x", pa.uint8())]), {"x": 200}, "struct<x:smallint>", (200,)),
    ]
    columns = {f"c{at}": pa.array([case[1], None], case[0]) for at, case in enumerate(cases)}
    frame = load(write_table(tmp_path, columns))
    assert [type for _, type in frame.dtypes] == [case[2] for case in cases], frame.dtypes
    values, nulls = frame.collect()
    assert list(values) == [case[3] for case in cases], values
    assert set(nulls) == {None}


@apart
def test_tensors_are_nested_arrays_and_only_a_given_schema_cuts_nanoseconds(tmp_path):
    images = np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    folder = write_table(tmp_path, {"image": tensors, "at": pa.array([1001], pa.timestamp("ns"))})
    assert [row.image for row in load(folder, columns="image").collect()] == images.tolist()
    with pytest.raises(Exception, match="The column 'at' does not fit"):
        load(folder).collect()
    [row] = session().read.format("shardwire").schema("at timestamp_ntz").load(folder).collect()
    assert row.at == datetime.datetime(1970, 1, 1, 0, 0, 0, 1)


@apart
def test_interleaved_bagz_gives_a_binary_column_in_the_order_of_its_shards(tmp_path):
    frame = load(write_shards(tmp_path / "z@2.bagz", ZERO_ENDED), layout="interleaved")
    assert frame.dtypes == [("data", "binary")]
    assert [row.data for row in frame.collect()] == ZERO_ENDED


@apart
def test_objects_give_keys_and_a_binary_column(tmp_path):
    folder = write_objects(tmp_path)
    keys = shardwire.open(folder, format="objects").keys()
    rows = load(folder, format="objects").select("key", "data").collect()
    assert list(map(tuple, rows)) == list(zip(keys, ZERO_ENDED, strict=True))


@apart
def test_a_list_of_token_files_gives_an_array_a_document(tmp_path):
    frame = load([write_tokens(tmp_path)], **TOKEN_OPTIONS)
    assert [row.input_ids for row in frame.collect()] == DOCUMENTS


@apart
def test_a_given_schema_picks_and_casts_columns(tmp_path):
    folder = write_table(tmp_path, {"id": [1], "name": ["a"], "other": [0]})
    frame = session().read.format("shardwire").schema("name string, id double").load(folder)
    assert list(map(tuple, frame.collect())) == [("a", 1.0)]


@apart
def test_wrong_options_are_explained(tmp_path):
    from pyspark.errors import PySparkException

    open_pickles(tmp_path, [1])
    for message, options in {
        "Give either a path": {},
        "given to its server": {"endpoints": "127.0.0.1:1", "columns": "id"},
        "Spark needs columns": {"path": str(tmp_path / "values.pkl")},
    }.items():
        with pytest.raises(PySparkException, match=message):
            load(**options)
