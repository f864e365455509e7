"""Asking for a split gives that split or an error, and several never open as one unasked."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwire
from server.storage.test_file_sets import read, write
from shardwire import ConfigError
from shardwire_server.storage import splits
from support.commands import run


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("paths", ["d", "d/**/*.parquet"])
@pytest.mark.parametrize(
    "layout",
    [
        "d/data/{}-00000-of-00001.parquet",
        "d/plain_text/{}-00000-of-00001-0a1b2c3d.parquet",
        "d/default/{}/0000.parquet",
        "d/my_{}.parquet",
        "d/{}set.parquet",
        "d/{}2017/0.parquet",
        "d/{}_data/unit-test.parquet",
        "d/c4-{}.00000-of-00001.parquet",
    ],
)
def test_a_folder_of_splits_gives_the_one_that_is_asked_for(layout, paths):
    test, train = write(layout.format("test"), layout.format("train"))
    with pytest.raises(ConfigError, match=r"holds the splits test, train; .*split=all"):
        shardwire.open(paths)
    assert read(paths, split="train") == read(train, split="train") == [train]
    assert read([test, train], split="test") == read(test, split="test") == [test]
    assert read(paths, split="all") == read([test, train]) == [test, train]
    for wrong in (paths, "validation"), (test, "train"):
        with pytest.raises(ConfigError, match="Unknown split"):
            shardwire.open(wrong[0], split=wrong[1])


def test_splits_may_have_other_names():
    gen, sft = write(*(f"data/train_{n}-00000-of-00001.parquet" for n in ("gen", "sft")))
    with pytest.raises(ConfigError, match="splits train_gen, train_sft"):
        shardwire.open("data")
    assert read(".", split="train_sft") == [sft]
    _, more, val = write(*(f"d/{n}-00000-of-00001.pkl" for n in ("train", "unlabelled", "val")))
    assert (read("d", split="unlabelled"), read("d", split="validation")) == ([more], [val])
    assert read("data/*_gen-*") == [gen]


@pytest.mark.parametrize(
    "names",
    [
        ["d/split=test/0.parquet", "d/split=train/0.parquet"],
        ["d/code_train.pkl", "d/latest.pkl", "d/web_train.pkl"],
        ["d/en-00000-of-00001.pkl", "d/fr-00000-of-00001.pkl"],
    ],
)
def test_names_that_are_no_splits_open_together(names):
    assert write(*names) == read("d")


@pytest.mark.parametrize("format", [None, "objects"])
@pytest.mark.parametrize(
    "folders",
    [
        ("train2017", "val2017"),
        ("Train", "VAL"),
        ("TrainSet", "ValSet"),
        ("split=train", "split=val"),
        ("en/training", "en/valid"),
        ("seg_train", "seg_val"),
    ],
)
def test_a_splits_folder_is_known_however_it_is_written(folders, format):
    def names(paths, split):
        source = shardwire.open(paths, format=format, split=split)
        return list(map("d/{}".format, source.keys())) if format else [r["name"] for r in source]

    (train,), (val,) = (write(f"d/{folder}/0.parquet") for folder in folders)
    assert names("d", "train") == names("d", "Train") == [train]
    assert names("d", "validation") == names("d", "val") == [val]
    with pytest.raises(ConfigError, match="Unknown split 'test'"):
        names("d", "test")


@pytest.mark.parametrize(
    "layout", ["d/{}.parquet", "d/{}/0.parquet", "d/{}-00000-of-00001.parquet"]
)
@pytest.mark.parametrize(
    "names",
    [
        ("dev", "validation"),
        ("eval", "test"),
        ("val", "valid"),
        ("train", "unsupervised"),
        ("extra", "train"),
        ("train", "trainval"),
        ("train", "train_val"),
    ],
)
def test_distinct_splits_are_not_merged(names, layout):
    files = {name: write(layout.format(name)) for name in names}
    with pytest.raises(ConfigError, match=f"holds the splits {', '.join(names)};"):
        shardwire.open("d")
    assert {name: read("d", split=name) for name in names} == files


def test_numbered_sets_beside_a_split_keep_their_whole_names():
    names = "train", "validation_matched", "validation_mismatched"
    files = write(*(f"mnli/{name}-00000-of-00001.parquet" for name in names))
    assert [read("mnli", split=name) for name in names] == [[file] for file in files]
    with pytest.raises(ConfigError, match="Unknown split 'validation'"):
        shardwire.open("mnli", split="validation")


@pytest.mark.parametrize(
    ("names", "paths", "split"),
    [
        (["d/fit.pkl", "d/check.pkl"], "d", "train"),
        (["d/all.pkl"], "d", "train"),
        (["train/d/tr.pkl", "train/d/te.pkl"], "train/d", "train"),
        (["test/d/a.pkl"], "test/d/*", "test"),
        (["up/d/a.pkl"], "up/d", "up"),
        (["d/validation.pkl"], "d", "dev"),
        (["d/eval.pkl"], "d", "test"),
        (["d/val.pkl", "d/valid.pkl"], "d", "validation"),
        (["d/set=train/0.parquet", "d/set=test/0.parquet"], "d", "train"),
        (["d/train/web.parquet", "d/test/web.parquet"], "d", "web"),
        (["d/train/train.parquet", "d/train/val.parquet"], "d", "train"),
        (["eval/dev.pkl", "eval/test.pkl"], "eval", "eval"),
        (["d/split=test/y=1/0.parquet"], "d/split=test/y=1", "train"),
    ],
)
def test_a_split_that_no_name_shows_for_certain_is_refused(names, paths, split):
    write(*names)
    with pytest.raises(ConfigError, match=f"Unknown split '{split}'"):
        shardwire.open(paths, split=split)


def test_a_split_may_be_asked_for_by_any_name_of_its_own():
    check, fit, *years = write(*(f"d/{n}/0.parquet" for n in ("check", "fit", "train1", "train2")))
    assert read("d/[cf]*/*", split="fit") == [fit]
    assert read("d", split="check") == [check]
    assert (read("d", split="train"), read("d", split="train2")) == (years, years[1:])


@pytest.mark.parametrize("paths", ["d", "d/train", "d/train/*", "d/*/*.parquet"])
def test_words_within_a_splits_folder_are_no_splits(paths):
    names = write(*(f"d/train/{name}.parquet" for name in ("dev-tools", "unit-test", "web")))
    assert read(paths) == read(paths, split="train") == names
    with pytest.raises(ConfigError, match="Unknown split 'test'"):
        shardwire.open(paths, split="test")


def test_clear_splits_within_a_splits_folder_stay_apart():
    dev, test = write("d/eval/mmlu_dev.parquet", "d/eval/mmlu_test.parquet")
    with pytest.raises(ConfigError, match="splits eval/dev, eval/test;"):
        shardwire.open("d")
    assert (read("d", split="eval/dev"), read("d/eval", split="test")) == ([dev], [test])


def test_check_reads_the_sound_shards_of_a_damaged_split():
    write("d/train/en/0.parquet", "d/train/en/1.parquet", "d/test/en/0.parquet")
    Path("d/train/en/1.parquet").write_bytes(b"PAR1 and no more")
    checked = run("check", Path("d").absolute(), "--option", "split=train")
    assert b"1 problem; 1 record could be read" in checked.stderr


def test_objects_are_refused_where_two_topmost_folders_are_splits():
    write("d/README", "d/train/bus/1", "d/train/train/2", "d/annotations/3")
    assert len(shardwire.open("d", format="objects")) == 4
    write("d/val/bus/4", "d/val/train/5")
    with pytest.raises(ConfigError, match="splits train, val;"):
        shardwire.open("d", format="objects")
    assert shardwire.open("d", format="objects", split="val").keys() == ["val/bus/4", "val/train/5"]
    assert len(shardwire.open("d", format="objects", split="all")) == 6
    assert len(shardwire.open("d/val", format="objects")) == 2
    assert len(shardwire.open("d/val", format="objects", split="val")) == 2
    with pytest.raises(ConfigError, match="Unknown split 'train'"):
        shardwire.open("d/val", format="objects", split="train")


WORDS = st.sampled_from(["train", "validation", "dev", "test", "eval", "unsupervised", "fit", "te"])


@given(
    st.sets(WORDS, min_size=1),
    WORDS,
    st.sampled_from(["/d/", "/train/d/", "/test/x/d/", "s3://dev/d/", "/d/train/", "/data/"]),
    st.sampled_from(["{}", "{}set", "{}2017", "my_{}", "my{}", "{}-00000-of-00001"]),
    st.sampled_from(["{}.parquet", "{}/0.parquet", "en/{}/a/0.parquet", "split={}/0.parquet"]),
    st.sampled_from([str.lower, str.title, str.upper]),
)
def test_no_layout_gives_the_files_of_another_split(present, wanted, root, name, layout, case):
    files = [root + layout.format(case(name.format(split))) for split in sorted(present)]
    try:
        chosen = splits.chosen(files, [root], wanted)
    except ConfigError:
        return
    if not (Path(root).name == wanted and all(chosen)):  # the folder's own name may say so
        assert chosen == [split == wanted for split in sorted(present)]
