from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import pytest

from shardwire import ConfigError
from shardwire_server.config.options import Name, Natural, Options, Path, Paths, parse


class Sample(Options):
    flag: bool = True
    seed: int | None = None
    count: Natural = 0
    layout: Literal["flat", "nested"] = "flat"
    hidden: bool | Literal["markers"] = False
    name: Name | None = None
    path: Path | None = None
    paths: Paths = ()
    anything: Any = None


@pytest.mark.parametrize(
    ("key", "forms", "expected"),
    [
        ("flag", [False, 0, np.False_, "false", " No ", "OFF", "0"], False),
        ("flag", [None, "yes"], True),
        ("seed", [-1000, np.int16(-1000), " -1_000 "], -1000),
        ("seed", [2**70], 2**70),
        ("layout", ["nested", " Nested"], "nested"),
        ("hidden", ["markers", "Markers "], "markers"),
        ("name", ["é", " é\n"], "é"),
        ("path", [" a b", PurePath(" a b")], " a b"),
        ("paths", [["a", PurePath("b")], {"b", "a"}], ("a", "b")),
        ("paths", ["a,b"], ("a,b",)),
        ("anything", [np.uint16], np.uint16),
    ],
)
def test_python_values_and_text_mean_the_same(key, forms, expected):
    for form in forms:
        assert parse({key: form, "other": 1}, Sample) == Sample(**{key: expected})


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("flag", ["", "maybe", 2, [True]], "'flag' must be true or false"),
        ("seed", [True, 1.5, "1.5", "null"], "'seed' must be an integer, not"),
        ("count", [-1, 2**62, 2**70, "x"], "'count' must be an integer from 0 to 2\\^62"),
        ("layout", ["nestd"], "for the option 'layout'; did you mean 'nested'"),
        ("name", [" ", 3, PurePath("a")], "'name' must be a name"),
        ("path", [3, ["a"]], "'path' must be a path"),
        ("paths", [[], 3], "In the option 'paths'"),
    ],
)
def test_a_wrong_value_is_named_with_what_was_expected(key, values, message):
    for value in values:
        with pytest.raises(ConfigError, match=message):
            parse({key: value}, Sample)
