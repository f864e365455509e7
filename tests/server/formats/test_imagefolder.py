import pytest

import shardwire
from shardwire import ConfigError
from support.commands import succeeds
from support.part_files import write_files

# In torchvision's order: by class, then by folder, then by name.
NAMES = ["B/1.png", "a/10.JPG", "a/2.jpg", "a/z.jpg", "a/b/0.jpg", "a-b/1.webp"]
LABELS = [0, 1, 1, 1, 1, 2]


def read(paths, **options):
    with shardwire.open(paths, format="imagefolder", **options) as source:
        return source.map(str).classes, [(it["image"].decode(), it["label"]) for it in source]


def test_labels_and_order_are_torchvisions_and_litter_changes_neither(tmp_path):
    litter = ["a/._2.jpg", ".ipynb_checkpoints/1.jpg", "__MACOSX/a/._2.jpg", "a/n.txt", "top.jpg"]
    write_files(tmp_path, NAMES + litter)
    expected = ["B", "a", "a-b"], list(zip(NAMES, LABELS, strict=True))
    assert read(tmp_path) == read(f"{tmp_path}/**") == expected
    with shardwire.open(tmp_path, format="imagefolder") as source:
        assert source.keys() == NAMES


@pytest.mark.parametrize("names", [NAMES, ["only/deep/1.jpg"]])
def test_a_snapshot_keeps_the_labels(tmp_path, names):
    folder = write_files(tmp_path / "images", names)
    expected = read(folder)
    succeeds(
        "snapshot", folder, "--option", "format=imagefolder", "--output", tmp_path / "a.snapshot"
    )
    write_files(folder, ["A/1.jpg"])
    assert read(tmp_path / "a.snapshot") == expected


def test_a_class_without_images_is_refused_unless_the_classes_are_given(tmp_path):
    write_files(tmp_path, ["a/1.jpg", "c/1.jpg", "d/notes.txt"])
    (tmp_path / "b").mkdir()
    with pytest.raises(ConfigError, match="the folders b, d hold no image"):
        read(tmp_path)
    assert read(tmp_path, classes="a,b,c") == (["a", "b", "c"], [("a/1.jpg", 0), ("c/1.jpg", 2)])
    with pytest.raises(ConfigError, match="lacks the folders c"):
        read(tmp_path, classes=["a"])
    with pytest.raises(ConfigError, match="distinct names"):
        read(tmp_path, classes=["a", "c", "a"])


def test_other_labels_are_other_data(tmp_path):
    write_files(tmp_path, ["a/1.jpg", "b/1.jpg"])
    sources = [shardwire.open(tmp_path, format="imagefolder", classes=it) for it in ("a,b", "b,a")]
    assert sources[0].fingerprint != sources[1].fingerprint


def test_classes_lie_below_splits_and_are_the_same_in_each(tmp_path):
    names = ["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/2.jpg"]
    write_files(tmp_path, names)
    with pytest.raises(ConfigError, match="holds the splits train, val"):
        read(tmp_path)
    expected = list(zip(names, [0, 1, 1], strict=True))
    assert read(tmp_path, split="train") == (["cat", "dog"], expected[:2])
    assert read(tmp_path, split="val") == (["cat", "dog"], expected[2:])
    assert read(tmp_path, split="all") == (["cat", "dog"], expected)
    assert read(f"{tmp_path}/*/*/*.jpg", split="all") == (["cat", "dog"], expected)
    assert read([tmp_path / "train", tmp_path / "val"]) == (["cat", "dog"], expected)


def test_a_class_may_be_called_train(tmp_path):
    write_files(tmp_path, ["bus/1.jpg", "train/1.jpg"])
    assert read(tmp_path)[0] == ["bus", "train"]


def test_images_without_subfolders_are_refused(tmp_path):
    write_files(tmp_path, ["1.jpg"])
    with pytest.raises(ConfigError, match="no subfolder"):
        read(tmp_path)
    with pytest.raises(ConfigError, match="is not a folder"):
        read(tmp_path / "1.jpg")


def labels(paths, split):
    classes, images = read(paths, split=split)
    return " ".join(classes), [label for _, label in images]


@pytest.mark.parametrize("glob", ["", "/**/*.jpg"])
@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("training_set", "test_set"), ("a_train/a_train", "a_test/a_test")],
)
def test_a_class_has_one_label_in_every_split(tmp_path, train, test, glob):
    write_files(tmp_path, [f"{train}/cat/1.jpg", f"{train}/dog/1.jpg", f"{test}/dog/1.jpg"])
    path = f"{tmp_path}{glob}"
    assert labels(path, "test") == ("cat dog", [1])
    write_files(tmp_path, [f"{test}/ant/1.jpg"])
    assert labels(path, "train") == ("cat dog", [0, 1])
    assert labels(path, "test") == ("cat dog ant", [2, 1])
    assert labels(path, "all") == ("cat dog ant", [2, 1, 0, 1])
    with pytest.raises(ConfigError, match="holds the splits"):
        read(path)


@pytest.mark.parametrize("glob", ["", "/**/*.jpg"])
def test_images_outside_a_class_do_not_turn_splits_into_classes(tmp_path, glob):
    write_files(tmp_path, ["train/cat/1.jpg", "train/dog/1.jpg", "train/preview.jpg", "top.jpg"])
    path = f"{tmp_path}{glob}"
    assert labels(path, "train") == labels(path, "all") == ("cat dog", [0, 1])
    write_files(tmp_path, ["val/dog/1.jpg", "extra/cat/1.jpg"])
    assert labels(path, "all") == ("cat dog", [0, 0, 1, 1])
    write_files(tmp_path, ["test/1.jpg"])
    assert labels(path, "val") == ("cat dog", [1])
    for split in "test", "all":
        with pytest.raises(ConfigError, match="/test has no subfolder"):
            read(path, split=split)


def test_a_split_may_be_the_named_folder_or_lie_below_the_classes(tmp_path):
    write_files(
        tmp_path, ["val/bus/1.jpg", "val/train/1.jpg", "b/cat/train/1.jpg", "b/dog/val/1.jpg"]
    )
    assert labels(tmp_path / "val", "val") == ("bus train", [0, 1])
    write_files(tmp_path, ["b/cat/val/1.jpg"])
    assert labels(tmp_path / "b", "val") == ("cat dog", [0, 1])
