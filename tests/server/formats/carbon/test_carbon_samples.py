"""Files that Apache's writers made, against the rows that its Java reader returned."""

import datetime
import decimal
import gzip
import json

import numpy as np
import pytest

import shardwire
from support.cluster import Node, endpoints, parts, running

CASES = """
    public_presto_arrays public_pycarbon_binary public_pycarbon_mnist
    w154_complex w154_mnist_like w154_multi_page w154_nested w154_numeric_encodings
    w154_primitives_snappy w232_array_types w232_complex w232_complex_dict w232_long_varchar
    w232_mnist_like w232_multi_blocklet w232_multi_file w232_multi_page w232_nested
    w232_numeric_encodings w232_numeric_nulls w232_one_row w232_only_dimensions w232_only_measures
    w232_primitives_gzip w232_primitives_snappy w232_primitives_zstd_dict w232_sorted_inverted
    w232_sorted_inverted_dict w232_sorted_no_nulls
""".split()  # noqa: SIM905
REMOTE = ["w232_primitives_zstd_dict", "w232_nested", "w154_complex", "w232_multi_page"]


def expected(folder):
    [path] = folder.glob("expected.jsonl*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return [json.loads(line) for line in lines]


def as_json(value):
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    if isinstance(value, datetime.datetime):
        return value.isoformat(timespec="milliseconds")
    return value.isoformat()


def assert_same(rows, wanted):
    """As text, which tells 1 from 1.0 and True, and has the columns' order."""
    for at, (row, other) in enumerate(zip(rows, wanted, strict=True)):
        assert json.dumps(row, default=as_json) == json.dumps(other), f"row {at}"


def test_no_sample_is_left_out(samples):
    assert {path.name for path in (samples / "carbon").iterdir() if path.is_dir()} == set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_table_has_exactly_the_rows_of_the_java_reader(samples, case):
    folder = samples / "carbon" / case
    with shardwire.open(folder) as source:
        assert_same(source.get_table(range(len(source))).to_pylist(), expected(folder))


@pytest.fixture(scope="module")
def carbon_server(samples):
    with running(Node(*(f"{case}={samples}/carbon/{case}" for case in REMOTE))) as [server]:
        yield server


@pytest.mark.parametrize("case", REMOTE)
def test_shuffled_records_from_a_server_are_the_same_rows(samples, carbon_server, case):
    rows = expected(samples / "carbon" / case)
    indices = np.random.default_rng(0).integers(len(rows), size=500)
    with shardwire.connect(carbon_server.endpoint, case) as source:
        assert_same(source.get_batch(indices), [rows[at] for at in indices])


def test_cluster_gives_the_same_rows_after_a_replica_dies(samples):
    folder = samples / "carbon" / "w232_multi_file"
    rows = expected(folder)
    with (
        running(*parts(folder, servers=3, replicas=2)) as nodes,
        shardwire.connect(endpoints(nodes), "train", timeout=30) as source,
    ):
        assert_same(list(source), rows)
        nodes[0].kill()
        assert_same(source.get_table(range(len(rows))[::-1]).to_pylist(), rows[::-1])


@pytest.mark.parametrize("case", ["w232_nested", "w232_sorted_inverted_dict"])
def test_each_column_can_be_read_alone(samples, case):
    folder = samples / "carbon" / case
    rows = expected(folder)
    for name in rows[0]:
        with shardwire.open(folder, columns=[name]) as source:
            assert_same(list(source), [{name: row[name]} for row in rows])
