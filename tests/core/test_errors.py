import pickle

import pytest

import shardwire
from shardwire_core.errors import error_named, unknown_name


@pytest.mark.parametrize(
    "kind",
    ["ConfigError", "UnavailableError", "AuthError", "CorruptDataError", "DatasetChangedError"],
)
def test_an_error_keeps_its_class_and_text_across_processes(kind):
    error = pickle.loads(pickle.dumps(error_named(kind, "A sentence.")))
    assert (type(error), str(error)) == (getattr(shardwire, kind), "A sentence.")
    assert isinstance(error, shardwire.ShardwireError)


def test_an_error_that_only_a_newer_server_knows_is_still_ours():
    assert type(error_named("NewError", "A sentence.")) is shardwire.ShardwireError


@pytest.mark.parametrize(
    ("name", "known", "hint"),
    [
        ("trian", ["eval", "train"], "did you mean 'train'?"),
        ("mnist", ["MNIST", "train"], "did you mean 'MNIST'?"),
        ("zzz", ["train", "eval"], "choose from 'eval', 'train'."),
        ("zzz", [], "there are none."),
    ],
)
def test_an_unknown_name_gets_the_nearest_or_all(name, known, hint):
    assert str(unknown_name("dataset", name, known)) == f"Unknown dataset {name!r}; {hint}"
