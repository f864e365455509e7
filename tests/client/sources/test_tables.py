"""A table as a Source: here, served, in a cluster and from the command line."""

import io
import pickle
import shutil
import threading

import grpc
import numpy as np
import pyarrow as pa
import pytest

import shardwire
from support.cluster import Node, endpoints, parts, running
from support.commands import run, succeeds
from support.parquet_files import damage_column, ids, numbered, write, write_parts
from support.wire import Wire

TABLE = numbered(0, 600)
ROWS = TABLE.to_pylist()
ORDER = np.random.default_rng(0).integers(0, 600, 900)
# Mostly tiny, and every twentieth 200 kB.
SKEWED = pa.table(
    {
        "id": range(400),
        "blobs": [[bytes([at % 251]) * (9 if at % 20 else 200_000)] for at in range(400)],
    }
)
TINY_FILE = (
    "504152311506152415245c150415001504150015041500121c000000040101000000000000000200000000000000"
    "1504192c35001806736368656d611502001504250218026964001604191c191c26001c1504192506001918026964"
    "15001604165416542608491c150015001502003c2906192600040000001654160426081654002820706172717565"
    "742d6370702d6172726f772076657273696f6e2032372e302e30191c1c0000007c00000050415231"
)
PINNED = [
    "v1-1f9cc6bf8678813fe0a08c477765d458",
    "v1-65658e28211b15e6ecafc0131914fd2a",
    "v1-8368a1c1f4bd6836c48a5a6d03369eaf",
    "v1-8368a1c1f4bd6836c48a5a6d03369eaf",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("table"), TABLE, 3, row_group_size=70)


@pytest.fixture(scope="module")
def paths(tmp_path_factory, folder):
    skewed = write(tmp_path_factory.mktemp("skewed") / "a.parquet", SKEWED, row_group_size=50)
    return {"train": folder, "skewed": skewed}


@pytest.fixture(scope="module")
def endpoint(paths):
    with running(Node(*(f"{name}={path}" for name, path in paths.items()))) as [server]:
        yield server.endpoint


@pytest.fixture(params=["remote", "local"])
def reach(request, paths, endpoint):
    if request.param == "local":
        return lambda name: shardwire.open(paths[name])
    return lambda name: shardwire.connect(endpoint, name, timeout=30)


def test_rows_are_dicts_and_tables_are_arrow(reach):
    source = reach("train")
    assert (len(source), source[-1], source.schema) == (600, ROWS[-1], TABLE.schema)
    assert source.get_batch(ORDER) == TABLE.take(ORDER).to_pylist()
    assert source.get_table(ORDER) == TABLE.take(ORDER)
    assert source.get_table([]) == TABLE[:0]
    with pytest.raises(IndexError):
        source.get_table([600])
    with pytest.raises(TypeError):
        source.get_table([0.5])


def test_slices_and_selections_are_tables_and_get_table_ignores_map(reach):
    source = reach("train").map(lambda row: -row["id"])[100::2].select([5, 0, 7])[::-1]
    assert list(source) == [-114, -100, -110]
    assert source.get_table([0, -1]) == TABLE.take([114, 110])
    assert pickle.loads(pickle.dumps(reach("train")[10:])).get_table([500]) == TABLE.take([510])
    assert source.map(str).get_table([1]) == TABLE.take([100])


def test_tables_can_be_joined(reach):
    source = reach("train")
    joined = shardwire.concat([source[590:], reach("skewed"), source])
    assert ids(joined.get_batch([410, 0, 11, 9])) == [0, 590, 1, 599]


@pytest.mark.parametrize("order", [np.arange(400)[::-1], ORDER % 400], ids=["reversed", "random"])
def test_a_read_keeps_its_budget_when_rows_are_skewed(reach, order):
    source, rows = reach("skewed"), []
    while len(rows) < len(order):
        read = source._view.read(order[len(rows) :], 450_000, threading.Event()).values[:]
        assert 0 < sum(len(row["blobs"][0]) for row in read) <= 450_000
        rows += read
    assert rows == SKEWED.take(order).to_pylist()


def test_rows_larger_than_the_budget_still_arrive(reach):
    with reach("skewed").stream([[0, 1, 20], [40]], max_bytes=1000) as batches:
        assert list(map(ids, batches)) == [[0, 1, 20], [40]]


def test_get_table_spans_many_messages(reach):
    order = np.arange(3000) % 400
    assert reach("skewed").get_table(order) == SKEWED.take(order)


