import gzip
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import shardwire
from shardwire_server.config.spec import spec_from_value
from shardwire_server.formats import FORMATS
from shardwire_server.formats.format import Host
from shardwire_server.formats.snapshot import take_snapshot
from shardwire_server.storage import snapshots
from shardwire_server.storage.listing import Listing
from support.shards import write_shards

RECORDS = [b"a", b"b", b"c", b"d"]
SECOND = "t-00001-of-00002.bag"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data-private").mkdir()  # its name starts like the served folder's
    write_shards(tmp_path / "data" / "t@2.bag", RECORDS)


def move_out(path):
    """Leaves a link in its place."""
    target = Path("data-private", Path(path).name).absolute()
    Path(path).rename(target)
    Path(path).symlink_to(target)


def confined(paths, **options):
    return shardwire.open(paths, follow_links=False, **options)


def refusal(link):
    return pytest.raises(shardwire.ConfigError, match=f"{link} is a link to .*follow_links=true")


def snapshot_of(paths, output="all.snapshot", **options):
    snapshots.write(output, take_snapshot(Listing(spec_from_value({"paths": paths, **options}))))
    return output


@pytest.mark.parametrize(
    ("paths", "format"),
    [
        ("data", None),
        ("data/", "bagz"),
        ("data", "objects"),
        ("data/*.bag", None),
        ("data/**/t-*", None),
        ("data/t-0000[01]-of-?????.bag", None),
        ("data/t@*.bag", None),
        ("data/t@2.bag", None),
    ],
)
def test_a_link_that_leaves_the_folder_is_followed_only_if_allowed(paths, format):
    before = confined(paths, format=format).fingerprint
    move_out(f"data/{SECOND}")
    with refusal(f"data/{SECOND}"):
        confined(paths, format=format)
    assert shardwire.open(paths, format=format).fingerprint == before
    assert shardwire.open(paths, format=format, follow_links="true").fingerprint == before


@pytest.mark.parametrize(("paths", "format"), [("data", "objects"), ("data/*/*/*.bag", None)])
def test_a_link_to_a_folder_is_the_one_that_is_named(paths, format):
    Path("data/more/deep").mkdir(parents=True)
    Path("data/more/deep/x.bag").touch()
    move_out("data/more")
    with refusal("data/more"):
        confined(paths, format=format)


@pytest.mark.parametrize("name", ["*.bag", "t@2.bag", "t-?.bag"])
def test_a_file_that_is_named_like_the_pattern_is_not_taken_as_named_outright(name):
    move_out(f"data/{SECOND}")
    Path(f"data/{SECOND}").rename(f"data/{name}")
    with refusal(re.escape(f"data/{name}")):
        confined(f"data/{name}")
    snapshot_of(f"data-private/{SECOND}", f"data/{name}")
    with pytest.raises(shardwire.ConfigError, match="is a snapshot, but is named like"):
        confined(f"data/{name}")


def test_paths_that_are_named_outright_are_followed():
    move_out(f"data/{SECOND}")
    assert list(confined(f"data/{SECOND}")) == RECORDS[2:]
    assert confined(f"data/{SECOND}", format="objects").keys() == [SECOND]


@pytest.mark.parametrize("paths", ["volume", "current", "current/*.bag"])
def test_a_kubernetes_volume_and_a_folder_that_is_a_link_are_followed(paths):
    Path("volume").mkdir()
    Path("data").rename("volume/..2024_01_01")
    Path("volume/..data").symlink_to("..2024_01_01")
    for name in os.listdir("volume/..data"):
        Path("volume", name).symlink_to(f"..data/{name}")
    Path("current").symlink_to("volume")
    assert list(confined(paths)) == RECORDS
    assert len(confined(paths.partition("/")[0], format="objects")) == 2


@pytest.mark.parametrize("target", [".env", ".git/config"])
@pytest.mark.parametrize(
    ("paths", "options"),
    [("data", {"format": "objects"}), ("data/x*", {"format": "tokens", "dtype": "uint8"})],
)
def test_a_visible_link_does_not_publish_a_hidden_file(paths, options, target):
    Path("data/.git").mkdir()
    Path("data", target).write_bytes(b"private")
    Path("data/x.npy").symlink_to(target)
    with refusal("data/x.npy"):
        confined(paths, **options)
    assert len(confined(paths, hidden=True, **options)) >= len(shardwire.open(paths, **options)) > 0


def test_a_link_that_is_no_part_of_the_dataset_does_no_harm():
    Path("data/README").touch()
    move_out("data/README")
    assert list(confined("data")) == RECORDS
    assert len(confined("data", format="objects", suffixes=".bag")) == 2


def test_separate_limits_obey_the_rule():
    Path("data/x.bin").write_bytes(b"ab")
    Path("data/limits.x.bin").write_bytes((2).to_bytes(8, "little"))
    move_out("data/limits.x.bin")
    with refusal("limits.x.bin"):
        confined("data/x*", format="bagz", limits="separate")
    assert list(confined("data/x.bin", format="bagz", limits="separate")) == [b"ab"]


