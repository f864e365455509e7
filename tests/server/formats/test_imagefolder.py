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
