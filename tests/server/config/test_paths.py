import os
from pathlib import Path

import pytest

import shardwire
from shardwire import ConfigError
from support.shards import write_shards

TRAIN = [b"t0", b"t1", b"t2"]
ODD_NAMES = ["with space", "données 数据", "a,b", "[x]", "me@2", "st*r", "year=2024", "\udcff"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("data/more").mkdir(parents=True)
    write_shards("data/train@3.bagz", TRAIN)
    write_shards("data/more/a.bag", [b"a"])
    write_shards("data/more/b.bagz", [b"b"])
    Path("data/notes.txt").write_text("not a shard")
    return tmp_path


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("data/train@3.bagz", TRAIN),
        ("data/train@*.bagz", TRAIN),
        (Path("data/train@3.bagz"), TRAIN),
        (b"data/train@3.bagz", TRAIN),
        ("~/data/train@3.bagz", TRAIN),
        ("data\\train@3.bagz", TRAIN),
        ("data", TRAIN),
        ("data/train-*", TRAIN),
        ("data/train-0000[02]-of-?????.bagz", [b"t0", b"t2"]),
        ("*/more/*", [b"a", b"b"]),
        ("data/more/b.bagz,data/more/a.bag", [b"b", b"a"]),
        (",data/more/b.bagz, data/train@3.bagz,,", [b"b", *TRAIN]),
        (["data/more/a.bag", Path("data/more"), "data/more/*z,data/*/a.*"], b"a a b b a".split()),
        ({"data/more/b.bagz", "data/more/a.bag"}, [b"a", b"b"]),
    ],
)
def test_every_form_of_paths_gives_its_files_in_order(paths, expected):
    assert list(shardwire.open(paths)) == expected


def test_two_stars_find_files_at_any_depth():
    assert list(shardwire.open("**/*.bagz", split="all")) == [b"b", *TRAIN]


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_real_names_need_no_escaping(folder, name, monkeypatch):
    os.rename("data", name)
    os.rename(f"{name}/more/a.bag", f"{name}/more/{name}.bag")
    assert list(shardwire.open(folder / name / "more" / f"{name}.bag")) == [b"a"]
    for rest in ("train@3.bagz", "train@*.bagz", "*.bagz", ""):
        assert list(shardwire.open(folder / name / rest)) == TRAIN
    monkeypatch.chdir(name)
    assert list(shardwire.open("train-*")) == TRAIN


def test_a_server_takes_odd_names_and_path_objects(folder):
    paths = [folder / f"{name}.bag" for name in ODD_NAMES]
    for path in paths:
        os.link("data/more/a.bag", path)
    with (
        shardwire.serve({"données": paths}) as server,
        shardwire.connect(server.endpoint, "données") as source,
    ):
        assert list(source) == [b"a"] * len(paths)
        assert source.shard_map.names[:2] == ("with space.bag", "données 数据.bag")


@pytest.mark.parametrize(("on_disk", "typed"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_accents_are_found_however_they_are_composed(on_disk, typed):
    os.rename("data", on_disk)
    assert list(shardwire.open(f"{typed}/more/a.bag,{typed}/train@3.bagz")) == [b"a", *TRAIN]


def test_a_folder_gives_files_with_upper_case_suffixes_too():
    os.rename("data/more/b.bagz", "data/more/c.BAGZ")
    assert list(shardwire.open("data/more")) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("paths", "pattern"),
    [
        ("data/gone.bagz", r"The file \S*data/gone.bagz does not exist"),
        ("data/gone", r"The file or folder \S*data/gone does not exist"),
        ("data/gone-*.bagz", r"No file matches \S*data/gone-\*.bagz"),
        ("data/gone@*.bagz", "such as .*gone-00000-of-00001.bagz"),
        ("data/train@8.bagz", "8 of 8 files do not exist: .* and 5 more"),
        ("data/train@0.bagz", "from 1 to 99,999 shards"),
        ("data/train@1000000000000.bagz", "from 1 to 99,999 shards"),
        ("data/notes.txt", "notes.txt has no suffix that shows its format.*bagz"),
        (".", "holds no file that ends in"),
        ("example://bucket/a.bagz", "is a URL"),
        ("a\0.bagz", "zero byte"),
        ([], "list of paths is empty"),
        ("", "list of paths is empty"),
        (" , ,", "list of paths is empty"),
        (None, "not NoneType"),
        ([7], "not int"),
    ],
)
def test_wrong_paths_get_one_line_that_names_the_cause(paths, pattern):
    with pytest.raises(ConfigError, match=pattern) as caught:
        shardwire.open(paths)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("paths", ["data/train@3.bagz", "data/train@*.bagz"])
def test_a_gap_in_a_sharded_name_is_named(paths):
    os.remove("data/train-00001-of-00003.bagz")
    with pytest.raises(ConfigError, match=r"train-00001-of-00003\.bagz does not exist"):
        shardwire.open(paths)


def test_a_star_does_not_choose_between_two_sets_of_shards():
    write_shards("data/train@2.bagz", TRAIN)
    with pytest.raises(ConfigError, match="sets of 2 and 3 shards"):
        shardwire.open("data/train@*.bagz")


def test_a_broken_link_among_matches_is_not_skipped():
    os.symlink("nowhere", "data/more/c.bag")
    with pytest.raises(ConfigError, match=r"c\.bag does not exist"):
        shardwire.open("data/more/*")


def test_a_pipe_is_refused_without_waiting_for_a_writer():
    os.mkfifo("pipe.bagz")
    with pytest.raises(ConfigError, match=r"pipe\.bagz is a pipe"):
        shardwire.open("pipe.bagz")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("data/train-{00000..2}-of-00003.bagz", TRAIN),
        ("data/train-0000{2..1}-of-*, data/more/a.bag", [b"t2", b"t1", b"a"]),
        ("n/{9..10}/{08..09}.bag", [b"9 08", b"9 09", b"10 08", b"10 09"]),
        ("{0..1}/{0..1}.bag", [b"0", b"1"]),
    ],
)
def test_brace_ranges_are_expanded_unless_the_name_exists(paths, expected):
    for folder in "n/9", "n/10", "{0..1}":
        os.makedirs(folder)
    for name in "9 08", "9 09", "10 08", "10 09":
        write_shards(f"n/{name.replace(' ', '/')}.bag", [name.encode()])
    for name in "01":
        write_shards(f"{{0..1}}/{name}.bag", [name.encode()])
    assert list(shardwire.open(paths)) == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("data/train-0000{1..3}-of-00003.bagz", "train-00003-of"),
        ("data/{0..9999}/{0..9999}.bag", "over 1,000,000 names"),
    ],
)
def test_a_wrong_brace_range_is_named(paths, message):
    with pytest.raises(ConfigError, match=message):
        shardwire.open(paths)
