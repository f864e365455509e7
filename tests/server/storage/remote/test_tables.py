import numpy as np
import pytest

import shardwire
from support.parquet_files import ids, numbered, write


def upload(store, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return store.bucket({f"table/{path.relative_to(folder)}": path.read_bytes() for path in files})


def assert_same(source, local):
    order = np.random.default_rng(0).integers(0, len(local), 200)
    assert (source.fingerprint, source.codecs) == (local.fingerprint, local.codecs)
    assert source.get_table(order) == local.get_table(order)


@pytest.fixture
def folder(tmp_path):
    for day in range(3):
        table = numbered(100 * day, 100 * day + 100)
        write(tmp_path / f"day={day}" / "a.parquet", table, row_group_size=40)
    write(tmp_path / "_temporary" / "0" / "day=0" / "b.parquet", numbered(900, 999))
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


@pytest.mark.parametrize("ending", ["", "/", "/day=*/*", "/**/*.parquet"])
def test_a_partitioned_folder_reads_as_it_does_on_disk(moto, folder, ending):
    source = shardwire.open(f"s3://{upload(moto, folder)}/table{ending}", **moto.options)
    assert ids(source) == list(range(300))
    assert_same(source, shardwire.open(folder))


def test_a_server_filters_a_table_in_a_store(moto, folder):
    options = {"columns": ["text", "day"], "where": "day > 0 AND id < 250"}
    paths = f"s3://{upload(moto, folder)}/table/"
    with (
        shardwire.serve({"train": {"paths": paths, **options, **moto.options}}) as server,
        shardwire.connect(server.endpoint) as source,
    ):
        assert len(source) == 150
        assert_same(source, shardwire.open(folder, **options))


@pytest.mark.parametrize("case", ["w232_multi_file", "w232_mnist_like", "w154_multi_page"])
def test_carbondata_reads_as_it_does_on_disk(moto, samples, case):
    folder = samples / "carbon" / case
    source = shardwire.open(f"s3://{upload(moto, folder)}/table", **moto.options)
    assert_same(source, shardwire.open(folder))


@pytest.mark.parametrize("name", ["cut.parquet", "cut.carbondata"])
def test_a_cut_object_is_named(moto, name):
    address = f"s3://{moto.bucket({name: b'PAR1 and no more'})}/{name}"
    with pytest.raises(shardwire.CorruptDataError, match=address):
        shardwire.open(address, **moto.options)


def test_an_object_that_is_replaced_while_open_is_named(moto, folder):
    bucket = upload(moto, folder)
    source = shardwire.open(f"s3://{bucket}/table/", cache_size=0, **moto.options)
    moto.put(bucket, {"table/day=1/a.parquet": (folder / "day=2" / "a.parquet").read_bytes()})
    with pytest.raises(shardwire.DatasetChangedError, match="day=1"):
        source[150]
