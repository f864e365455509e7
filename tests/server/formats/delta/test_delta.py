import datetime as dt
import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import shardwire
from shardwire import ConfigError, CorruptDataError
from shardwire.cli import app
from shardwire_server.formats.delta import log
from support.delta_logs import added, commit, table_of
from support.sample_cases import assert_case

# In a process of its own, since tests fork.
WRITER = """
import datetime as dt, pickle, sys, deltalake, pyarrow as pa
def write(rows, **options):
    deltalake.write_deltalake(sys.argv[1], pa.Table.from_pylist(rows), mode="append", **options)
day, time = dt.date(2024, 2, 29), dt.datetime(2024, 1, 2, tzinfo=dt.UTC)
places = ["west end", "50%/é", None, "007"]
rows = [dict(place=p, id=n, day=day, time=time, user={"a": n}) for n, p in enumerate(places)]
write(rows, partition_by=["place", "day"])
deltalake.DeltaTable(sys.argv[1]).delete("id = 0")
deltalake.DeltaTable(sys.argv[1]).create_checkpoint()
write([rows[0] | {"id": 9, "new": 0.5, "user": {"a": 1, "b": "x"}}], schema_mode="merge")
versions = [deltalake.DeltaTable(sys.argv[1], version=n).to_pyarrow_table() for n in (1, 2)]
sys.stdout.buffer.write(pickle.dumps([table.sort_by("id").to_pylist() for table in versions]))
sys.stdout.flush()
__import__("os")._exit(0)
"""


def by_id(source):
    return sorted(source, key=lambda row: row["id"])


def data_file(folder, number):
    pq.write_table(pa.table({"id": [number]}), path := folder / f"{number}.parquet")
    return path


@pytest.fixture
def table(tmp_path):
    commit(tmp_path, 0, *table_of({"id": "long"}), added(data_file(tmp_path, 0)))
    return tmp_path


def test_rows_are_the_live_ones(samples):
    assert assert_case(samples, "delta_overwrite_append_delete").version == 3