@pytest.mark.parametrize("name", ["x.npy", "x.csv.gz", "x.mask"])
def test_token_files_sidecars_and_masks_obey_the_rule(name):
    Path("data/x.npy").write_bytes(bytes(8))
    Path("data/x.mask").write_bytes(bytes(4))
    Path("data/x.csv.gz").write_bytes(gzip.compress(b"0,4\n"))
    options = {"dtype": "uint16", "sidecar": True, "label_mask_paths": "data/*.mask"}
    assert len(confined("data/*.npy", **options)) == 1
    move_out(f"data/{name}")
    with refusal(name):
        confined("data/*.npy", **options)


@pytest.mark.parametrize("paths", ["table", "table/year=1"])
@pytest.mark.parametrize("name", ["year=1/x.parquet", "_common_metadata"])
def test_tables_and_their_metadata_obey_the_rule(paths, name):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path("table/year=1").mkdir(parents=True)
    pq.write_table(pa.table({"id": [1]}), "table/year=1/x.parquet")
    pq.write_metadata(pa.schema({"id": pa.int64()}), "table/_common_metadata")
    assert len(confined(paths)) == 1
    move_out(f"table/{name}")
    with refusal(name):
        confined(paths)


def test_a_file_that_is_swapped_between_listing_and_opening_is_refused():
    listing = Listing(spec_from_value({"paths": "data", "follow_links": False}))
    files = FORMATS["bagz"].list_files(listing)
    move_out(f"data/{SECOND}")
    with refusal(SECOND):
        FORMATS["bagz"].open(listing, files, np.ones(len(files.shards), bool), Host())


@pytest.mark.parametrize("mapped", [True, False])
def test_a_file_that_is_swapped_after_the_start_is_not_served(mapped, monkeypatch):
    monkeypatch.setattr("shardwire_server.formats.objects._MOST_MAPPED_FILES", 9 * mapped)
    Path("data/a").write_bytes(b"public")
    Path("data-private/a").write_bytes(b"secret")
    source = confined("data", format="objects")
    Path("data/a").unlink()
    Path("data/a").symlink_to("../data-private/a")
    assert source[0].data == b"public"


@pytest.mark.parametrize("format", ["bagz", "objects"])
def test_ordinary_files_need_no_real_path(format, monkeypatch):
    for number in range(200):
        Path(f"data/{number}.bag").touch()
    asked, realpath = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda p, **k: asked.append(p) or realpath(p, **k))
    confined("data", format=format)
    assert len(asked) < 10


@pytest.mark.parametrize("format", ["bagz", "objects"])
@pytest.mark.parametrize("output", ["all.snapshot", "data/.snapshot", "data-private/snapshot"])
def test_a_snapshot_obeys_the_rule(format, output):
    snapshot_of("data", output, format=format, follow_links=True)
    fingerprint = confined(output).fingerprint
    move_out(f"data/{SECOND}")
    with refusal(SECOND):
        confined(output)
    with refusal(SECOND):
        snapshot_of("data", format=format, follow_links=False)
    assert shardwire.open(output).fingerprint == fingerprint


def test_a_snapshot_that_names_no_folder_holds_each_file_to_its_own():
    header = {"shardwire_snapshot": 1, "format": "bagz", "count": 1}
    entry = [f"data/{SECOND}", os.path.getsize(f"data/{SECOND}"), "", ""]
    Path("old").write_text(f"{json.dumps(header)}\n{json.dumps(entry)}\n")
    assert list(confined("old")) == RECORDS[2:]
    move_out(f"data/{SECOND}")
    with refusal(SECOND):
        confined("old")
    assert list(shardwire.open("old")) == RECORDS[2:]


def test_a_snapshot_cannot_turn_the_rule_off():
    file = Path(snapshot_of("data", layout="concatenated"))
    file.write_text(file.read_text().replace('"layout": "concatenated"', '"follow_links": true'))
    move_out(f"data/{SECOND}")
    with refusal(SECOND):
        confined(file)


def test_the_option_is_true_or_false():
    with pytest.raises(shardwire.ConfigError, match="'follow_links' must be true or false"):
        shardwire.open("data", follow_links="inside")


@pytest.mark.parametrize("options", [{}, {"follow_links": None}, {"format": "objects"}])
def test_a_server_refuses_a_link_that_leaves_its_folder(options):
    move_out(f"data/{SECOND}")
    with refusal(SECOND):
        shardwire.serve({"train": {"paths": "data", **options}})


def test_a_server_follows_links_that_are_allowed_or_named_outright():
    move_out(f"data/{SECOND}")
    named = ["data/t-00000-of-00002.bag", f"data/{SECOND}"]
    datasets = {"allowed": {"paths": "data", "follow_links": True}, "named": named}
    with shardwire.serve(datasets) as server:
        for name in datasets:
            with shardwire.connect(server.endpoint, name) as source:
                assert list(source) == RECORDS
                assert source.fingerprint == shardwire.open("data").fingerprint
