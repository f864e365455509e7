"""What a folder or a glob finds is one whole dataset, or is refused."""

import os
import pickle
from pathlib import Path

import pytest

import shardwire
from shardwire import ConfigError, DatasetChangedError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Each file holds one record, which is its name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
            pq.write_table(pa.table({"name": [name]}), name)
        else:
            Path(name).write_bytes(pickle.dumps({"name": name}))
    return sorted(names)


def read(paths, **options):
    return [record["name"] for record in shardwire.open(paths, **options)]


def shards(stem, numbers, total, rest=".pkl"):
    return [f"{stem}-{number:05}-of-{total:05}{rest}" for number in numbers]


@pytest.mark.parametrize("paths", ["d", "d/*", "**/t-*.pkl", "d/t-0000[0-3]-of-*"])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (shards("d/t", [0, 2], 3), "one of 3 shards, but only 2 .* number 1\\."),
        (shards("d/t", [0, 1], 3), "number 2\\."),
        (shards("d/t", [1, 2], 3), "number 0\\."),
        (shards("d/t", [1, 3], 3), "number 2\\."),
        (shards("d/t", [0], 2, "-0a1b2c3d4e5f6071.pkl"), "number 1\\."),
        (shards("d/t", [0], 1) + shards("d/t", [0, 1], 2), "two copies"),
        (
            shards("d/t", [0], 1, "-0a1b2c3d.pkl") + shards("d/t", [0], 1, "-ffee0011.pkl"),
            "two cop",
        ),
    ],
)
def test_an_incomplete_or_doubled_set_opens_only_on_request_or_by_name(names, message, paths):
    names = write(*names)
    with pytest.raises(ConfigError, match=f"{message}.*allow_partial=true"):
        shardwire.open(paths)
    assert read(paths, allow_partial=True) == read(names) == names
    assert (
        shardwire.open(paths, allow_partial=True).fingerprint == shardwire.open(names).fingerprint
    )


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (shards("t", [1, 2, 3], 3), "."),
        (shards("t", [0, 1, 2], 2), "."),
        (["t-1-of-2.pkl", "t-2-of-2.pkl", "u_0_of_1.pkl"], "*"),
        (shards("t", [0], 2, "-0a1b2c3d.pkl") + shards("t", [1], 2, "-ffee0011.pkl"), "."),
        (shards("en/t", [0, 1], 2) + shards("fr/t", [0], 1), "*/*"),
        (shards("a/t", [0], 2) + shards("b/t", [1], 2), "*/*"),
        (shards("a/t", [0], 2) + shards("b/t", [1], 2), ["a", "b"]),
        (shards("t", [0, 1], 9), "t-0000[01]-of-*"),
        (shards("t", [0], 9), "*-00000-of-*"),
    ],
)
def test_a_whole_set_and_a_choice_of_shards_open(names, paths):
    assert write(*names) == read(paths)


def test_a_gap_is_not_filled_by_another_folders_set():
    write(*shards("en/t", [0, 1], 3), *shards("fr/t", [0, 2], 3))
    with pytest.raises(ConfigError, match=r"en/t.*number 2\."):
        shardwire.open("*/*")


@pytest.mark.parametrize("paths", ["lake", "lake/t", "lake/t/data/y=1", "lake/t/*/*/*", "link"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/00001-9c1f.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_a_table_with_a_log_opens_only_on_request_or_by_its_files(log, kind, paths):
    names = write("lake/t/data/y=1/0.parquet")
    os.symlink("lake/t/data", "link")
    before = shardwire.open(paths).fingerprint
    write(f"lake/t/{log}")
    with pytest.raises(ConfigError, match=f"lake/t is .*{kind}.*ignore_log=true"):
        shardwire.open(paths, format="parquet")
    assert shardwire.open(paths, ignore_log=True).fingerprint == before
    assert read(names) == names


def test_a_real_delta_table_is_refused_through_a_glob(samples):
    with pytest.raises(ConfigError, match="Delta Lake"):
        shardwire.open(samples / "more/delta/events/*.parquet")


def test_a_table_beside_one_with_a_log_or_with_other_metadata_opens():
    write("delta/_delta_log/0.json", "metadata/notes.json", "plain/metadata/info.json")
    assert write("plain/0.parquet") == read("plain")


def test_a_loop_of_links_does_not_repeat_rows():
    write("d/a/0.parquet")
    os.symlink("..", "d/a/up")
    with pytest.raises(ConfigError, match="leads back"):
        shardwire.open("d")
    assert len(shardwire.open("d", allow_partial=True)) > 1


def test_a_folder_that_cannot_be_read_is_not_passed_over(monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith(("/b", "/lost+found")):  # root may read every real folder
            raise PermissionError(13, "Permission denied")
        return real(path)

    first, *_ = write("d/a/0.pkl", "d/b/0.pkl", "d/lost+found/0.pkl")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ConfigError, match=r"Cannot list .*d/b: Permission denied"):
        shardwire.open("d/*/*")
    assert read("d/*/*", allow_partial=True) == read("d/[al]*/*") == [first]


@pytest.mark.parametrize(
    ("paths", "format"), [("d", None), ("d/*", None), ("d/t@*.pkl", None), ("d", "objects")]
)
def test_a_pickled_or_closed_source_keeps_its_listing(paths, format):
    write(*shards("d/t", [0, 1], 2))
    source = shardwire.open(paths, format=format)
    expected, pickled = list(source), pickle.dumps(source)
    source.close()
    write("d/a.pkl", *shards("d/t", [0], 3))
    assert list(pickle.loads(pickled)) == list(source) == expected
    Path("d/t-00000-of-00002.pkl").write_bytes(pickle.dumps("other"))
    with pytest.raises(DatasetChangedError):
        pickle.loads(pickled)[0]


def test_a_pickled_listing_is_compact():
    write("few/0", *(f"many/photographs/image-{number:06}.jpg" for number in range(2000)))
    few, many = (len(pickle.dumps(shardwire.open(p, format="objects"))) for p in ("few", "many"))
    assert many - few < 2000 * 30
