import pytest

from shardwire import ConfigError
from shardwire_server.catalog.datasets import open_dataset
from shardwire_server.config.file import ConfigFile
from shardwire_server.config.spec import specs_from_arguments
from shardwire_server.formats.format import Host
from support.programs import run_python
from support.shards import write_shards

CONFIG = """\
# Données
[datasets.train]
paths = 'é x\\train@2.bagz'
layout = "interleaved"

[datasets.other]
paths = ["é x/other.bin"]
format = "bagz"
dictionary = 'é x\\words.txt'
"""


def read_config(path):
    entries = ConfigFile(path, {}).entries
    for entry in entries.values():
        if isinstance(entry, ConfigError):
            raise entry
    return entries


def described(path):
    return [open_dataset(*entry, Host()).description for entry in read_config(path).items()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_saved_on_windows_finds_paths_beside_itself(tmp_path, encoding, newline):
    (tmp_path / "é x").mkdir()
    write_shards(tmp_path / "é x" / "train@2.bagz", [b"a", b"b", b"c", b"d"])
    write_shards(tmp_path / "é x" / "other.bin", [b"e"])
    (tmp_path / "é x" / "words.txt").write_text("words")
    (tmp_path / "data.toml").write_text(CONFIG, encoding, newline=newline)
    train, other = described(tmp_path / "data.toml")
    assert (train.name, train.length, train.shard_map.interleaved) == ("train", 4, True)
    assert (other.name, other.length, other.details) == ("other", 1, {"dictionary": b"words"})


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (b'[dataset.a]\npaths = "a.bagz"', "'dataset' in .*; did you mean 'datasets'"),
        (b'[datasets.a]\npath = "a.bagz"', "'path' in .*; did you mean 'paths'"),
        (b'[datasets.a]\nPATHS = "a.bagz"', "did you mean 'paths'"),
        (b'[datasets.a]\nfiles = "a.bagz"', "needs the key 'paths', but has 'files'"),
        (b"[datasets.a]\npaths = []", "list of paths is empty"),
        (b"[datasets.a]\npaths = 3", "not int"),
        (b'[datasets]\npaths = "a.bagz"', "must be a table"),
        (b'[[datasets]]\npaths = "a.bagz"', r"one \[datasets.NAME\] table"),
        (b'[datasets."a b"]\npaths = "a.bagz"', "name 'a b' must"),
        (b"[datasets.a]\npaths = a.bagz", "not valid TOML.*line 2"),
        (b'[datasets.a]\npaths = "C:\\Users\\a.bagz"', "forward slashes"),
        (b'[datasets.a]\npaths = "x\\data.bagz"', "forward slashes"),
        (b'[datasets.a]\npaths = "data\\train.bagz"', "forward slashes"),
        (b'[datasets.a]\npaths = "\xe9.bagz"', "not UTF-8 at byte 22"),
    ],
)
def test_a_wrong_config_is_named_with_its_cause(tmp_path, text, pattern):
    (tmp_path / "data.toml").write_bytes(text)
    with pytest.raises(ConfigError, match=pattern) as caught:
        read_config(tmp_path / "data.toml")
    assert "data.toml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_config_finds_non_ascii_paths_under_an_ascii_locale(tmp_path):
    write_shards(tmp_path / "é.bag", [b"a"])
    (tmp_path / "data.toml").write_text('[datasets.a]\npaths = "é.bag"', "utf-8")
    code = """
        import sys
        from server.config.test_config import described
        print(described(sys.argv[1])[0].length)
    """
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_python(code, tmp_path / "data.toml", env=locale) == "1\n"


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.toml: No such file"):
        read_config(tmp_path / "gone.toml")


def test_a_misspelt_option_in_a_config_names_its_dataset_and_the_nearest(tmp_path):
    (tmp_path / "data.toml").write_text('[datasets.a]\npaths = "a.bagz"\nlayuot = "interleaved"')
    with pytest.raises(ConfigError, match=r"Dataset 'a': .*'layuot'.*did you mean 'layout'"):
        described(tmp_path / "data.toml")


def test_arguments_are_named_or_together_make_one_more_dataset():
    arguments = ["x-1.bag", "eval=a=b.bag", "./year=2024/x-2.bag"]
    specs = specs_from_arguments(arguments, ["format=bagz", "limits = separate"])
    assert {name: spec.paths for name, spec in specs.items()} == {
        "eval": ("a=b.bag",),
        "x": ("x-1.bag", "./year=2024/x-2.bag"),
    }
    for spec in specs.values():
        assert (spec.format, spec.options) == ("bagz", {"limits": "separate"})


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["data/train@8.bagz"], "train"),
        (["data\\train@*.bagz"], "train"),
        (["data/eval-*.bagz"], "eval"),
        (["train-00000-of-00002.bagz", "train-00001-of-00002.bagz"], "train"),
        (["part-000.bag", "part-001.bag"], "part"),
        (["imagenet21k.bag"], "imagenet21k"),
        (["data/train/"], "train"),
        (["train.bag,test.bag"], "default"),
        (["*.bag"], "default"),
    ],
)
def test_bare_paths_are_named_after_their_files(arguments, name):
    assert list(specs_from_arguments(arguments, [])) == [name]


@pytest.mark.parametrize(
    ("arguments", "options", "pattern"),
    [
        (["a=x.bag", "a=y.bag"], [], "'a' is defined twice"),
        (["a="], [], "list of paths is empty"),
        (["a=x.bag"], ["interleaved"], "KEY=VALUE"),
        (["a=x.bag"], ["paths=y.bag"], "not as an option"),
        ([], ["layout=interleaved"], "there are none"),
    ],
)
def test_wrong_arguments_are_named(arguments, options, pattern):
    with pytest.raises(ConfigError, match=pattern):
        specs_from_arguments(arguments, options)


def test_a_filter_may_run_over_several_lines(tmp_path):
    text = '[datasets.a]\npaths = "a.parquet"\nwhere = """year > 2020\nAND id < 50"""'
    (tmp_path / "data.toml").write_text(text)
    assert read_config(tmp_path / "data.toml")["a"].options["where"] == "year > 2020\nAND id < 50"
