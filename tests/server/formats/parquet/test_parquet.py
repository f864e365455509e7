"""Parquet as people save it, compared with what pyarrow reads."""

import datetime as dt
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire_server.formats.parquet import file as parquet
from support.commands import succeeds
from support.parquet_files import damage_column, ids, numbered, write, write_parts

NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 123000)
WORDS = pa.dictionary(pa.int8(), pa.string())
COLUMNS = {
    "bool": ([True, False], pa.bool_()),
    "int8": ([-128, 127], pa.int8()),
    "uint64": ([0, 2**64 - 1], pa.uint64()),
    "float32": ([0.5, float("inf")], pa.float32()),
    "string": (["", "naïve\0"], pa.string()),
    "large_string": (["", "b"], pa.large_string()),
    "string_view": (["", "longer than twelve bytes"], pa.string_view()),
    "binary": ([b"", b"\xff\0"], pa.binary()),
    "fixed_binary": ([b"ab", b"\0\0"], pa.binary(2)),
    "uuid": ([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes], pa.uuid()),
    "decimal": ([Decimal("1.10"), Decimal("-99999.99")], pa.decimal128(7, 2)),
    "wide_decimal": ([Decimal(10**45), Decimal(0)], pa.decimal256(50, 0)),
    "date": ([dt.date(1, 1, 1), NOON.date()], pa.date32()),
    "time": ([NOON.time(), dt.time()], pa.time64("us")),
    "timestamp": ([NOON, dt.datetime(1900, 1, 1)], pa.timestamp("ms")),
    "zoned": ([NOON, NOON], pa.timestamp("ns", "UTC")),
    "duration": ([dt.timedelta(1), dt.timedelta(0)], pa.duration("s")),
    "null": ([None, None], pa.null()),
    "list": ([[], [1, None]], pa.list_(pa.int32())),
    "large_list": ([[["a"], None], [[]]], pa.large_list(pa.list_(pa.string()))),
    "struct": ([{"a": 1, "b": ["x"]}, {"a": None, "b": None}], None),
    "map": ([[("k", 1), ("l", None)], []], pa.map_(pa.string(), pa.int64())),
    "dictionary": (["cat", "dog"], WORDS),
    "list_of_dictionary": ([["cat"], ["dog", None]], pa.list_(WORDS)),
    "struct_of_dictionary": ([{"a": "cat"}, {"a": "dog"}], pa.struct([("a", WORDS)])),
}


def assert_reads_as(source, rows):
    order = random.Random(0).choices(range(len(rows)), k=2 * len(rows))
    expected = [rows[at] for at in order]
    assert len(source) == len(rows)
    assert source.get_batch(order) == expected
    assert source.get_table(order).to_pylist() == expected
    assert list(source) == rows


@pytest.mark.parametrize("memory", ["1MiB", 1], ids=["held", "spilled"])
@pytest.mark.parametrize("name", COLUMNS)
def test_every_type_reads_as_pyarrow_reads_it(tmp_path, name, memory):
    values, type = COLUMNS[name]
    rows = []
    for at, part in enumerate([values, [None, *values[::-1]]]):
        path = write(tmp_path / f"{at}.parquet", pa.table({name: pa.array(part, type)}))
        rows += pq.read_table(path).to_pylist()
    assert_reads_as(shardwire.open(tmp_path, memory_cache_size=memory), rows)


def test_embeddings_of_a_fixed_size_keep_their_type(tmp_path):
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(np.arange(40, dtype="f4"), 4)})
    source = shardwire.open(write(tmp_path / "a.parquet", table, row_group_size=3))
    assert source.schema == table.schema
    assert_reads_as(source, table.to_pylist())


def test_dictionaries_within_lists_may_outgrow_their_index_type(tmp_path):
    rows = [{"tags": [f"tag {at}"]} for at in range(300)]
    for at in range(3):
        part = pa.Table.from_pylist(rows[at * 100 :][:100], pa.schema({"tags": pa.list_(WORDS)}))
        write(tmp_path / f"{at}.parquet", part)
    assert_reads_as(shardwire.open(tmp_path), rows)


def test_sparks_old_timestamps_are_read(tmp_path):
    table = pa.table({"at": [NOON, None]})
    path = write(tmp_path / "a.parquet", table, flavor="spark")
    assert_reads_as(shardwire.open(path), table.to_pylist())