def test_partitions_new_columns_and_checkpoints_are_as_deltalake_has_them(tmp_path):
    written = subprocess.check_output([sys.executable, "-c", WRITER, tmp_path])
    before, after = pickle.loads(written)
    (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    source = shardwire.open(tmp_path)
    assert (by_id(source), list(source[0])) == (after, list(after[0]))
    assert by_id(shardwire.open(tmp_path, version="1")) == before
    chosen = shardwire.open(tmp_path, columns="id,day", where="new is null and place = '007'")
    assert list(chosen) == [{"id": 3, "day": dt.date(2024, 2, 29)}]
    for version in 0, 3:
        with pytest.raises(ConfigError, match=f"versions 1 to 2, not {version}"):
            shardwire.open(tmp_path, version=version)


def test_a_pickled_source_and_a_snapshot_keep_their_version(table):
    pickled = pickle.dumps(shardwire.open(table))
    taken = CliRunner().invoke(app, ["snapshot", str(table), "--output", str(table / "s.jsonl")])
    assert taken.exit_code == 0, taken.output
    commit(
        table, 1, {"remove": {"path": "0.parquet", "dataChange": True}}, added(data_file(table, 1))
    )
    assert list(shardwire.open(table)) == [{"id": 1}]
    assert list(shardwire.open(table / "s.jsonl")) == [{"id": 0}]
    assert CliRunner().invoke(app, ["check", str(table)]).exit_code == 0
    shutil.rmtree(table / "_delta_log")
    assert (list(copy := pickle.loads(pickled)), copy.version) == ([{"id": 0}], 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_a_table_after_its_parent(table):
    def read():
        log._replayed.clear()
        assert list(shardwire.open(table)) == [{"id": 0}]

    shardwire.open(table)
    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(60)
    child.kill()
    assert (child.exitcode, "deltalake" in sys.modules) == (0, False)


def test_deletion_vectors_are_refused_once_a_file_has_one(tmp_path):
    file = data_file(tmp_path, 0)
    commit(tmp_path, 0, *table_of({"id": "long"}, ["deletionVectors"]), added(file))
    assert list(shardwire.open(tmp_path)) == [{"id": 0}]
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "sizeInBytes": 34, "cardinality": 1}
    removed = {"remove": {"path": file.name, "dataChange": True}}
    commit(tmp_path, 1, removed, added(file, deletionVector=vector | {"offset": 1}))
    with pytest.raises(ConfigError, match="has deletion vectors"):
        shardwire.open(tmp_path)


def test_column_mapping_is_refused(tmp_path):
    protocol, metadata = table_of(
        {"id": "long"}, ["columnMapping"], **{"delta.columnMapping.mode": "name"}
    )
    schema = json.loads(metadata["metaData"]["schemaString"])
    names = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    schema["fields"][0]["metadata"] = names
    metadata["metaData"]["schemaString"] = json.dumps(schema)
    commit(tmp_path, 0, protocol, metadata, added(data_file(tmp_path, 0)))
    with pytest.raises(ConfigError, match="has column mapping"):
        shardwire.open(tmp_path)


def test_an_unknown_feature_is_refused(tmp_path):
    commit(tmp_path, 0, *table_of({"id": "long"}, ["rowShuffling"]), added(data_file(tmp_path, 0)))
    with pytest.raises(ConfigError, match="rowShuffling"):
        shardwire.open(tmp_path)


def test_a_file_outside_the_table_is_refused(table):
    commit(table, 1, added(table / "0.parquet", path="%2E%2E/0.parquet"))
    with pytest.raises(ConfigError, match="outside its folder"):
        shardwire.open(table)


def test_lost_and_cut_files_are_named(table):
    def refused(error, sentence):
        with pytest.raises(error, match=sentence):
            shardwire.open(table)

    totals = table / "_delta_log" / f"{0:020}.crc"
    totals.write_text('{"numFiles": 2, "tableSizeBytes": 9}')
    refused(CorruptDataError, "counts 2 files")
    totals.unlink()
    (table / "0.parquet").unlink()
    refused(ConfigError, r"0\.parquet.*vacuumed")
    commit(table, 2, added(data_file(table, 2)))
    refused(CorruptDataError, "lacks its commit 0+1.json")
    commit(table, 1)
    refused(CorruptDataError, "0+1.json is empty")
    (table / "_delta_log" / f"{1:020}.json").write_text('{"add": {"path": "1.parq')
    refused(CorruptDataError, f"cannot read {table}/_delta_log")


def test_a_table_may_be_named_like_a_file(tmp_path):
    (folder := tmp_path / "t.parquet").mkdir()
    commit(folder, 0, *table_of({"id": "long"}), added(data_file(folder, 0)))
    data_file(folder, 1)
    assert list(shardwire.open(folder)) == [{"id": 0}]


def test_names_of_columns_and_members_match_in_any_case(tmp_path):
    fields = [{"name": n, "type": "long", "nullable": True, "metadata": {}} for n in ("age", "new")]
    user = {"type": "struct", "fields": fields}
    users = {"type": "array", "elementType": user, "containsNull": True}
    by_name = {"type": "map", "keyType": "string", "valueType": user, "valueContainsNull": True}
    mapped = pa.array([[("k", {"AGE": 4})], None], pa.map_(pa.string(), pa.struct({"AGE": "i8"})))
    stored = {"ID": [1, 2], "User": [{"Age": 2}, None], "all": [[{"AGE": 3}], []], "m": mapped}
    pq.write_table(pa.table(stored), path := tmp_path / "a.parquet")
    columns = {"id": "long", "user": user, "All": users, "m": by_name}
    commit(tmp_path, 0, *table_of(columns), added(path))
    two, three, four = ({"age": age, "new": None} for age in (2, 3, 4))
    assert list(shardwire.open(tmp_path)) == [
        {"id": 1, "user": two, "All": [three], "m": [("k", four)]},
        {"id": 2, "user": None, "All": [], "m": None},
    ]