def test_a_cluster_gives_the_same_table_even_if_a_server_holds_nothing(tmp_path):
    for at in range(2):
        write(tmp_path / f"day={at}" / "a.parquet", TABLE[at * 300 :][:300], row_group_size=70)
    options = {"columns": "day,id", "where": "id >= 100"}
    nodes = parts(tmp_path, servers=3, replicas=1)
    for node in nodes:
        node.arguments += tuple(f"--option={key}={value}" for key, value in options.items())
    local, order = shardwire.open(tmp_path, **options), ORDER % 500
    with running(*nodes), shardwire.connect(endpoints(nodes), timeout=30) as source:
        assert (source.fingerprint, source.schema) == (local.fingerprint, local.schema)
        rows = [{"day": id // 300, "id": id} for id in (order + 100).tolist()]
        assert source.get_batch(order) == source.get_table(order).to_pylist() == rows


def test_get_table_is_unchanged_when_a_replica_dies(folder):
    with (
        running(*parts(folder, servers=2, replicas=2)) as nodes,
        shardwire.connect(endpoints(nodes), timeout=30) as source,
    ):
        assert source.get_table(ORDER) == TABLE.take(ORDER)
        nodes[0].kill()
        assert source.get_table(ORDER) == TABLE.take(ORDER)


def test_a_file_that_changes_while_served_never_gives_its_new_rows(tmp_path):
    write_parts(tmp_path, TABLE, 3, row_group_size=100)
    with (
        running(Node(f"train={tmp_path}")) as [server],
        shardwire.connect(server.endpoint) as source,
    ):
        assert source[0] == ROWS[0]
        write(tmp_path / "part-0.parquet", numbered(1000, 1900), row_group_size=100)
        write(tmp_path / "new", numbered(1000, 1200)).replace(tmp_path / "part-1.parquet")
        (tmp_path / "part-2.parquet").unlink()
        assert source[1] == ROWS[1]
        with pytest.raises(shardwire.DatasetChangedError, match="part-0"):
            source[150]
        assert [source[350], source[550]] == [ROWS[350], ROWS[550]]


def test_fingerprints_are_pinned_and_do_not_depend_on_the_folder(tmp_path):
    # A file's bytes name the pyarrow that wrote it, so this one is kept as it is.
    path = tmp_path / "a" / "day=1" / "a.parquet"
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes.fromhex(TINY_FILE))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    for folder in (tmp_path / "a", tmp_path / "b"):
        options = [{}, {"columns": "id"}, {"where": "id>=0"}, {"where": " id >= 0 "}]
        found = [shardwire.open(folder, **each).fingerprint for each in options]
        assert found == PINNED


def test_partitions_compared_as_text_have_the_fingerprint_of_0_1_0(tmp_path):
    for month in ("09", "10"):
        (tmp_path / f"month={month}").mkdir()
        (tmp_path / f"month={month}" / "a.parquet").write_bytes(bytes.fromhex(TINY_FILE))
    assert shardwire.open(tmp_path).fingerprint == "v1-53d253aa0d97b7b3885279a306bb4b6b"
    source = shardwire.open(tmp_path, where="month < '9'", text_partitions=True)
    assert (source.fingerprint, len(source)) == ("v1-43d3d723ca703af2da642955017fdebd", 4)


@pytest.fixture
def wire(endpoint):
    with Wire(endpoint) as wire:
        yield wire


def rows_in(streams):
    return [row for each in streams for row in pa.ipc.open_stream(each).read_all().to_pylist()]


def test_plain_get_gives_an_arrow_stream_for_each_row(wire):
    records = wire.get("train", [9, 300, -1, 9])
    assert [rows_in([each]) for each in records] == [[ROWS[at]] for at in (9, 300, -1, 9)]


def test_plain_get_gives_all_small_rows_after_a_large_one(wire):
    assert len(wire.get("skewed", [0])) == 1
    assert ids(rows_in(wire.get("skewed", [1, 2] * 500))) == [1, 2] * 500


def test_plain_get_keeps_its_budget(wire):
    records = wire.get("train", range(600), max_bytes=5000)
    assert 4000 < sum(map(len, records)) <= 5000
    assert rows_in(records) == ROWS[: len(records)]
    with pytest.raises(grpc.RpcError, match="exceed 64 MiB"):
        wire.get("skewed", [0] * 400)


def test_the_get_command_prints_rows_or_writes_arrow_streams(endpoint):
    command = "get", endpoint, 7, 400, "--dataset", "train"
    assert succeeds(*command) == f"{ROWS[7]}\n{ROWS[400]}\n"
    raw = io.BytesIO(run(*command, "--raw").stdout)
    assert rows_in([raw, raw]) == [ROWS[7], ROWS[400]]


def test_the_bench_command_measures_a_table(endpoint):
    assert "600 records" in succeeds("bench", endpoint, "--dataset", "train", "--seconds", 0.1)


def test_the_check_command_counts_the_rows_that_damage_costs(folder, tmp_path):
    assert succeeds("check", folder) == "ok: 600 records in 3 shards\n"
    write_parts(tmp_path, TABLE, 3, row_group_size=70)
    damage_column(tmp_path / "part-1.parquet", group=1, column=0)
    (tmp_path / "part-2.parquet").write_bytes(b"PAR1")
    result = run("check", tmp_path)
    assert result.returncode == 1
    assert b"part-1.parquet" in result.stdout and b"part-2.parquet" in result.stdout
    assert b"330 records" in result.stderr