def test_a_value_that_python_cannot_hold_names_its_column(tmp_path):
    table = pa.table({"at": pa.array([2**62], pa.timestamp("us"))})
    source = shardwire.open(write(tmp_path / "a.parquet", table))
    with pytest.raises(ConfigError, match=r"'at'.*get_table"):
        source[0]
    assert source.get_table([0]) == table


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_every_compression_is_read(tmp_path, compression, version):
    table = numbered(0, 50)
    options = {"compression": compression, "data_page_version": version, "row_group_size": 20}
    path = write(tmp_path / "a.parquet", table, **options)
    assert_reads_as(shardwire.open(path), table.to_pylist())


def test_empty_files_and_row_groups_hold_no_rows(tmp_path):
    table = numbered(0, 9)
    write(tmp_path / "a.parquet", table[:0])
    pq.ParquetWriter(tmp_path / "c.parquet", table.schema).close()
    with pq.ParquetWriter(tmp_path / "b.parquet", table.schema) as writer:
        for part in (table[:0], table[:4], table[:0], table[4:], table[:0]):
            writer.write_table(part)
    assert_reads_as(shardwire.open(tmp_path), table.to_pylist())
    assert ids(shardwire.open(tmp_path, where="id > 6")) == [7, 8]
    empty = shardwire.open(tmp_path / "c.parquet")
    assert (list(empty), empty.get_table([])) == ([], table[:0])


def test_a_row_group_for_each_row_is_read(tmp_path):
    table = numbered(0, 400)
    path = write(tmp_path / "a.parquet", table, row_group_size=1)
    assert_reads_as(shardwire.open(path), table.to_pylist())


def test_a_huge_row_group_is_cut_into_pages(tmp_path):
    count = 2 * parquet._MOST_PAGE_ROWS + 5
    table = pa.table({"id": np.arange(count)})
    path = write(tmp_path / "a.parquet", table, row_group_size=count)
    order = np.random.default_rng(0).permutation(count)
    assert shardwire.open(path, memory_cache_size="5MiB").get_table(order) == table.take(order)
    assert ids(shardwire.open(path, where=f"id IN (0, {count - 1})")) == [0, count - 1]


@pytest.fixture
def spark_folder(tmp_path):
    folder = write_parts(tmp_path / "my table.parquet", numbered(0, 30), 3)
    write(folder / "_temporary" / "0" / "part-9.parquet", numbered(90, 99))
    write(folder / ".spark-staging" / "part-8.parquet", numbered(80, 89))
    pq.write_metadata(numbered(0, 0).schema, folder / "_common_metadata")
    for name in ("_SUCCESS", "_committed_1", ".part-0.parquet.crc"):
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("ending", ["", "/", "/*", "/*.parquet", "/**/*.parquet", "/**"])
def test_markers_and_unfinished_files_are_left_out(spark_folder, ending):
    assert ids(shardwire.open(f"{spark_folder}{ending}")) == list(range(30))


def test_a_file_url_names_a_file_or_a_folder(spark_folder):
    assert len(shardwire.open(spark_folder.as_uri())) == 30
    assert ids(shardwire.open((spark_folder / "part-1.parquet").as_uri())) == list(range(10, 20))


def test_files_without_a_suffix_are_read_by_glob_and_format(tmp_path):
    write(tmp_path / "day=1" / "000000_0", numbered(0, 1))
    source = shardwire.open(tmp_path / "*" / "*", format="parquet", columns="day,id")
    assert list(source) == [{"day": 1, "id": 0}]


def test_a_delta_lake_folder_is_refused(spark_folder):
    (spark_folder / "_delta_log").mkdir()
    (spark_folder / "_delta_log" / "0.json").touch()
    with pytest.raises(ConfigError, match="Delta Lake"):
        shardwire.open(spark_folder)


def test_hive_partitions_become_columns(tmp_path):
    table = pa.table(
        {"id": range(4), "year": [9, 10, None, 9], "city": ["a/b c", "007", "é", None]}
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    source = shardwire.open(tmp_path)
    assert source.schema == pa.schema({"id": pa.int64(), "year": pa.int32(), "city": pa.string()})
    assert sorted(source, key=lambda row: row["id"]) == table.to_pylist()
    assert list(shardwire.open(tmp_path, columns="city", where="year > 9")) == [{"city": "007"}]


def test_partitions_count_at_any_depth_below_the_searched_folder(tmp_path):
    folder = tmp_path / "lr=1" / "t"
    for year in 1, 2:
        write(folder / f"y={year}/out/k=0/a.parquet", pa.table({"id": [year]}))
    rows = [{"id": year, "y": year, "k": 0} for year in (1, 2)]
    succeeds("snapshot", folder, "--output", tmp_path / "s")
    for path in folder, folder / "**/*.parquet", tmp_path / "s":
        assert list(shardwire.open(path)) == rows
    assert shardwire.open(folder, outer_partitions=[])[0] == {"id": 1, "k": 0}


def test_a_glob_reads_the_folders_that_spark_named_like_files(tmp_path):
    write(tmp_path / "a.parquet", numbered(0, 1))
    write(tmp_path / "b.parquet/part-0.parquet", numbered(1, 2))
    write(tmp_path / "b.parquet/_temporary/part-0.parquet", numbered(1, 2))
    write(tmp_path / "old/a.parquet", numbered(0, 1))
    assert (
        ids(shardwire.open(tmp_path / "*.parquet")) == ids(shardwire.open(tmp_path / "*")) == [0, 1]
    )


def test_files_that_are_partitioned_differently_are_named(tmp_path):
    write(tmp_path / "day=1" / "a.parquet", numbered(0, 1))
    write(tmp_path / "b.parquet", numbered(0, 1))
    with pytest.raises(ConfigError, match=r"b\.parquet .* nothing, but .*a\.parquet by day"):
        shardwire.open(tmp_path)


@pytest.mark.parametrize("other", [{"text": [1]}, {"text": ["a"], "more": [1]}, {}])
def test_files_whose_schemas_disagree_are_named(tmp_path, other):
    write(tmp_path / "a.parquet", numbered(0, 1))
    write(tmp_path / "b.parquet", pa.table({"id": [1], **other}))
    with pytest.raises(ConfigError, match=r"a\.parquet and .*b\.parquet disagree.*'(text|more)'"):
        shardwire.open(tmp_path)
    assert ids(shardwire.open(tmp_path, columns=["id"])) == [0, 1]


def test_column_order_required_marks_and_columns_of_nulls_are_no_disagreement(tmp_path):
    required = pa.list_(pa.field("element", pa.int64(), nullable=False))
    write(tmp_path / "a.parquet", pa.table({"id": [0], "v": [None]}))
    write(tmp_path / "b.parquet", pa.table({"v": pa.array([[1]], required), "id": [1]}))
    write(tmp_path / "c.parquet", pa.table({"id": [2], "v": [[None, 2]]}))
    rows = [{"id": 0, "v": None}, {"id": 1, "v": [1]}, {"id": 2, "v": [None, 2]}]
    assert_reads_as(shardwire.open(tmp_path), rows)


@pytest.mark.parametrize("kept", [0, 3, 12, 200, -9, -1])
def test_a_cut_file_is_named(tmp_path, kept):
    path = write(tmp_path / "cut.parquet", numbered(0, 100))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CorruptDataError, match=r"cut\.parquet is cut"):
        shardwire.open(path)


@pytest.mark.parametrize("data", [b"id,text\n1,a\n" * 9, b"PAR1" + b"\xff" * 40 + b"PAR1"])
def test_a_foreign_file_is_named(tmp_path, data):
    (tmp_path / "foreign.parquet").write_bytes(data)
    with pytest.raises(CorruptDataError, match=r"foreign\.parquet .* not Parquet"):
        shardwire.open(tmp_path)


def test_damage_is_noticed_where_a_file_has_checksums(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = write(tmp_path / "a.parquet", numbered(0, 100), **options)
    path.write_bytes(path.read_bytes().replace(b"row 50;", b"row 51;"))
    with pytest.raises(CorruptDataError, match=r"a\.parquet"):
        shardwire.open(path)[50]


def test_only_the_chosen_columns_are_read(tmp_path):
    path = write(tmp_path / "a.parquet", numbered(0, 20), row_group_size=10)
    damage_column(path, group=1, column=1)
    assert list(shardwire.open(path, columns=["id"])) == [{"id": at} for at in range(20)]
    source = shardwire.open(path)
    with pytest.raises(CorruptDataError, match=r"a\.parquet"):
        source[10]
    assert source[9] == {"id": 9, "text": "row 9;"}


def test_columns_come_in_the_order_asked_and_may_have_odd_names(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"a": [{"b": 1}], "a.b": [2], "": [3]}))
    assert list(shardwire.open(path, columns=["", "a.b"])[0].items()) == [("", 3), ("a.b", 2)]
    assert shardwire.open(path, columns="a")[0] == {"a": {"b": 1}}


@pytest.mark.parametrize(
    ("columns", "words"), [(["txet"], "'txet'.*text"), ([], "list of names"), (3, "list of names")]
)
def test_wrong_columns_are_refused(tmp_path, columns, words):
    with pytest.raises(ConfigError, match=words):
        shardwire.open(write(tmp_path / "a.parquet", numbered(0, 1)), columns=columns)
